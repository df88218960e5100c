"""Kernels that read each token's row once: residual with RMSNorm, and the gated activation."""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda.tiling import power_of_two

SILU_BLOCK = 1024


def row_warps(block: int) -> int:
    return min(max(block // 512, 1), 16)


@triton.jit
def normed_row(residual, update, weight, eps, token, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    """Adds a token's update to its residual, and returns the norm in float32, with zeros past its end."""
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    row = token * HIDDEN + columns
    scale = tl.load(weight + columns, inside, other=0.0)
    x = tl.load(residual + row, inside, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + row, inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + row, x, inside)
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps) * scale.to(tl.float32)


@triton.jit
def add_rms_norm_kernel(residual, update, weight, out, eps, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    normed = normed_row(residual, update, weight, eps, token, HIDDEN, BLOCK)
    tl.store(out + token * HIDDEN + columns, normed, columns < HIDDEN)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, hidden = residual.shape
    out, block = residual.new_empty(tokens, hidden), power_of_two(hidden)
    add_rms_norm_kernel[(tokens,)](
        residual, update, weight, out, eps, hidden, block, num_warps=row_warps(block)
    )
    return out


@triton.jit
def gated_columns(gate_up, token, columns, WIDTH: tl.constexpr):
    """SiLU of a token's gate times its up projection, in float32, with zeros past the row's end."""
    source, inside = gate_up + token * 2 * WIDTH + columns, columns < WIDTH
    gate = tl.load(source, inside, other=0.0).to(tl.float32)
    return gate * tl.sigmoid(gate) * tl.load(source + WIDTH, inside, other=0.0).to(tl.float32)


@triton.jit
def silu_mul_kernel(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + token * WIDTH + columns, gated_columns(gate_up, token, columns, WIDTH), columns < WIDTH)


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    silu_mul_kernel[(tokens * -(-width // SILU_BLOCK),)](gate_up, out, width, SILU_BLOCK, num_warps=4)
    return out
