"""An encoder's kernels: bidirectional attention over a ragged batch, and the residual with LayerNorm."""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda import tiling
from workers.kernels.cuda.rowwise import row_warps
from workers.kernels.interface import AttentionMetadata


@triton.jit(do_not_specialize=["query_starts"])
def encoder_attention_kernel(
    qkv, out, query_starts, scale,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes a tile of one sequence's queries, for one head."""
    sequence, head, first_row = tl.program_id(0), tl.program_id(1), tl.program_id(2) * ROWS
    first = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - first
    if first_row >= tokens:
        return
    WIDTH: tl.constexpr = HEADS * DIM
    row, column = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    own, inside = qkv + first.to(tl.int64) * 3 * WIDTH + head * DIM, (row < tokens) & (column < DIM)
    q = tl.load(own + row * 3 * WIDTH + column, inside, other=0.0)
    acc = tl.zeros([ROWS, BLOCK_DIM], tl.float32)
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    for start in range(0, tokens, KEYS):
        key = start + tl.arange(0, KEYS)
        places, held = own + key[:, None] * 3 * WIDTH + column, (key[:, None] < tokens) & (column < DIM)
        scores = tl.dot(q, tl.trans(tl.load(places + WIDTH, held, other=0.0)), input_precision="ieee")
        scores = tl.where(key[None, :] < tokens, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, axis=1), new_peak
        v = tl.load(places + 2 * WIDTH, held, other=0.0)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
    tl.store(
        out + first.to(tl.int64) * WIDTH + head * DIM + row * WIDTH + column, acc / total[:, None], inside
    )


def encoder_attention(qkv: Tensor, heads: int, metadata: AttentionMetadata) -> Tensor:
    dim = qkv.shape[1] // (3 * heads)
    out = qkv.new_empty(len(qkv), heads * dim)
    tile = tiling.prefill_tile(dim, qkv.itemsize, tiling.card_of(qkv.device))
    encoder_attention_kernel[len(metadata.context_lens), heads, -(-metadata.max_query_len // tile.rows)](
        qkv, out, metadata.query_starts, math.log2(math.e) * dim**-0.5,
        heads, dim, tiling.dot_side(dim), tile.rows, tile.keys,
        num_warps=tile.warps, num_stages=min(tile.stages, 3), maxnreg=tiling.ALL_REGISTERS,
    )  # fmt: skip
    return out


@triton.jit
def add_layer_norm_kernel(
    residual, update, weight, bias, out, eps, HIDDEN: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    row, inside = tl.program_id(0).to(tl.int64) * HIDDEN + columns, columns < HIDDEN
    x = tl.load(residual + row, inside, other=0.0).to(tl.float32)
    x += tl.load(update + row, inside, other=0.0).to(tl.float32)
    x = tl.where(inside, x - tl.sum(x) / HIDDEN, 0.0)
    x *= tl.rsqrt(tl.sum(x * x) / HIDDEN + eps) * tl.load(weight + columns, inside).to(tl.float32)
    x += tl.load(bias + columns, inside).to(tl.float32)
    tl.store(residual + row, x, inside)
    tl.store(out + row, x, inside)


def add_layer_norm(residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    tokens, hidden = residual.shape
    out, block = residual.new_empty(tokens, hidden), tiling.power_of_two(hidden)
    add_layer_norm_kernel[(tokens,)](
        residual, update, weight, bias, out, eps, hidden, block, num_warps=row_warps(block)
    )
    return out
