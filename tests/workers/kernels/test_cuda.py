"""The Triton kernels against the oracle: on a GPU if there is one, else in Triton's interpreter."""

import importlib.util

import pytest
import torch

from tests.workers.kernels.conftest import DEVICE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
]

MIXED = [(1, 1), (150, 1), (0, 1), (64, 1), (37, 37), (2, 2), (171, 45)]
CASES = {
    "mixed batch": {"sequences": MIXED},
    "one decode in many splits": {"sequences": [(700, 1)], "kv_heads": 1},
    "a long context in a full batch": {"sequences": [(2300, 1), *[(n, 1) for n in range(8)]], "kv_heads": 1},
    "prefill alone": {"sequences": [(128, 128), (64, 32), (3, 3)], "heads": 2, "kv_heads": 1},
    "window inside a tile": {"sequences": MIXED, "window": 5, "kv_heads": 1, "heads": 2},
    "window over several tiles": {"sequences": [(400, 1), (90, 1), (420, 70)], "window": 200, "kv_heads": 1},
    "no grouping": {"sequences": [(70, 1), (50, 20)], "heads": 3, "kv_heads": 3, "head_dim": 64},
    "groups of seven": {"sequences": [(70, 1), (50, 20), (9, 9)], "heads": 14, "head_norm": True},
    "a group wider than a tile": {"sequences": [(70, 1), (9, 3)], "heads": 40, "kv_heads": 1},
    "heads of 8": {"sequences": [(70, 1), (50, 20)], "head_dim": 8, "page_size": 4},
    "heads of 80": {"sequences": [(70, 1), (50, 20)], "head_dim": 80, "page_size": 5, "head_norm": True},
}
GRAPH_AND_FP8_CASES = {
    "a bucket with padding": {"sequences": MIXED, "bucket": (128, 12), "window": 50, "kv_heads": 1},
    "a bucket that is full": {"sequences": [(300, 1), (9, 7)], "bucket": (8, 16)},
    "a bucket with no decode": {"sequences": [(40, 7)], "bucket": (8, 4)},
    "a bucket with no prefill": {"sequences": [(40, 1), (2100, 1)], "bucket": (3, 4), "kv_heads": 1},
    "a bucket of short chunks": {"sequences": [(n, 3) for n in range(3, 12)], "bucket": (32, 300)},
    "an FP8 cache": {"sequences": [(200, 1), (0, 1), (50, 20)], "fp8_scales": (0.3, 70.0), "kv_heads": 1},
    "values past FP8's range": {"sequences": [(70, 1), (9, 9)], "fp8_scales": (3e-3, 1e-3), "head_dim": 24},
}
SCORING = {"scale": 0.4, "soft_cap": 5.0, "sinks": True}
SCORING_CASES = {
    "a scale, on heads of 512": {"sequences": [(70, 1), (20, 5)], "head_dim": 512, "scale": 0.03},
    "sinks across splits": {"sequences": [(300, 1), (0, 1), (20, 9)], "kv_heads": 1, "sinks": True},
    "scoring in a bucket": {"sequences": [(90, 1), (60, 9)], "bucket": (12, 4), "window": 20, **SCORING},
    "a soft cap on an FP8 cache": {"sequences": [(9, 1), (9, 3)], "fp8_scales": (0.3, 7.0), "soft_cap": 2.0},
}
LATENT_CASES = {  # Each has the width of its values too.
    "a mixed batch": ({"sequences": [(300, 1), (0, 1), (40, 9)], "heads": 3, "head_dim": 29}, 21),
    "an FP8 cache in a bucket": (
        {"sequences": [(40, 1), (20, 7)], "head_dim": 24, "bucket": (12, 4), "fp8_scales": (1, 1)},
        16,
    ),
    "no tail": ({"sequences": [(20, 1), (5, 3)], "head_dim": 12, "scale": 0.5}, 12),
    "a real width, and heads in two tiles": (
        {"sequences": [(70, 1), (20, 2)], "heads": 36, "head_dim": 576},
        512,
    ),
}
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.long)
on_each_card = pytest.mark.parametrize(
    ("dtype", "capability"),
    [
        (torch.float16, 80),
        pytest.param(torch.float32, 80, marks=pytest.mark.long),
        pytest.param(torch.bfloat16, 90, marks=pytest.mark.long),
    ],
    ids=str,
)


