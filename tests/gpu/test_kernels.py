"""The Triton kernels against the reference kernels, at the real models' shapes."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.devices import DEVICE, ON_GPU
from tests.gpu.emulation import emulated_card
from tests.gpu.kernel_errors import PADDING, TOLERANCE, Case, kernel_errors

pytestmark = pytest.mark.gpu

DTYPE = torch.bfloat16
if ON_GPU:
    LARGE_POOL = 2**31
    SEQUENCES = [(1, 1), (1024, 1), PADDING, (9001, 1), (2048, 2048), (2, 2), (3000, 301)]
    MIXED = Case(SEQUENCES, heads=32, kv_heads=8, head_dim=128, hidden=4096, mlp=14_336)
else:  # Triton's interpreter is slow.
    LARGE_POOL = 2**16
    MIXED = Case([(150, 1), PADDING, (40, 20)])
CONTEXT = MIXED.sequences[-1][0]
CASES = {
    "a mixed batch": MIXED,
    "half the KV heads, as in 70B at TP 2": replace(
        MIXED, kv_heads=MIXED.kv_heads // 2, hidden=2 * MIXED.hidden
    ),
    "a full decode batch": replace(MIXED, sequences=[(n, 1) for n in range(1, CONTEXT, 23)]),
    "a mixed batch in a graph's bucket": replace(
        MIXED, bucket=(sum(new for _, new in MIXED.sequences) + 30, 256 if ON_GPU else 8)
    ),
    "window, head norm, soft cap and sinks": replace(
        MIXED, window=CONTEXT // 3, head_norm=True, scale=0.06, soft_cap=5.0, sinks=True
    ),
    "an FP8 cache": replace(MIXED, fp8_scales=(0.013, 0.007)),
    "a large pool": MIXED.beyond(LARGE_POOL, layers=1),
}


@pytest.mark.parametrize("name", CASES)
def test_every_kernel_matches_the_reference(name, record_property):
    case = CASES[name]
    with emulated_card(90):
        errors = kernel_errors(case, DTYPE, DEVICE)
    wrong = {kernel: error for kernel, error in errors.items() if not error <= TOLERANCE[DTYPE]}
    values = {"dtype": str(DTYPE), "head_dim": case.head_dim, "worst_error": max(errors.values())}
    record_property(name, values | wrong)
    assert not wrong
