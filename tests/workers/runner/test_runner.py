import sys
from dataclasses import replace

import pytest
import torch

from cluster.errors import SetupError
from cluster.model import host_memory
from cluster.model.memory import MIB
from cluster.model.spec import read_model_spec, spec_from_config
from cluster.requests import Sampling
from tests.support.checkpoints import TINY_CONFIG, tiny_checkpoint
from tests.support.runner_driver import (
    CPU,
    generate,
    make_batch,
    on_ranks,
    options,
    poisoned_runner,
    random_prompts,
    slots_of,
)
from workers.kernels.select import resolve_dtype, select_kernels
from workers.layers.weights import WeightReader
from workers.process.lone_rank import LoneRank
from workers.runner.model_runner import ModelRunner
from workers.sampling.draw import Draw

TOKEN_BYTES = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, head size, float32


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


def test_a_seed_gives_the_same_tokens_alone_batched_resumed_and_split(folder):
    prompts = random_prompts(20, 5, 33)
    samplings = [Sampling(1.0, top_p=0.9, seed=7), Sampling(), Sampling(1.5, top_k=20, seed=7)]
    runner = poisoned_runner(folder)
    [alone] = generate(runner, prompts[:1], 16, samplings=samplings)
    assert alone != generate(runner, prompts[:1], 16)[0]
    assert generate(runner, [prompts[0] + alone[:6]], 10, samplings=samplings) == [alone[6:]]
    batched = generate(runner, prompts, 16, chunk=7, samplings=samplings)
    assert batched[0] == alone

    def split(group):
        return generate(poisoned_runner(folder, group, graphs=True), prompts, 16, samplings=samplings)

    assert on_ranks(2, split)[0] == batched


def test_misuse_is_caught_before_it_reaches_a_kernel(folder):
    runner = poisoned_runner(folder)
    with pytest.raises(ValueError, match="2 draws for 1"):
        runner.launch(make_batch([(0, 0, [1, 2])]), [Draw(Sampling(), 2)] * 2)
    kv = runner.cache.gather(slots_of(0, range(3)))
    for slots, first_head, wrong in [(2, 0, kv), (3, 1, kv), (3, 0, kv.half())]:
        with pytest.raises(ValueError, match="does not fit"):
            runner.cache.scatter(slots_of(0, range(slots)), first_head, wrong)
    with pytest.raises(SetupError, match="2048"):
        poisoned_runner(folder, max_model_len=4096)


def test_one_rank_runs_without_peers_or_a_checkpoint(folder, tmp_path):
    runner = ModelRunner(options(tmp_path), LoneRank(0, 2), random_spec=read_model_spec(folder))
    logits = runner.logits(make_batch([(0, 0, [1, 2, 3])]))
    assert len(runner.shard.kv_heads) == 1
    assert logits.shape == (1, 259) and logits.isfinite().all() and logits.std() > 0.1


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
        {"model_type": "qwen2"},
        {"model_type": "qwen3"},
    ],
)
def test_the_account_of_weights_is_exact(config, tmp_path, monkeypatch):
    spec, read, loaded = spec_from_config(TINY_CONFIG | config), WeightReader.read, []

    def counted(reader, *slices, **how):
        tensor = read(reader, *slices, **how)
        loaded.append(0 if tensor.is_meta else tensor.nbytes)
        return tensor

    monkeypatch.setattr(WeightReader, "read", counted)
    for rank, size in [(0, 1), (0, 3), (1, 3), (2, 3)]:
        loaded.clear()
        runner = ModelRunner(options(tmp_path, dtype="bfloat16"), LoneRank(rank, size), random_spec=spec)
        assert runner.footprint.weights == sum(loaded)


def test_the_pool_follows_available_memory(folder, monkeypatch):
    monkeypatch.setattr(host_memory, "available_host_bytes", lambda: 20 * MIB)
    assert ModelRunner(options(folder, kv_tokens=None)).page_count == 8 * 128 // 16
    assert ModelRunner(options(folder, kv_tokens=100)).page_count == 7
    roomy = options(folder, kv_tokens=None, max_model_len=2048, max_batch_size=64)
    alone, shared = (ModelRunner(replace(roomy, sharers=n)).cache.tensors[0].nbytes for n in (1, 2))
    assert 14 * MIB < alone < 16 * MIB and shared == alone - 8 * MIB
    staged = ModelRunner(replace(roomy, staging_tokens=1024)).cache.tensors[0].nbytes
    assert staged == alone - 1024 * TOKEN_BYTES


def test_ranks_agree_on_the_smallest_pool(tmp_path, monkeypatch):
    monkeypatch.setattr(host_memory, "available_host_bytes", lambda: 20 * MIB)
    spec = spec_from_config(
        TINY_CONFIG
        | {"model_type": "llama", "hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3}
    )
    roomy = options(tmp_path, kv_tokens=None, max_model_len=2048, max_batch_size=64)
    alone = [ModelRunner(roomy, LoneRank(rank, 2), random_spec=spec).page_count for rank in range(2)]
    assert alone[0] > alone[1]
    assert on_ranks(2, lambda group: ModelRunner(roomy, group, random_spec=spec).page_count) == [alone[1]] * 2


@pytest.mark.parametrize(
    ("available", "kv_tokens", "message"),
    [
        (1000, None, "weights take"),
        (MIB // 2, None, "128 KV tokens .* room for 0 .*smaller model"),
        (20 * MIB, 1 << 20, "1,048,576 KV tokens take 512 MiB.*lower --kv-tokens"),
    ],
)
def test_too_little_memory_is_one_clear_error(folder, monkeypatch, available, kv_tokens, message):
    monkeypatch.setattr(host_memory, "available_host_bytes", lambda: available)
    with pytest.raises(SetupError, match=message):
        ModelRunner(options(folder, kv_tokens=kv_tokens))


def test_a_quantised_model_defaults_to_bfloat16_on_the_c_kernels(folder, monkeypatch):
    def dtypes(**overrides):
        runner = ModelRunner(options(folder, **{"dtype": "auto"} | overrides))
        return {runner.dtype, runner.cache.tensors[0].dtype}

    pytest.importorskip("workers.kernels.cpu", exc_type=ImportError)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.delenv("BATON_KERNELS", raising=False)
    assert dtypes(quantization="int4") == {torch.bfloat16}
    assert dtypes() == dtypes(quantization="int4", dtype="float32") == {torch.float32}
    monkeypatch.setenv("BATON_KERNELS", "pytorch")
    assert dtypes(quantization="int4") == {torch.float32}


def test_choosing_kernels_and_dtype(monkeypatch):
    for features, expected in [({"avx2": True}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)]:
        monkeypatch.setattr(torch.cpu, "get_capabilities", features.copy)
        assert resolve_dtype("auto", CPU, quantized=False) == expected
    with pytest.raises(SetupError, match="int8"):
        resolve_dtype("int8", CPU, quantized=False)
    monkeypatch.delenv("BATON_KERNELS", raising=False)
    monkeypatch.setitem(sys.modules, "workers.kernels.cpu", None)
    assert select_kernels(CPU).name == "pytorch"
    monkeypatch.setenv("BATON_KERNELS", "fast")
    with pytest.raises(SetupError, match="BATON_KERNELS"):
        select_kernels(CPU)
