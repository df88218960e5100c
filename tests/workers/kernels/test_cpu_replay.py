"""A replay against the same model run one kernel at a time."""

import dataclasses
from functools import partial

import pytest
import torch

from cluster.model.sharding import shard_of
from cluster.model.spec import spec_from_config
from tests.workers.kernels.test_cpu import PAGE, ints, metadata_of
from workers.kernels import cpu
from workers.kernels.cpu.replay import Replay
from workers.kernels.interface import Scoring
from workers.kv_cache.tensors import KvCache
from workers.layers.weights import RandomWeights, WeightReader
from workers.models.loader import load_model
from workers.process.lone_rank import LoneRank

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")
SMALL = {"vocab_size": 50, "num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 38}
SMALL |= {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "biased": {"attention_bias": True, "mlp_bias": True},
    "head-norm": {"model_type": "qwen3", "head_dim": 32},
    "window": {"model_type": "mistral", "sliding_window": 5},
    "deep-mlp": {"intermediate_size": 650, "num_hidden_layers": 1},
    "deep-input": {"hidden_size": 648, "head_dim": 4, "intermediate_size": 5, "num_hidden_layers": 1},
    "whole-tiles": {"hidden_size": 32, "intermediate_size": 64},
}
GROUPED = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 160}
each_model = pytest.mark.parametrize("model", MODELS)
PROMPTS = metadata_of([([], 0, 0), ([3], 0, 1), ([2, 0], 0, 19)])
NEXT = metadata_of([([3], 1, 2), ([2, 0], 19, 22)])


class SameInEveryType(RandomWeights):
    def fill(self, out, wanted):
        values = torch.empty(out.shape)
        super().fill(values, wanted)
        if wanted.name.endswith("norm.weight"):
            values.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(len(wanted.name)))
        out.copy_(values.bfloat16())


class Loaded:
    def __init__(self, kernels, model, dtype=torch.float32, tp=1, quantization=None):
        kernels._prefers_blas = kernels._prefers_onednn = False
        spec = spec_from_config(SMALL | MODELS[model] | (GROUPED if quantization else {}), quantization)
        reader = WeightReader(SameInEveryType(), dtype, torch.device("cpu"))
        group = LoneRank(0, tp) if tp > 1 else None
        self.model, self.size = load_model(spec, shard_of(spec, 0, tp), group, kernels, reader, 256)
        self.kernels = kernels

    def start(self, replayed, pages=4):
        """A function that takes a step, and its zeroed cache."""
        sparse_pages = [pages] * len(self.size.cache.retentions)
        cache = KvCache(self.size.cache, pages, PAGE, self.kernels, "cpu", sparse_pages)
        self.forward = lambda ids, metadata, rows: self.model.forward(ids, metadata, cache.layers, rows)
        if replayed:
            self.forward = self.kernels.record(self.forward)
            assert isinstance(self.forward, Replay)
        return partial(step, self.forward), cache.tensors[0].zero_()

    def two_steps(self, replayed):
        """Every hidden state, and the cache that is left."""
        take, cache = self.start(replayed)
        return torch.cat([take(PROMPTS), take(NEXT)]), cache


def step(forward, metadata, rows=None):
    every = ints(range(len(metadata.positions)))
    metadata = dataclasses.replace(metadata, sparse=(metadata,))  # for a model with a window
    return forward(metadata.positions * 7 % 50, metadata, every if rows is None else rows)


