import json
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.memory import limits_of
from cluster.model.spec import spec_from_config
from deploy.cli.fit import WorkerFit
from loadgen.simulation.cost.cards import CARDS
from loadgen.simulation.cost.hardware import Constants, Hardware
from loadgen.simulation.cost.model import CostModel, WorkerCost
from loadgen.simulation.cost.shape import read_model_shape, shape_from_config
from tests.support.checkpoints import LLAMA_70B, TINY_CONFIG
from workers.models.loader import size_worker
from workers.models.registry import FAMILIES

H100 = Hardware.named("h100")
# An engine that reaches every peak and has no overhead, so that times can be worked out by hand.
SHARES = dict.fromkeys(("memory_share", "compute_share", "kv_share", "attention_share", "link_share"), 1)
DELAYS = dict.fromkeys(("layer_s", "expert_layer_s", "all_reduce_s", "logit_s", "transfer_s"), 0)
IDEAL = replace(H100, constants=Constants(**SHARES, **DELAYS))
LAYER_WEIGHTS, HEAD_WEIGHTS = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28_672), 8192 * 128_256
MIXTRAL = {"model_type": "mixtral"}  # transformers' defaults are Mixtral 8x7B.
COMPRESSED_INT4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"group_0": {"weights": {"type": "int", "num_bits": 4}}},
    "ignore": ["lm_head"],
}


def worker(config=LLAMA_70B, hardware=IDEAL, tp=1, **types):
    return WorkerCost(shape_from_config(config, **types), hardware, tp)


def step(cost, sequences=1, query=1, context=1):
    queries, contexts = (np.full(sequences, length, np.int32) for length in (query, context))
    return cost.step_seconds(queries, contexts, sequences)


def shape_in(folder, config, **flags):
    (folder / "config.json").write_text(json.dumps(config))
    return read_model_shape(folder, Settings(**flags))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [False, True])
def test_a_ranks_size_is_what_the_loader_measures(family, options):
    switches = ("attention_bias", "mlp_bias", "tie_word_embeddings", "use_sliding_window")
    config = TINY_CONFIG | dict.fromkeys(switches, options)
    config |= {"model_type": family, "sliding_window": 32, "max_window_layers": 1}
    shape = shape_from_config(config)
    assert shape.caveat is None
    for tp in (1, 2, 3):
        assert shape.ranks(tp, "float32") == size_worker(spec_from_config(config), tp, "float32")


@pytest.mark.parametrize("types", [{}, {"quantization": "int4", "kv_cache_dtype": "fp8"}])
def test_the_transformers_back_end_is_sized_like_the_native_model(types):
    llama, other = (
        shape_from_config(TINY_CONFIG | {"model_type": name}, **types) for name in ("llama", "granite")
    )
    assert other.caveat is None
    for measured, estimated in zip(llama.ranks(2, "float16"), other.ranks(2, "float16"), strict=True):
        assert (estimated.weight_bytes, estimated.cache) == (measured.weight_bytes, measured.cache)


@pytest.mark.parametrize(("tp", "role"), [(1, "decode"), (2, "decode"), (2, "colocated"), (3, "prefill")])
def test_kv_room_is_what_baton_fit_says(tp, role):
    settings, spec = Settings(tp=tp), spec_from_config(LLAMA_70B)
    fit = WorkerFit(spec, CARDS["h100"].memory_bytes, tp, "auto", limits_of(settings, role, spec, gpu=True))
    assert worker(tp=tp).kv_tokens(settings, role) == fit.kv_tokens
    assert fit.fits == (tp > 1)


def test_kv_tokens_that_are_asked_for_are_given_if_they_fit():
    cost = worker(tp=2)
    assert cost.kv_tokens(Settings(tp=2, kv_tokens=1000), "decode") == 1008
    assert cost.kv_tokens(Settings(tp=2, kv_tokens=100_000), "decode") == 0


def test_an_fp8_cache_holds_twice_the_tokens_and_travels_in_half_the_time():
    plain, fp8, settings = worker(tp=2), worker(tp=2, kv_cache_dtype="fp8"), Settings(colocated=1, tp=2)
    assert (plain.cache.model_bytes_per_token, fp8.cache.model_bytes_per_token) == (327_680, 163_840)
    assert fp8.kv_tokens(settings, "colocated") // 32 == plain.kv_tokens(settings, "colocated") // 16
    assert plain.transfer_seconds(1000, same_node=True) == pytest.approx(1000 * 163_840 / 450e9)
    assert fp8.transfer_seconds(1000, same_node=False) == pytest.approx(1000 * 81_920 / 50e9)


def test_a_decode_step_reads_the_weights_and_the_kv():
    cost = worker()
    assert step(cost) == pytest.approx(2 * (LAYER_WEIGHTS + HEAD_WEIGHTS) / 3350e9, rel=1e-3)
    assert step(cost, 8, 1, 1001) - step(cost, 8, 1, 1) == pytest.approx(8000 * 327_680 / 3350e9)


def test_a_long_prefill_takes_its_operations_without_overflowing():
    tokens = 100_000
    operations = 2 * LAYER_WEIGHTS * tokens + 80 * 4 * 8192 * tokens**2 / 2
    assert step(worker(), 1, tokens, tokens) == pytest.approx(operations / 989e12, rel=0.02)


