"""A product that widens a quantised weight one tile at a time, in registers.

It serves every format, shape and dtype, and so whatever torch's products do not.
"""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda import tiling
from workers.kernels.cuda.codes import for_kernel, widen
from workers.kernels.quantized import INT4_MIDDLE, Code, QuantizedWeight

_INT4_MIDDLE = tl.constexpr(INT4_MIDDLE)


@dataclass(frozen=True, slots=True)
class WideningLinear:
    """Codes of int32 are int4 as `_convert_weight_to_int4pack` lays it out, seen as `[N, K / 8]`.

    Their `scales` are then torch's `[G, N, 2]`: a scale, and an offset to add after it.
    """

    code: Code
    codes: Tensor
    scales: Tensor  # [G, N], so that a tile's are adjacent
    zeros: Tensor | None  # [G, N]
    group_size: int
    bias: Tensor | None

    @classmethod
    def of(cls, weight: QuantizedWeight, bias: Tensor | None) -> "WideningLinear":
        zeros = None if weight.zeros is None else weight.zeros.t().contiguous()
        codes, scales = for_kernel(weight.codes.contiguous()), weight.scales.t().contiguous()
        return cls(weight.code, codes, scales, zeros, weight.group_size, bias)

    @property
    def group(self) -> int:
        """The inputs that share a scale, or 0 for the whole row."""
        return self.group_size if len(self.scales) > 1 else 0

    @property
    def scale_last(self) -> bool:
        """One scale for a whole row, with no offset, can wait until the sum is done."""
        return not self.group and self.zeros is None and self.codes.dtype != torch.int32

    def __call__(self, x: Tensor) -> Tensor:
        (tokens, inputs), outputs = x.shape, len(self.codes)
        group, scale_last = self.group, self.scale_last
        tile = tiling.product_tile(tokens, x.itemsize, tiling.card_of(x.device), scale_last=scale_last)
        out = x.new_empty(tokens, outputs)
        if not tokens:  # Even an empty launch compiles its kernel, and int4 has no other use for this tile.
            return out
        # Programs that share weights are adjacent, so that all but the first find them in the L2 cache.
        widening_kernel[-(-tokens // tile.tokens), -(-outputs // tile.outputs)](
            x, self.codes, self.scales, self.zeros, self.bias, out,
            tokens, outputs, inputs, self.codes.shape[1],
            self.code, group, math.gcd(group, tile.inputs), scale_last,
            tile.tokens, tile.outputs, tile.inputs,
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
        )  # fmt: skip
        return out


@triton.jit
def _load_codes(codes, row, row_length, first, CODE: tl.constexpr, BLOCK_K: tl.constexpr):
    """`[len(row), BLOCK_K]` codes from input `first` on, one to an element."""
    rows: tl.constexpr = row.shape[0]
    tiled: tl.constexpr = codes.dtype.element_ty == tl.int32
    packing: tl.constexpr = 8 if tiled else 2 if CODE == "int4" or CODE == "fp4" else 1
    column = tl.multiple_of(first // packing, BLOCK_K // packing) + tl.arange(0, BLOCK_K // packing)[None, :]
    row = row[:, None].to(tl.int64)
    if tiled:
        # A tile is 8 rows of 16 words. Input 32a + 8b + 2c + d of a row is in word 4c + a, at bit 16d + 4b.
        place = row // 8 * 8 * row_length + column // 16 * 128 + row % 8 * 16 + column % 16
        words = tl.load(codes + place, column < row_length, other=0)
        words = (
            words.reshape(rows, BLOCK_K // 128, 4, 4).permute(0, 1, 3, 2).reshape(rows, BLOCK_K // 32, 1, 4)
        )
        words = (words >> 4 * tl.arange(0, 4)[None, None, :, None]).reshape(rows, BLOCK_K // 2)
        loaded = tl.interleave(words & 15, (words >> 16) & 15)
    else:
        loaded = tl.load(codes + row * row_length + column, column < row_length, other=0.0)
        if packing == 2:
            loaded = tl.interleave(loaded & 15, loaded >> 4)
    return loaded


@triton.jit
def _values(codes, CODE: tl.constexpr):
    """Codes as float32. Their bits are moved into a float's, because a card converts integers slowly."""
    if CODE == "fp8":
        values = widen(codes, tl.float32)
    elif CODE == "fp4":
        bits = codes.to(tl.int32)
        values = (((bits & 7) << 22) | ((bits & 8) << 28)).to(tl.float32, bitcast=True) * 2.0**126
    else:  # 0x4B400000 is 1.5 * 2**23, where floats are whole numbers in order.
        middle: tl.constexpr = _INT4_MIDDLE if CODE == "int4" else 0
        values = (codes.to(tl.int32) + 0x4B400000).to(tl.float32, bitcast=True) - (12582912.0 + middle)
    return values


@triton.jit
def _group_factors(scales, zeros, place, TILED: tl.constexpr):
    """A group's weights are `value * scale + offset`."""
    scale = tl.load(scales + (2 * place if TILED else place)).to(tl.float32)
    if TILED:
        offset = tl.load(scales + 2 * place + 1).to(tl.float32)
    elif zeros is None:
        offset = tl.zeros_like(scale)
    else:
        offset = (_INT4_MIDDLE - tl.load(zeros + place).to(tl.float32)) * scale
    return scale, offset


@triton.jit(do_not_specialize=["tokens"])
def widening_kernel(
    x, codes, scales, zeros, bias, out, tokens, outputs, inputs, row_length,
    CODE: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, SCALE_LAST: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    multiply_tile(
        x, token, out, token, token < tokens, codes, scales, zeros, bias, outputs, inputs, row_length,
        CODE, GROUP, RUN, SCALE_LAST, BLOCK_N, BLOCK_K,
    )  # fmt: skip


@triton.jit
def multiply_tile(
    x, x_row, out, out_row, wanted, codes, scales, zeros, bias, outputs, inputs, row_length,
    CODE: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, SCALE_LAST: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Multiplies the `wanted` rows of `x` by the block of outputs that the grid's second axis names.

    A GROUP of 0 is the whole row. Each RUN of a tile's inputs lies within one group. Without `scales`, the
    codes are the weights themselves.
    """
    tiled: tl.constexpr = codes.dtype.element_ty == tl.int32
    output = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    held = tl.minimum(output, outputs - 1)  # Reading the last row again spares a mask.
    x_rows = x + x_row[:, None].to(tl.int64) * inputs

    acc = tl.zeros([x_row.shape[0], BLOCK_N], tl.float32)
    for first in range(0, inputs, BLOCK_K):
        weights = _load_codes(codes, held, row_length, first, CODE, BLOCK_K)
        if scales is not None:
            weights = _values(weights, CODE)
        if scales is not None and not SCALE_LAST:
            start = tl.minimum(first + tl.arange(0, BLOCK_K // RUN) * RUN, inputs - 1)
            group = start // GROUP if GROUP else start * 0
            scale, offset = _group_factors(scales, zeros, group[None, :] * outputs + held[:, None], tiled)
            weights = weights.reshape(BLOCK_N, BLOCK_K // RUN, RUN) * scale[:, :, None] + offset[:, :, None]
            weights = weights.reshape(BLOCK_N, BLOCK_K)
        column = first + tl.arange(0, BLOCK_K)[None, :]
        piece = tl.load(x_rows + column, wanted[:, None] & (column < inputs), other=0.0)
        acc = tl.dot(piece, tl.trans(weights.to(piece.dtype)), acc, input_precision="ieee")

    if SCALE_LAST:
        acc *= tl.load(scales + held).to(tl.float32)[None, :]
    if bias is not None:
        acc += tl.load(bias + held).to(tl.float32)[None, :]
    inside = wanted[:, None] & (output[None, :] < outputs)
    tl.store(out + out_row[:, None].to(tl.int64) * outputs + output[None, :], acc, inside)
