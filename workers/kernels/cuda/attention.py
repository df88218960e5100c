"""Causal attention that reads the pages in place.

A program takes one KV head, and its rows are (token, query head) pairs that share that head, so that a tile
of keys is read once for the whole group. Prefill cuts a chunk's rows into tiles. Decode has one token's rows
only, so it fills the card by cutting the context into splits, which a second kernel merges.
"""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda import tiling
from workers.kernels.cuda.paging import slot_offset
from workers.kernels.interface import AttentionMetadata

LONG_SPLIT = tl.constexpr(2048)  # tokens, past which a context takes more than the usual splits
BATCH_ARGUMENTS = ["query_starts", "context_lens", "page_table", "table_stride"]


def attention(queries: Tensor, layer_cache: Tensor, metadata: AttentionMetadata, window: int) -> Tensor:
    tokens, heads, dim = queries.shape
    out = queries.new_empty(tokens, heads * dim)
    if metadata.decode_count:
        _decode(queries, layer_cache, metadata, window, out)
    if tokens > metadata.decode_count:
        _prefill(queries, layer_cache, metadata, window, out)
    return out


def _score_scale(dim: int) -> float:
    return math.log2(math.e) / math.sqrt(dim)  # The softmax is taken in base 2, which the hardware has.


@triton.jit
def _empty_softmax(ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """Each row's weighted values, largest score and sum of weights. A finite start spares `inf - inf`."""
    peak = tl.full([ROWS], -1e30, tl.float32)
    return tl.zeros([ROWS, BLOCK_DIM], tl.float32), peak, tl.zeros([ROWS], tl.float32)


@triton.jit
def _attend(
    acc, peak, total, q, position, scale, cache, values_offset, pages, kv_head, start, stop,
    MASKED: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Folds keys `start..stop` into a running softmax for the rows `q`, which are at `position`.

    Unless MASKED, the range must be whole tiles that every row sees.
    """
    column = tl.arange(0, BLOCK_DIM)[None, :]
    for first in range(start, stop, KEYS):
        key = first + tl.arange(0, KEYS)
        # Past the end, repeat the last key: a weight of zero would not cancel an unwritten slot's NaN.
        read = tl.minimum(key, stop - 1) if MASKED else key
        offset = slot_offset(tl.load(pages + read // PAGE), read % PAGE, kv_head, KV_HEADS, PAGE, DIM)
        source = cache + offset[:, None] + column
        if DIM == BLOCK_DIM:
            k, v = tl.load(source), tl.load(source + values_offset)
        else:
            k = tl.load(source, column < DIM, other=0.0)
            v = tl.load(source + values_offset, column < DIM, other=0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if MASKED:
            seen = key[None, :] <= tl.minimum(position, stop - 1)[:, None]
            if WINDOW:
                seen &= key[None, :] > position[:, None] - WINDOW
            scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision="ieee")
        peak = new_peak
    return acc, peak, total


@triton.jit
def _first_tile(query_starts, first_sequence, sequence, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Numbers the tiles without a prefix sum, at the price of at most one empty tile a sequence."""
    tokens_before = tl.load(query_starts + sequence) - first_sequence
    return tokens_before * GROUP // ROWS + sequence - first_sequence


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "first_sequence", "sequences"])
def prefill_kernel(
    queries, out, scale, cache, values_offset, query_starts, context_lens, page_table, table_stride,
    first_sequence, sequences,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    # A chunk's last tiles see the most keys, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    sequence, beyond = first_sequence, sequences
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        reached = _first_tile(query_starts, first_sequence, middle, GROUP, ROWS) <= tile
        sequence, beyond = tl.where(reached, middle, sequence), tl.where(reached, beyond, middle)
    first_row = (tile - _first_tile(query_starts, first_sequence, sequence, GROUP, ROWS)) * ROWS
    first_token = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - first_token
    if first_row >= tokens * GROUP:
        return

    cached = tl.load(context_lens + sequence) - tokens
    row = first_row + tl.arange(0, ROWS)
    token = tl.minimum(row // GROUP, tokens - 1)
    position = cached + token
    column = tl.arange(0, BLOCK_DIM)[None, :]
    head = ((first_token + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    place = head[:, None] * DIM + column
    inside = (row < tokens * GROUP)[:, None] & (column < DIM)
    q = tl.load(queries + place, inside, other=0.0)

    # Only the window's edge and the diagonal need masks; every row sees the keys between them.
    pages = page_table + sequence.to(tl.int64) * table_stride
    earliest = cached + first_row // GROUP
    stop = cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, tokens)
    acc, peak, total = _empty_softmax(ROWS, BLOCK_DIM)
    clear = 0
    if WINDOW:
        start = tl.maximum(earliest + 1 - WINDOW, 0)
        clear = tl.minimum(start + tl.cdiv(tl.maximum(stop - WINDOW, 0) - start, KEYS) * KEYS, stop)
        acc, peak, total = _attend(
            acc, peak, total, q, position, scale, cache, values_offset, pages, kv_head, start, clear,
            True, WINDOW, KV_HEADS, PAGE, DIM, BLOCK_DIM, KEYS,
        )  # fmt: skip
    diagonal = clear + tl.maximum(earliest + 1 - clear, 0) // KEYS * KEYS
    acc, peak, total = _attend(
        acc, peak, total, q, position, scale, cache, values_offset, pages, kv_head, clear, diagonal,
        False, WINDOW, KV_HEADS, PAGE, DIM, BLOCK_DIM, KEYS,
    )  # fmt: skip
    acc, peak, total = _attend(
        acc, peak, total, q, position, scale, cache, values_offset, pages, kv_head, diagonal, stop,
        True, WINDOW, KV_HEADS, PAGE, DIM, BLOCK_DIM, KEYS,
    )  # fmt: skip
    tl.store(out + place, acc / total[:, None], inside)


def _prefill(
    queries: Tensor, layer_cache: Tensor, metadata: AttentionMetadata, window: int, out: Tensor
) -> None:
    tokens, heads, dim = queries.shape
    _, _, kv_heads, page_size, _ = layer_cache.shape
    group, first, sequences = heads // kv_heads, metadata.decode_count, metadata.context_lens.shape[0]
    tile = tiling.prefill_tile(dim, queries.itemsize, tiling.card_of(queries.device))
    tiles = (tokens - first) * group // tile.rows + sequences - first
    prefill_kernel[(tiles * kv_heads,)](
        queries, out, _score_scale(dim), layer_cache, layer_cache.stride(0),
        metadata.query_starts, metadata.context_lens, metadata.page_table, metadata.page_table.stride(0),
        first, sequences,
        window, group, kv_heads, page_size, dim, tiling.dot_side(dim), tile.rows, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _cut_context(context, usual_splits, most_splits, WINDOW: tl.constexpr, KEYS: tl.constexpr):
    """The first key that the new token sees, the keys in a split, and how many splits that makes."""
    visible = tl.minimum(context, WINDOW) if WINDOW else context
    splits = tl.minimum(tl.maximum(usual_splits, tl.cdiv(visible, LONG_SPLIT)), most_splits)
    span = tl.maximum(tl.cdiv(visible, splits * KEYS), 1) * KEYS
    return context - visible, span, tl.maximum(tl.cdiv(visible, span), 1)


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "usual_splits", "most_splits"])
def decode_kernel(
    queries, out, parts, log_totals, scale, cache, values_offset, context_lens, page_table, table_stride,
    usual_splits, most_splits,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One split of one sequence. An only split goes straight to `out`, and others to `parts`."""
    kv_head, split, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    context = tl.load(context_lens + sequence)
    start, span, splits = _cut_context(context, usual_splits, most_splits, WINDOW, KEYS)
    if split >= splits:
        return

    row = tl.arange(0, ROWS)
    column = tl.arange(0, BLOCK_DIM)[None, :]
    head = (sequence * KV_HEADS + kv_head) * GROUP + row
    inside = (row < GROUP)[:, None] & (column < DIM)
    q = tl.load(queries + head[:, None] * DIM + column, inside, other=0.0)
    start += split * span
    acc, peak, total = _empty_softmax(ROWS, BLOCK_DIM)
    acc, peak, total = _attend(
        acc, peak, total, q, tl.zeros([ROWS], tl.int32) + context - 1, scale, cache, values_offset,
        page_table + sequence * table_stride, kv_head, start, tl.minimum(start + span, context),
        True, 0, KV_HEADS, PAGE, DIM, BLOCK_DIM, KEYS,
    )  # fmt: skip
    total = tl.where(context > 0, total, 1.0)  # A graph's padding has no keys, and gets zeros.
    acc /= total[:, None]
    if splits == 1:
        tl.store(out + head[:, None] * DIM + column, acc, inside)
    else:
        part = head * most_splits + split
        tl.store(parts + part[:, None] * DIM + column, acc, inside)
        tl.store(log_totals + part, peak + tl.log2(total), row < GROUP)


@triton.jit(do_not_specialize=["context_lens", "usual_splits", "most_splits"])
def merge_kernel(
    out, parts, log_totals, context_lens, usual_splits, most_splits,
    WINDOW: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, KEYS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
):  # fmt: skip
    """Averages one query head's splits, each by its share of the softmax."""
    sequence = tl.program_id(1).to(tl.int64)
    _, _, splits = _cut_context(tl.load(context_lens + sequence), usual_splits, most_splits, WINDOW, KEYS)
    if splits == 1:
        return
    head = sequence * tl.num_programs(0) + tl.program_id(0)
    split = tl.arange(0, BLOCK_SPLITS)
    column = tl.arange(0, BLOCK_DIM)
    part = head * most_splits + split
    inside = (split < splits)[:, None] & (column < DIM)[None, :]
    values = tl.load(parts + part[:, None] * DIM + column[None, :], inside, other=0.0)
    log_total = tl.load(log_totals + part, split < splits, other=float("-inf"))
    share = tl.exp2(log_total - tl.max(log_total))
    tl.store(out + head * DIM + column, tl.sum(values * share[:, None], axis=0) / tl.sum(share), column < DIM)


def _decode(
    queries: Tensor, layer_cache: Tensor, metadata: AttentionMetadata, window: int, out: Tensor
) -> None:
    _, heads, dim = queries.shape
    _, _, kv_heads, page_size, _ = layer_cache.shape
    group, sequences, block_dim = heads // kv_heads, metadata.decode_count, tiling.dot_side(dim)
    tile = tiling.decode_tile(group, dim, queries.itemsize)
    usual, most = tiling.decode_splits(sequences, kv_heads, tiling.card_of(queries.device))
    parts = queries.new_empty(sequences, heads, most, dim, dtype=torch.float32)
    log_totals = parts.new_empty(sequences, heads, most)
    decode_kernel[kv_heads, most, sequences](
        queries, out, parts, log_totals, _score_scale(dim), layer_cache, layer_cache.stride(0),
        metadata.context_lens, metadata.page_table, metadata.page_table.stride(0), usual, most,
        window, group, kv_heads, page_size, dim, block_dim, tile.rows, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    merge_kernel[heads, sequences](
        out, parts, log_totals, metadata.context_lens, usual, most,
        window, dim, block_dim, tile.keys, tiling.MAX_SPLITS, num_warps=4,
    )  # fmt: skip
