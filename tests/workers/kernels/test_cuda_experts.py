"""The CUDA back end's mixture of experts: on a GPU if there is one, else in Triton's interpreter."""

import importlib.util

import pytest
import torch

from tests.workers.kernels.conftest import DEVICE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed"),
]

FORMATS = [
    *("fp8 by row", "fp8 in blocks", "int8 by row", "int8 in groups"),
    *("int4", "int4 with zeros", "int4 by row", "mxfp4"),
]
QUICK_FORMATS = ["fp8 by row", "int4 with zeros", "mxfp4"]
EVERY_TILE = (20, 70, 170)  # tokens, with the default 2 of 5 experts


def error(settings, batches, dtype, capability=90):
    from tests.gpu.emulation import emulated_card
    from tests.gpu.expert_errors import Mixture, expert_error

    with emulated_card(capability):
        return expert_error(Mixture(**settings), batches, dtype, DEVICE)[1]


def test_float32_with_more_tiles_than_a_band(run):
    assert run(error, {"count": 9, "choices": 3, "hidden": 20, "inner": 7}, (1, 20), torch.float32) <= 1


def test_biases_and_an_activation_of_torchs(run):
    assert run(error, {"bias": True, "clamped": True, "hidden": 70}, (3,), torch.float16) <= 1


@pytest.mark.parametrize("form", QUICK_FORMATS)
def test_quantised_experts(run, form):
    assert run(error, {"form": form, "count": 4, "hidden": 64, "inner": 16}, (2,), torch.float16, 80) <= 1


@pytest.mark.long
@pytest.mark.parametrize(
    ("dtype", "capability"), [(torch.bfloat16, 90), (torch.float16, 80), (torch.float32, 80)], ids=str
)
@pytest.mark.parametrize("form", [None, *FORMATS])
def test_each_format_in_every_tile(run, form, dtype, capability):
    batches = (5,) if dtype == torch.float32 else EVERY_TILE
    assert (
        run(error, {"form": form, "bias": True, "hidden": 160, "inner": 32}, batches, dtype, capability) <= 1
    )


@pytest.mark.long
@pytest.mark.parametrize(("count", "tokens"), [(512, 7), (12, 110)], ids=["512 experts", "1,100 pairs"])
def test_the_top_ten(run, count, tokens):
    assert run(error, {"count": count, "choices": 10}, (tokens,), torch.float16) <= 1


def prepare(count, biased):
    from workers.kernels.cuda import CudaKernels
    from workers.kernels.interface import LinearWeight

    weight = torch.zeros(8, 8, device=DEVICE)
    layers = [LinearWeight(weight, weight[0] if bias else None) for bias in biased]
    CudaKernels().experts(count, layers, layers, torch.relu, torch.float32)


@pytest.mark.parametrize(("count", "reason"), [(2, "differs in format"), (3, "shorter")])
def test_experts_that_differ_or_are_missing_are_refused(run, count, reason):
    with pytest.raises(ValueError, match=reason):
        run(prepare, count, [False, count == 2])
