"""Kernels that read each token's row once: residual with RMSNorm, and the gated activation."""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda.tiling import power_of_two

SILU_BLOCK = 1024


@triton.jit
def add_rms_norm_kernel(residual, update, weight, out, eps, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    inside = columns < HIDDEN
    row = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    scale = tl.load(weight + columns, inside)
    x = tl.load(residual + row, inside, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + row, inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + row, x, inside)
    wide = x.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide) / HIDDEN + eps)
    tl.store(out + row, normed * scale.to(tl.float32), inside)


def add_rms_norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    tokens, hidden = residual.shape
    out = residual.new_empty(tokens, hidden)
    block = power_of_two(hidden)
    warps = min(max(block // 512, 1), 16)
    add_rms_norm_kernel[(tokens,)](residual, update, weight, out, eps, hidden, block, num_warps=warps)
    return out


@triton.jit
def silu_mul_kernel(gate_up, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + token * 2 * WIDTH + columns, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + columns, inside, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


def silu_mul(gate_up: Tensor) -> Tensor:
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    silu_mul_kernel[(tokens * -(-width // SILU_BLOCK),)](gate_up, out, width, SILU_BLOCK, num_warps=4)
    return out