def distance(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@each_model
def test_float32_is_the_same_to_the_bit(kernels, model):
    loaded = Loaded(kernels, model)
    assert all(map(torch.equal, loaded.two_steps(False), loaded.two_steps(True)))
    assert len(loaded.forward.segments) == 1


@pytest.mark.parametrize("quantization", ["fp8", "int8", "int4"])
def test_quantised_weights_are_replayed_in_one_segment(kernels, quantization):
    exact = Loaded(kernels, "biased", quantization=quantization)
    expected = exact.two_steps(False)[0]
    assert torch.equal(exact.two_steps(True)[0], expected)
    quick = Loaded(kernels, "biased", torch.bfloat16, quantization=quantization)
    assert distance(quick.two_steps(True)[0], expected) < 0.02
    assert len(exact.forward.segments) == len(quick.forward.segments) == 1


def test_each_all_reduce_ends_a_segment(kernels):
    loaded = Loaded(kernels, "biased", tp=2)
    assert all(map(torch.equal, loaded.two_steps(False), loaded.two_steps(True)))
    assert len(loaded.forward.segments) == 2 * len(loaded.model.layers)


def test_an_operation_that_c_lacks_is_replayed_too():
    loaded = Loaded(cpu.CpuKernels(), "biased")
    plain, first = loaded.two_steps(True)[0], loaded.model.layers[0]
    down = first.mlp._down
    first.mlp._down = lambda x: torch.tanh(down(x * 0.5))
    separate, replayed = loaded.two_steps(False), loaded.two_steps(True)
    assert all(map(torch.equal, separate, replayed)) and not torch.equal(replayed[0], plain)
    assert len(loaded.forward.segments) == 3


def test_a_model_that_branches_on_a_tensor_is_refused():
    loaded = Loaded(cpu.CpuKernels(), "biased")
    loaded.model.layers[0].mlp._down = lambda x: x if x.sum() > 0 else -x
    with pytest.raises(torch.fx.proxy.TraceError, match="control flow"):
        loaded.start(True)


def test_a_value_with_several_readers_keeps_its_buffer(kernels):
    up, down = (kernels.packed_linear(torch.randn(shape), None) for shape in [(16, 8), (8, 8)])
    weight = torch.rand(8)

    def forward(x, metadata, rows):
        residual = x.clone()
        normed = kernels.add_rms_norm(residual, None, weight, 1e-5)
        update = down(down(kernels.silu_mul(up(normed))))
        again = kernels.add_rms_norm(residual, update, weight, 1e-5)
        return down(normed) + again + residual

    replay = kernels.record(forward)
    for rows in (3, 40, 1):  # The workspace grows, and then has room to spare.
        x = torch.randn(rows, 8)
        assert torch.equal(replay(x, None, None), forward(x, None, None))


@pytest.mark.parametrize("pools", [[1, 1, 1], [0, None, 1, 0]], ids=str)
def test_layers_of_any_pools_are_one_segment(kernels, pools):
    linear, cos_sin = kernels.packed_linear(torch.randn(24, 8), None), torch.rand(20, 8)
    caches, scoring = torch.empty(len(pools), 2, 4, 1, PAGE, 8), Scoring(0.2, 3.0, torch.randn(1))

    def forward(x, metadata, rows):
        for cache, pool in zip(caches, pools, strict=True):
            own = metadata if pool is None else metadata.sparse[pool]
            queries = kernels.rope_and_store(linear(x), cos_sin, None, cache, own)
            x = kernels.attention(queries, cache, own, 5, scoring=scoring)
        return x

    def run(function, *tables):
        dense, *sparse = (metadata_of([(pages, 0, 20)]) for pages in tables)
        caches.zero_()
        return function(x, dataclasses.replace(dense, sparse=tuple(sparse)), None), caches.clone()

    x, replay = torch.randn(20, 8), kernels.record(forward)
    for tables in ([[0, 1], [2, 3], [3, 1]], [[3, 2], [1, 0], [0, 2]]):
        assert all(map(torch.equal, run(replay, *tables), run(forward, *tables)))
    assert len(replay.segments) == 1
    with pytest.raises(ValueError, match="slot is outside"):
        run(replay, [0, 1], [2, 3], [3, 4])


def test_a_kernel_that_a_segment_lacks_runs_between_two():
    kernels, cache = cpu.CpuKernels(), torch.zeros(4, PAGE, 8)
    linear = kernels.packed_linear(torch.randn(8, 8), None)

    def forward(x, metadata, rows):
        queries = x.unsqueeze(1)
        return linear(kernels.latent_attention(queries, linear(x), cache, metadata, 8, 0.3).flatten(1))

    x, replay = torch.randn(21, 8), kernels.record(forward)
    assert torch.equal(replay(x, PROMPTS, None), forward(x, PROMPTS, None)) and len(replay.segments) == 2


def test_without_a_packed_gemm_the_kernels_run_one_at_a_time():
    kernels = cpu.CpuKernels()
    kernels._prefers_blas = True
    linear = kernels.gated_linear(torch.randn(8, 4), None)

    def forward(x, metadata, rows):
        return linear(x)

    assert kernels.record(forward) is forward


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_types_come_closer_to_float32_than_kernel_by_kernel(kernels, dtype):
    expected, loaded = Loaded(kernels, "head-norm").two_steps(False)[0], Loaded(kernels, "head-norm", dtype)
    replayed, separate = loaded.two_steps(True)[0], loaded.two_steps(False)[0]
    assert replayed.dtype == dtype
    assert distance(replayed, expected) < distance(separate, expected) < 2 * torch.finfo(dtype).eps


@each_model
def test_bfloat16_pairs_stay_close_to_float32(paired_kernels, model):
    expected = Loaded(paired_kernels, model).two_steps(False)[0]
    actual = Loaded(paired_kernels, model, torch.bfloat16).two_steps(True)[0]
    assert distance(actual, expected) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("rows", [[], [20], [5, 1, 5], [3] * 40], ids=len)
def test_only_the_wanted_rows_come_back_but_all_kv_is_written(kernels, rows, tp):
    loaded = Loaded(kernels, "biased", tp=tp)
    take, whole_cache = loaded.start(True)
    whole = take(PROMPTS)
    for replayed in (True, False):
        take, cache = loaded.start(replayed)
        assert torch.equal(take(PROMPTS, ints(rows)), whole[rows])
        assert torch.equal(cache, whole_cache)


@pytest.mark.parametrize("threads", [2, 3, 17])
def test_any_number_of_threads_gives_the_same(threads):
    """With more threads than cores, some lose their cores and others sleep while they wait."""
    take, _ = Loaded(cpu.CpuKernels(), "deep-mlp").start(True, pages=13)
    metadata = metadata_of([(list(range(13)), 0, 200)])
    alone = take(metadata)
    torch.set_num_threads(threads)
    assert all(torch.equal(take(metadata), alone) for _ in range(10))


def test_a_wrong_step_is_refused():
    loaded = Loaded(cpu.CpuKernels(), "biased")
    for metadata, pages, rows, message in [
        (NEXT, 4, ints([4]), "row is outside"),
        (NEXT, 4, ints([-1]), "row is outside"),
        (NEXT, 4, torch.tensor([0]), "rows must be"),
        (NEXT, 3, None, "slot is outside"),
        (dataclasses.replace(NEXT, positions=ints([0, 0, 0, 256])), 4, None, "position is outside"),
        (dataclasses.replace(NEXT, page_table=ints([[3, 0], [2, 4]])), 4, None, "page is outside"),
    ]:
        take, _ = loaded.start(True, pages)
        with pytest.raises(ValueError, match=message):
            take(metadata, rows)


def test_a_wrong_cache_is_refused():
    loaded = Loaded(cpu.CpuKernels(), "biased")
    _, cache = loaded.start(False)
    for wrong, message in [
        (cache[:, :1], "the cache must be"),
        (cache[:, :, :, :1].contiguous(), "x must be"),
    ]:
        replay = loaded.kernels.record(
            lambda ids, metadata, rows, c=wrong: loaded.model.forward(ids, metadata, c, rows)
        )
        with pytest.raises(ValueError, match=message):
            step(replay, NEXT)


def test_layers_that_do_not_chain_are_refused():
    loaded = Loaded(cpu.CpuKernels(), "biased")
    layer = loaded.model.layers[0]
    layer.mlp._down = layer.attention._output
    with pytest.raises(ValueError, match="x must be"):
        loaded.start(True)[0](NEXT)
