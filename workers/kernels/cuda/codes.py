"""Conversions between float32 and 8-bit codes, inside kernels.

Triton has no e4m3 type before sm_89. There a kernel gets FP8 tensors as uint8 and converts their bits itself.
"""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda import tiling

FP8_MAX = tl.constexpr(448.0)
INT8_MAX = tl.constexpr(127.0)


def for_kernel(tensor: Tensor) -> Tensor:
    """The tensor in a type that Triton has on its card."""
    if tensor.dtype == torch.float8_e4m3fn and not tiling.card_of(tensor.device).has_fp8:
        return tensor.view(torch.uint8)
    return tensor


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Rounds float32 to the nearest value of `dtype`, ties to even. The 8-bit types saturate."""
    if dtype == tl.int8:
        # A sum with 1.5 * 2**23 has no fraction, and holds the rounded integer in its low bits.
        codes = (tl.clamp(x, -INT8_MAX, INT8_MAX) + 12582912.0).to(tl.int32, bitcast=True)
    elif dtype == tl.uint8:
        size = tl.minimum(tl.abs(x), FP8_MAX)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)  # The biases differ by 120.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # That sum moves in steps of 2**-9.
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        codes = tl.where(size < 2.0**-6, subnormal, normal) | sign
    elif dtype == tl.float8e4nv:
        codes = tl.clamp(x, -FP8_MAX, FP8_MAX)
    else:
        codes = x
    return codes.to(dtype)


@triton.jit
def widen(codes, dtype: tl.constexpr):
    """Floating-point values, or FP8 as uint8, in `dtype`."""
    if codes.dtype == tl.uint8:
        # Sign, exponent and mantissa move to their places in a float32, and the product mends the bias.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x780FFFFF
        codes = bits.to(tl.float32, bitcast=True) * 2.0**120
    return codes.to(dtype)
