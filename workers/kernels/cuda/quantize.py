"""Quantising activations for an 8-bit product, alone or inside the norm or activation that makes them."""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda.codes import FP8_MAX, INT8_MAX, narrow
from workers.kernels.cuda.rowwise import gated_columns, normed_row, row_warps
from workers.kernels.cuda.tiling import power_of_two

SCALE_BLOCK = 128  # the only size that torch's block-scaled product takes
ROW_PIECE = 8192  # columns that a program holds at once
ROW_REGISTERS = 128  # all that 16 warps can have. Left to choose, ptxas takes fewer and spills.

_SCALE_BLOCK = tl.constexpr(SCALE_BLOCK)


class QuantizedRows(NamedTuple):
    """Rows past `tokens` are padding, and hold anything."""

    codes: Tensor  # [rows, width]
    scales: Tensor  # float32 [blocks, rows]
    tokens: int


@dataclass(frozen=True, slots=True)
class Quantizer:
    """The form in which a product takes its input."""

    dtype: torch.dtype
    scaling: Literal["static", "row", "block"]
    static_scale: float = 1.0
    row_multiple: int = 1

    def quantize(self, x: Tensor, *, gated: bool = False) -> QuantizedRows:
        """Quantises `x`, or its `silu_mul` if `gated`."""
        width = x.shape[1] // (1 + gated)
        rows, block = self._empty(x, width), min(power_of_two(width), ROW_PIECE)
        quantize_kernel[(len(x),)](
            x, rows.codes, rows.scales, len(rows.codes), self.static_scale,
            gated, self.scaling, width, block, num_warps=row_warps(block), maxnreg=ROW_REGISTERS,
        )  # fmt: skip
        return rows

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float
    ) -> QuantizedRows:
        tokens, hidden = residual.shape
        rows, block = self._empty(residual, hidden), power_of_two(hidden)
        norm_quantize_kernel[(tokens,)](
            residual, update, weight, eps, rows.codes, rows.scales, len(rows.codes), self.static_scale,
            self.scaling, hidden, block, num_warps=row_warps(block), maxnreg=ROW_REGISTERS,
        )  # fmt: skip
        return rows

    def _empty(self, x: Tensor, width: int) -> QuantizedRows:
        rows = max(len(x) + -len(x) % self.row_multiple, self.row_multiple)  # A step may want no rows.
        blocks = width // SCALE_BLOCK if self.scaling == "block" else 1
        scales = x.new_empty(blocks, rows, dtype=torch.float32)
        return QuantizedRows(x.new_empty(rows, width, dtype=self.dtype), scales, len(x))


@triton.jit
def _scale_for(peak, dtype: tl.constexpr):
    """The floor keeps a row of zeros, such as a graph's padding, from dividing by zero."""
    return tl.maximum(peak, 1e-20) * (1 / (INT8_MAX if dtype == tl.int8 else FP8_MAX))


@triton.jit
def _reciprocal(scale):
    """Triton's `/` is approximate, and 16-bit values often lie halfway between two codes."""
    return tl.div_rn(1.0, scale)


@triton.jit
def _store_piece(
    values, row_scale, codes, scales, rows, token, first,
    SCALING: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Stores a token's columns from `first` on, and their scales."""
    dtype: tl.constexpr = codes.dtype.element_ty
    if SCALING == "block":
        values = values.reshape(BLOCK // _SCALE_BLOCK, _SCALE_BLOCK)
        scale = _scale_for(tl.max(tl.abs(values), axis=1), dtype)
        block = first // _SCALE_BLOCK + tl.arange(0, BLOCK // _SCALE_BLOCK)
        tl.store(scales + block * rows + token, scale, block < WIDTH // _SCALE_BLOCK)
        values = (values * _reciprocal(scale)[:, None]).reshape(BLOCK)
    else:
        tl.store(scales + token, row_scale)
        values *= _reciprocal(row_scale)
    columns = first + tl.arange(0, BLOCK)
    tl.store(codes + token * WIDTH + columns, narrow(values, dtype), columns < WIDTH)


@triton.jit(do_not_specialize=["rows"])
def norm_quantize_kernel(
    residual, update, weight, eps, codes, scales, rows, scale,
    SCALING: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    values = normed_row(residual, update, weight, eps, token, HIDDEN, BLOCK)
    if SCALING == "row":
        scale = _scale_for(tl.max(tl.abs(values)), codes.dtype.element_ty)
    _store_piece(values, scale, codes, scales, rows, token, 0, SCALING, HIDDEN, BLOCK)


@triton.jit
def _load_piece(x, token, first, GATED: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    columns = first + tl.arange(0, BLOCK)
    if GATED:
        values = gated_columns(x, token, columns, WIDTH)
    else:
        values = tl.load(x + token * WIDTH + columns, columns < WIDTH, other=0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["rows"])
def quantize_kernel(
    x, codes, scales, rows, scale,
    GATED: tl.constexpr, SCALING: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """An MLP's row is too wide for registers, so a scale for the whole row takes a pass of its own."""
    token = tl.program_id(0).to(tl.int64)
    if SCALING == "row":
        peaks = tl.zeros([BLOCK], tl.float32)
        for first in range(0, WIDTH, BLOCK):
            peaks = tl.maximum(peaks, tl.abs(_load_piece(x, token, first, GATED, WIDTH, BLOCK)))
        scale = _scale_for(tl.max(peaks), codes.dtype.element_ty)
    for first in range(0, WIDTH, BLOCK):
        values = _load_piece(x, token, first, GATED, WIDTH, BLOCK)
        _store_piece(values, scale, codes, scales, rows, token, first, SCALING, WIDTH, BLOCK)


@triton.jit
def rescale_kernel(sums, row_scales, column_scales, bias, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    values = tl.load(sums + token * WIDTH + columns, inside).to(tl.float32)
    values *= tl.load(row_scales + token) * tl.load(column_scales + columns, inside)
    if bias is not None:
        values += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, values, inside)


def rescale(
    sums: Tensor, rows: QuantizedRows, column_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Turns the sums of an unscaled product into activations."""
    width, block = sums.shape[1], 1024
    out = sums.new_empty(rows.tokens, width, dtype=dtype)
    rescale_kernel[rows.tokens, -(-width // block)](sums, rows.scales, column_scales, bias, out, width, block)
    return out
