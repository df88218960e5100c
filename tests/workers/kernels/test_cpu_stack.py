"""The fused stack against the same decoder run one kernel at a time."""

import dataclasses

import pytest
import torch

from cluster.model.sharding import shard_of
from cluster.model.spec import spec_from_config
from tests.workers.kernels.test_cpu import PAGE, ints, layout_of
from workers.kernels import cpu
from workers.layers.weights import RandomWeights
from workers.models.llama import Decoder

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")
SMALL = {"vocab_size": 50, "num_hidden_layers": 2, "hidden_size": 24, "intermediate_size": 38}
SMALL |= {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
MODELS = {
    "biased": {"attention_bias": True, "mlp_bias": True},
    "head-norm": {"model_type": "qwen3", "head_dim": 32},
    "window": {"model_type": "mistral", "sliding_window": 5},
    "deep-mlp": {"intermediate_size": 650, "num_hidden_layers": 1},
    "deep-input": {"hidden_size": 648, "head_dim": 4, "intermediate_size": 5, "num_hidden_layers": 1},
}
each_model = pytest.mark.parametrize("model", MODELS)
PROMPTS = layout_of([([], 0, 0), ([3], 0, 1), ([2, 0], 0, 19)])
NEXT = layout_of([([3], 1, 2), ([2, 0], 19, 22)])


class SameInEveryType(RandomWeights):
    def fill(self, out, piece):
        values = torch.empty(out.shape)
        super().fill(values, piece)
        if piece.name.endswith("norm.weight"):
            values.uniform_(0.5, 1.5, generator=torch.Generator().manual_seed(len(piece.name)))
        out.copy_(values.bfloat16())


def decoder_of(kernels, model, dtype=torch.float32):
    kernels._prefers_blas = kernels._prefers_onednn = False
    spec = spec_from_config(SMALL | MODELS[model])
    parts = spec, shard_of(spec, 0, 1), None, kernels, SameInEveryType()
    return Decoder(*parts, dtype=dtype, device=torch.device("cpu"), positions=256)


def embed(decoder, metadata):
    return decoder.embedding[metadata.positions * 7 % 50]


def two_steps(decoder, stack):
    """Every hidden state, and the cache that is left."""
    cache = decoder.empty_cache(4, PAGE).zero_()
    return torch.cat([stack(embed(decoder, step), step, cache, None) for step in (PROMPTS, NEXT)]), cache


def distance(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


@each_model
def test_float32_is_the_same_to_the_bit(kernels, model):
    decoder = decoder_of(kernels, model)
    assert all(map(torch.equal, two_steps(decoder, decoder.fused), two_steps(decoder, decoder.run_layers)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_types_come_closer_to_float32_than_kernel_by_kernel(kernels, dtype):
    exact, decoder = decoder_of(kernels, "head-norm"), decoder_of(kernels, "head-norm", dtype)
    expected, _ = two_steps(exact, exact.run_layers)
    fused, separate = (two_steps(decoder, stack)[0] for stack in (decoder.fused, decoder.run_layers))
    assert fused.dtype == dtype
    assert distance(fused, expected) < distance(separate, expected) < 2 * torch.finfo(dtype).eps


@each_model
def test_bfloat16_pairs_stay_close_to_float32(paired_kernels, model):
    exact, decoder = decoder_of(paired_kernels, model), decoder_of(paired_kernels, model, torch.bfloat16)
    expected, actual = two_steps(exact, exact.run_layers)[0], two_steps(decoder, decoder.fused)[0]
    assert distance(actual, expected) < torch.finfo(torch.bfloat16).eps


@pytest.mark.parametrize("rows", [[], [20], [5, 1, 5], [3] * 40], ids=len)
def test_only_the_wanted_rows_come_back_but_all_kv_is_written(kernels, rows):
    decoder = decoder_of(kernels, "biased")
    whole_cache = decoder.empty_cache(4, PAGE).zero_()
    whole = decoder.fused(embed(decoder, PROMPTS), PROMPTS, whole_cache, None)
    for stack in (decoder.fused, decoder.run_layers):
        cache = torch.zeros_like(whole_cache)
        assert torch.equal(stack(embed(decoder, PROMPTS), PROMPTS, cache, ints(rows)), whole[rows])
        assert torch.equal(cache, whole_cache)


@pytest.mark.parametrize("threads", [2, 3, 17])
def test_any_number_of_threads_gives_the_same(threads):
    """More threads than cores also makes them lose their cores, and sleep while they wait."""
    decoder, metadata = decoder_of(cpu.CpuKernels(), "deep-mlp"), layout_of([(list(range(13)), 0, 200)])

    def step():
        return decoder.fused(embed(decoder, metadata), metadata, decoder.empty_cache(13, PAGE), None)

    alone = step()
    torch.set_num_threads(threads)
    assert all(torch.equal(step(), alone) for _ in range(10))


def test_a_wrong_step_is_refused():
    decoder = decoder_of(cpu.CpuKernels(), "biased")
    cache, embedded = decoder.empty_cache(4, PAGE), embed(decoder, NEXT)
    for metadata, wrong_cache, rows, message in [
        (NEXT, cache, ints([4]), "row is outside"),
        (NEXT, cache, ints([-1]), "row is outside"),
        (NEXT, cache, torch.tensor([0]), "rows must be"),
        (NEXT, cache[:1], None, "the cache must be"),
        (NEXT, cache[:, :, :, :1].contiguous(), None, "does not fit these layers"),
        (NEXT, decoder.empty_cache(3, PAGE), None, "slot is outside"),
        (dataclasses.replace(NEXT, positions=ints([0, 0, 0, 256])), cache, None, "position is outside"),
        (dataclasses.replace(NEXT, page_table=ints([[3, 0], [2, 4]])), cache, None, "page is outside"),
    ]:
        with pytest.raises(ValueError, match=message):
            decoder.fused(embedded, metadata, wrong_cache, rows)


def test_layers_that_do_not_chain_are_refused():
    decoder = decoder_of(cpu.CpuKernels(), "biased")
    layer = dataclasses.replace(decoder.layers[0], down=decoder.layers[0].qkv)
    with pytest.raises(ValueError, match="a layer's matrices"):
        decoder.kernels.fuse([layer], decoder.final_norm, decoder.cos_sin, 1e-5)
