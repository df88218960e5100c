import json

import pytest
import torch
import transformers
from typer.testing import CliRunner

from cluster.errors import SetupError
from cluster.model.spec import read_model_spec
from deploy.cli.main import app
from tests.support.checkpoints import LLAMA_70B, QWEN_72B, TINY_CONFIG, config_folder
from workers.kv_cache.tensors import KvCache
from workers.models.loader import size_worker


def fit(folder, *flags):
    return CliRunner().invoke(app, ["fit", str(folder), *flags], catch_exceptions=False).stdout


def fit_json(folder, *flags):
    return json.loads(fit(folder, *flags, "--json"))


@pytest.mark.parametrize("config", [LLAMA_70B, QWEN_72B], ids=["llama-70b", "qwen2.5-72b"])
def test_it_agrees_with_the_model_and_with_transformers(tmp_path, config):
    answer = fit_json(config_folder(tmp_path, config), "--gpu", "h100", "--tp", "2")
    with torch.device("meta"):
        whole = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path)
        )
    # At two bytes a parameter, a rank holds half of each tensor but the whole of each norm.
    half = sum(p.numel() * (2 if "norm" in name else 1) for name, p in whole.named_parameters())
    for size in size_worker(read_model_spec(tmp_path), 2, "bfloat16"):
        assert size.weight_bytes == answer["weight_bytes_per_gpu"] == half
        assert (
            KvCache(size.cache, 1, 1, None, "meta").tensors[0].nbytes == answer["kv_bytes_per_token_per_gpu"]
        )
    assert answer["fits"] and answer["kv_bytes_per_token"] == 320 * 1024
    pool = answer["kv_tokens"] * answer["kv_bytes_per_token_per_gpu"]
    filled = (pool + sum(answer["bytes_per_gpu"].values())) / answer["gpu_bytes"]
    assert filled == pytest.approx(answer["gpu_memory_utilization"], abs=1e-4)


def test_a_pair_of_h100s_holds_less_than_one_full_context(tmp_path):
    answer = fit_json(config_folder(tmp_path, LLAMA_70B), "--tp", "2")
    assert 50_000 < answer["kv_tokens"] < 80_000
    assert f"--max-model-len {answer['kv_tokens']}" in answer["suggestions"][0]
    assert fit_json(tmp_path, "--tp", "2", "--max-model-len", "8192")["suggestions"] == []
    assert f"{answer['kv_tokens']:,} KV tokens" in fit(tmp_path, "--tp", "2")


def test_fp8_weights_and_kv_give_a_pair_of_h100s_half_a_million_tokens(tmp_path):
    flags = ["--tp", "2", "--kv-cache-dtype", "fp8"]
    by_flag = fit_json(config_folder(tmp_path, LLAMA_70B), *flags, "--quantization", "fp8")
    assert by_flag["kv_tokens"] >= 500_000 and by_flag["kv_bytes_per_token"] == 160 * 1024
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert fit_json(tmp_path, *flags) == by_flag | {"quantization": "modelopt fp8"}
    lost = by_flag["kv_tokens"] - fit_json(tmp_path, *flags, "--gpu-memory-utilization", "0.88")["kv_tokens"]
    assert lost == pytest.approx(0.1 * by_flag["gpu_bytes"] / (80 * 1024), abs=16)


def test_a_tp_that_the_model_does_not_allow_is_not_suggested(tmp_path):
    config = {"model_type": "qwen3_5_text", "num_hidden_layers": 4, "linear_num_key_heads": 1}
    answer = fit_json(config_folder(tmp_path, TINY_CONFIG | config), "--gpu", "1")
    assert not answer["fits"] and not any("--tp" in each for each in answer["suggestions"])


def test_a_worker_never_spans_nodes(tmp_path):
    assert "never spans nodes" in fit(config_folder(tmp_path, LLAMA_70B), "--tp", "16")
    assert fit_json(tmp_path, "--tp", "16", "--gpus-per-node", "16")["fits"]
    (only,) = fit_json(tmp_path, "--tp", "1", "--gpu", "a100-40gb", "--gpus-per-node", "2")["suggestions"]
    assert only.startswith("--gpu ")


@pytest.mark.parametrize(
    "flags", [["--tp", "1"], ["--tp", "2", "--dtype", "float32"], ["--gpu", "48"], ["--tp", "16"]]
)
def test_every_suggestion_works(tmp_path, flags):
    answer = fit_json(config_folder(tmp_path, LLAMA_70B), *flags)
    assert (answer["fits"], answer["kv_tokens"]) == (False, 0)
    assert "does not fit" in fit(tmp_path, *flags)
    assert answer["suggestions"]
    for suggestion in answer["suggestions"]:
        change, promise = suggestion.split(" leaves ")
        changed = fit_json(tmp_path, *flags, *change.split())
        assert changed["fits"] and promise == f"{changed['kv_tokens']:,} KV tokens"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpu", "h900"], "h900.*h100"),
        (["--gpu", "inf"], "--gpu"),
        (["--tp", "0"], "--tp"),
        (["--gpus-per-node", "0"], "--gpus-per-node"),
        (["--tp", "65"], "64 attention heads"),
        (["--dtype", "int4"], "--dtype"),
        (["--quantization", "fp4"], "--quantization"),
        (["--kv-cache-dtype", "int8"], "--kv-cache-dtype"),
        (["--gpu-memory-utilization", "98"], "--gpu-memory-utilization"),
        (["--max-model-len", "200000"], "131072"),
    ],
)
def test_bad_flags_are_named(tmp_path, flags, message):
    with pytest.raises(SetupError, match=message):
        fit(config_folder(tmp_path, LLAMA_70B), *flags)
