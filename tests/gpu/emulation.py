"""Stands a CPU in for a card, so that the CUDA back end's own code runs without one.

Triton's interpreter gets right conversions and products for bfloat16 and FP8. torch's quantised products are
its CPU versions, behind the checks that its CUDA source makes. It has none for FP8 blocks or for the int4
packing, so those two are written out here, from that source. A CPU therefore cannot confirm their layouts.
"""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from workers.kernels.cuda import tiling

FLOATS = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8e4nv": torch.float8_e4m3fn,
}
_cpu_scaled_mm, _cpu_int_mm, _dot = torch._scaled_mm, torch._int_mm, interpreter.InterpreterBuilder.create_dot


@contextmanager
def emulated_card(capability):
    """Does nothing on a real card."""
    card = tiling.Card(8, 227 * 1024, capability)
    replacements = [
        (tiling, "card_of", lambda device: card),
        (interpreter, "_convert_float", _convert_float),
        (interpreter.InterpreterBuilder, "create_dot", _wide_dot),
        (torch, "_scaled_mm", _scaled_mm),
        (torch, "_int_mm", _int_mm),
        (torch, "_convert_weight_to_int4pack", _convert_weight_to_int4pack),
        (torch, "_weight_int4pack_mm", _weight_int4pack_mm),
    ]
    with ExitStack() as stack:
        for replacement in [] if torch.cuda.is_available() else replacements:
            stack.enter_context(patch.object(*replacement))
        yield


def _convert_float(data, source, target, rounding):
    values = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(FLOATS[source.name])
    converted = values.float().to(FLOATS[target.name])
    return converted.view(torch.uint8).numpy().view(f"u{converted.itemsize}").reshape(data.shape)


def _wide_dot(builder, a, b, *rest):
    a, b = (builder.cast_impl(x, tl.float32) for x in (a, b))
    return _dot(builder, a, b, *rest)


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None):
    (m, k), n, card = a.shape, b.shape[1], tiling.card_of(a.device)
    assert card.capability >= 89 and k % 16 == n % 16 == 0 and a.is_contiguous() and b.t().is_contiguous()
    assert scale_a.dtype == scale_b.dtype == torch.float32 and out_dtype.itemsize >= 2
    assert bias is None or (bias.dtype == out_dtype != torch.float32)
    if scale_a.numel() == scale_b.numel() == 1:
        return _cpu_scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype)
    if scale_a.shape == (m, 1) and scale_b.shape == (1, n):
        assert scale_a.stride() == (1, 1) and scale_b.stride(1) == 1
        return _cpu_scaled_mm(a, b, scale_a, scale_b, bias, None, out_dtype)
    blocks = k // 128
    assert card.capability == 90 and m % 4 == k % 128 == 0 and bias is None
    assert scale_a.shape == (m, blocks) and scale_a.stride() == (1, m)
    if scale_b.shape == (blocks, n):
        assert scale_b.stride() == (n, 1)
    else:
        assert scale_b.shape == (blocks, n // 128) and scale_b.t().is_contiguous() and blocks % 4 == 0
        scale_b = scale_b.repeat_interleave(128, 1)
    a, b = a.float() * scale_a.repeat_interleave(128, 1), b.float() * scale_b.repeat_interleave(128, 0)
    return (a @ b).to(out_dtype)


def _int_mm(a, b):
    assert (
        len(a) > 16 and b.shape[0] % 8 == b.shape[1] % 8 == 0 and a.is_contiguous() and b.t().is_contiguous()
    )
    return _cpu_int_mm(a, b)


def _tile_places(outputs, inputs, k_tiles):
    """The word and the bit of each weight. A warp's 32 lanes hold 8 rows, as a 16 x 8 x 16 product wants."""
    n, k = torch.arange(outputs)[:, None], torch.arange(inputs)[None, :]
    lane, inner = n % 8 * 4 + k // 2 % 4, k // 32 % (k_tiles // 2)
    tile = n // 8 * (inputs // (16 * k_tiles)) + k // (16 * k_tiles)
    return (tile * 32 + lane) * (k_tiles // 2) + inner, k // 8 % 4 * 4 + k % 2 * 16


def _convert_weight_to_int4pack(pairs, k_tiles):
    outputs, inputs = len(pairs), 2 * pairs.shape[1]
    assert pairs.dtype == torch.uint8 and pairs.is_contiguous() and k_tiles in (2, 4, 8)
    assert outputs % 8 == inputs % (16 * k_tiles) == 0
    word, bit = _tile_places(outputs, inputs, k_tiles)
    codes = torch.stack([pairs >> 4, pairs & 15], dim=2).flatten(1).long()
    words = torch.zeros(outputs * inputs // 8, dtype=torch.long)
    return (
        words.index_add_(0, word.flatten(), (codes << bit).flatten())
        .int()
        .view(outputs // 8, -1, 32, k_tiles // 2)
    )


def _weight_int4pack_mm(x, packed, group_size, factors):
    outputs, inputs = 8 * len(packed), x.shape[1]
    assert (
        x.dtype == factors.dtype == torch.bfloat16
        and x.is_contiguous()
        and factors.is_contiguous()
        and len(x)
    )
    assert group_size in (32, 64, 128, 256) and factors.shape == (inputs / group_size, outputs, 2)
    word, bit = _tile_places(outputs, inputs, 2 * packed.shape[3])
    codes = ((packed.flatten()[word] >> bit) & 15).int()
    return torch._weight_int4pack_mm_for_cpu(
        x, torch._convert_weight_to_int4pack_for_cpu(codes, 2), group_size, factors
    )