def test_all_reduces_cost_more_over_pcie():
    pcie = replace(IDEAL, card=replace(IDEAL.card, link_gb_per_s=32))
    slow, fast = (step(worker(hardware=hardware, tp=2), 1, 2048, 2048) for hardware in (pcie, IDEAL))
    assert slow - fast == pytest.approx(160 * 2048 * 8192 * 2 * (1 / 32e9 - 1 / 450e9))


@pytest.mark.parametrize(
    ("gpu", "weights", "decode", "prefill"),
    [
        ("h100", "fp8", 0.5, 0.5),
        ("a100", "fp8", 0.5, 1),
        ("a100", "int8", 0.5, 0.5),
        ("h100", "int4", 0.27, 1),
    ],
)
def test_quantised_weights_speed_up_prefill_only_if_the_card_multiplies_in_their_type(
    gpu, weights, decode, prefill
):
    hardware = replace(IDEAL, card=CARDS[gpu])
    plain, quantised = worker(hardware=hardware), worker(hardware=hardware, quantization=weights)
    assert step(quantised) / step(plain) == pytest.approx(decode, abs=0.02)
    assert step(quantised, 1, 2048, 2048) / step(plain, 1, 2048, 2048) == pytest.approx(prefill, abs=0.04)


def test_a_step_reads_only_the_experts_that_its_tokens_choose():
    cost = worker(MIXTRAL)
    assert step(cost) == pytest.approx(2 * 12.75e9 / 3350e9, rel=0.01)  # its active parameters
    assert step(cost, 32) == pytest.approx(2 * 46.57e9 / 3350e9, rel=0.01)  # all but the embedding


def test_a_sliding_layer_reads_no_more_than_its_window():
    half = LLAMA_70B | {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 40}
    sliding, full = worker(half | {"sliding_window": 128}), worker()
    biases = step(sliding) - step(full)
    assert step(sliding, 4, 1, 100) - biases == pytest.approx(step(full, 4, 1, 100))
    assert step(sliding, 4, 1, 10_128) - biases == pytest.approx(step(full, 4, 1, 5128))


@pytest.mark.parametrize(
    ("declared", "item_bytes", "product", "unserved"),
    [
        ({"quant_method": "fp8"}, 1, "fp8", ()),
        ({"quant_method": "gptq", "bits": 4}, 0.5 + 4 / 128, "bfloat16", ()),
        ({"quant_method": "gptq", "bits": 8}, 1 + 2 / 128, "bfloat16", ()),
        (COMPRESSED_INT4, 0.5, "bfloat16", ()),
        ({"quant_algo": "NVFP4"}, 0.5 + 1 / 16, "bfloat16", ("NVFP4",)),
    ],
)
def test_a_quantised_checkpoint_needs_no_flag(tmp_path, declared, item_bytes, product, unserved):
    shape = shape_in(tmp_path, LLAMA_70B | {"quantization_config": declared})
    head, *dense = shape.ranks(1, "bfloat16")[0].matrices
    assert sum(each.bytes for each in dense) == pytest.approx(item_bytes * LAYER_WEIGHTS, rel=1e-3)
    assert ({each.product for each in dense}, head.bytes) == ({product}, 2 * HEAD_WEIGHTS)
    assert unserved[0] in shape.caveat if unserved else shape.caveat is None


def test_modelopt_declares_its_weights_beside_the_config(tmp_path):
    by_flag = WorkerCost(shape_in(tmp_path, LLAMA_70B, quantization="fp8"), H100, 2)
    declared = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))
    stored = WorkerCost(read_model_shape(tmp_path, Settings()), H100, 2)
    assert stored.kv_tokens(Settings(), "decode") == by_flag.kv_tokens(Settings(), "decode")
    assert step(stored) == step(by_flag) and stored.shape.caveat is None


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ({"model_type": "t5"}, {}, "not a causal language model"),
        ({"quantization_config": {"quant_method": "hqq"}}, {}, "quant_method 'hqq'"),
        ({"quantization_config": "fp8"}, {}, "cannot read the checkpoint's quantization_config"),
        ({"quantization_config": {"quant_method": "fp8"}}, {"quantization": "int4"}, "already in fp8"),
    ],
)
def test_what_cannot_be_modelled_is_refused_by_name(tmp_path, config, flags, message):
    with pytest.raises(SetupError, match=message):
        shape_in(tmp_path, LLAMA_70B | config, **flags)


def test_an_unknown_card_and_a_worker_across_nodes_are_refused():
    with pytest.raises(SetupError, match="'h300' is not a known card; choose from t4"):
        Hardware.named("h300")
    with pytest.raises(SetupError, match="never spans nodes"):
        worker(tp=16)


def test_a_pickled_model_works_without_torch():
    cost = CostModel(shape_from_config(LLAMA_70B), H100)
    tokens = cost.worker(2).kv_tokens(Settings(), "decode")
    script = (
        "import pickle, sys; sys.modules.update(torch=None, transformers=None); "
        "cost, settings = pickle.load(sys.stdin.buffer); print(cost.worker(2).kv_tokens(settings, 'decode'))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((cost, Settings())))
    assert int(printed) == tokens > 0