def faults(settings, dtype, beyond=None, capability=80):
    from tests.gpu.emulation import emulated_card
    from tests.gpu.kernel_errors import TOLERANCE, Case, kernel_errors

    case = Case(**settings).beyond(*beyond) if beyond else Case(**settings)
    with emulated_card(capability):
        errors = kernel_errors(case, dtype, DEVICE)
    return {kernel: error for kernel, error in errors.items() if not error <= TOLERANCE[dtype]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, BFLOAT16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_oracle(run, name, dtype):
    capability = 90 if dtype == torch.float16 else 80  # The two cards' tiles differ.
    assert run(faults, CASES[name], dtype, None, capability) == {}


@on_each_card
@pytest.mark.parametrize("name", GRAPH_AND_FP8_CASES)
def test_padded_batches_and_fp8_caches_match_the_oracle(run, name, dtype, capability):
    assert run(faults, GRAPH_AND_FP8_CASES[name], dtype, None, capability) == {}


@on_each_card
@pytest.mark.parametrize("name", SCORING_CASES)
def test_scales_soft_caps_and_sinks_match_the_oracle(run, name, dtype, capability):
    assert run(faults, SCORING_CASES[name], dtype, None, capability) == {}


@pytest.mark.parametrize(
    ("elements", "layers"), [(2**31, 1), (2**29, 3)], ids=["in a layer", "across layers"]
)
def test_offsets_pass_32_bits(run, elements, layers):
    assert run(faults, {"sequences": [(70, 1), (50, 20)]}, torch.float16, (elements, layers)) == {}


def latent_faults(settings, value_dim, dtype, capability, beyond=0):
    from tests.gpu.emulation import emulated_card
    from tests.gpu.kernel_errors import TOLERANCE, Case, latent_errors

    with emulated_card(capability):
        errors = latent_errors(Case(kv_heads=1, **settings).beyond(beyond, 1), value_dim, dtype, DEVICE)
    return {kernel: error for kernel, error in errors.items() if not error <= TOLERANCE[dtype]}


@on_each_card
@pytest.mark.parametrize("name", LATENT_CASES)
def test_latent_attention_matches_the_oracle(run, name, dtype, capability):
    assert run(latent_faults, *LATENT_CASES[name], dtype, capability) == {}


def test_latents_offsets_pass_32_bits(run):
    assert run(latent_faults, *LATENT_CASES["no tail"], torch.float16, 90, 2**31) == {}


def encoder_faults(*case):
    from tests.gpu.encoder_errors import encoder_faults

    return encoder_faults(*case, DEVICE)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 26), (torch.float16, 32)], ids=str)
def test_an_encoders_kernels_match_the_oracle(run, dtype, dim):
    assert run(encoder_faults, [1, 150, 17], 2, dim, dtype) == {}


def scatter(first_head, shape):
    from workers.kernels.cuda import CudaKernels

    cache, slots = torch.zeros(1, 2, 2, 2, 4, 8, device=DEVICE), torch.arange(3, device=DEVICE).int()
    CudaKernels().scatter(cache, slots, first_head, torch.zeros(shape, device=DEVICE))


@pytest.mark.parametrize(("first_head", "shape"), [(1, (2, 1, 2, 3, 8)), (0, (2, 1, 2, 4, 8))])
def test_kv_that_does_not_fit_is_refused(run, first_head, shape):
    with pytest.raises(ValueError, match="does not match"):
        run(scatter, first_head, shape)
