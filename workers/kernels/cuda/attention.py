"""Causal attention that reads the pages in place.

A program takes one KV head, and its rows are (token, query head) pairs that share that head, so that a tile
of keys is read once for the whole group. Prefill cuts a chunk's rows into tiles. Decode has one token's rows
only, so it fills the card by cutting the context into splits, which a second kernel merges.

Latents are one KV head whose keys begin with their values. The rest of such a key is its tail, which takes a
product of its own, because a tile's sides are powers of two.

A grid's size follows from the batch's padded sizes, and each program finds its work from `query_starts`.
"""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda import tiling
from workers.kernels.cuda.codes import for_kernel, widen
from workers.kernels.cuda.paging import slot_offset, store_latents
from workers.kernels.interface import PLAIN_SCORING, UNSCALED, AttentionMetadata, KvScales, Scoring

LOG2_E = tl.constexpr(math.log2(math.e))  # The softmax is taken in base 2, which the hardware has.
LONG_SPLIT = tl.constexpr(2048)  # tokens, past which a context takes more than the usual splits
LONG_SPLITS = tl.constexpr(tiling.LONG_SPLITS)
MAX_SPLITS = tl.constexpr(tiling.MAX_SPLITS)
SCAN = tl.constexpr(256)  # sequences whose starts a program reads at once
BATCH_ARGUMENTS = ["query_starts", "sequences", "decodes", "context_lens", "page_table", "table_stride"]


class _Source(NamedTuple):
    """The kernels' arguments that say what to attend to, and how."""

    cap_scale: float | None  # If set, a product p of a query and a key first becomes `tanh(p * cap_scale)`.
    scale: float
    value_scale: float
    sinks: Tensor | None
    cache: Tensor  # the keys, `[pages, kv_heads, page_size, width]`
    values_offset: int | None  # from a key to its value, or None for latents


def attention(
    queries: Tensor,
    layer_cache: Tensor,
    metadata: AttentionMetadata,
    window: int,
    scales: KvScales = UNSCALED,
    scoring: Scoring = PLAIN_SCORING,
) -> Tensor:
    cap, scale = scoring.soft_cap, scales.key * (scoring.scale or queries.shape[2] ** -0.5)
    source = _Source(
        scale / cap if cap else None, (cap or scale) * LOG2_E.value, float(scales.value), scoring.sinks,
        for_kernel(layer_cache)[0], layer_cache.stride(0),
    )  # fmt: skip
    return _attend_batch(queries, source, metadata, window, queries.shape[2]).flatten(1)


def latent_attention(
    queries: Tensor,
    latents: Tensor,
    layer_cache: Tensor,
    metadata: AttentionMetadata,
    value_dim: int,
    scale: float,
) -> Tensor:
    store_latents(latents, layer_cache, metadata)
    source = _Source(None, scale * LOG2_E.value, 1.0, None, for_kernel(layer_cache)[:, None], None)
    return _attend_batch(queries, source, metadata, 0, value_dim)


def _attend_batch(
    queries: Tensor, source: _Source, metadata: AttentionMetadata, window: int, value_dim: int
) -> Tensor:
    queries, out = queries.contiguous(), queries.new_empty(*queries.shape[:2], value_dim)
    if metadata.decode_count != 0:
        _decode(queries, source, metadata, window, out)
    if metadata.decode_count != len(queries):
        _prefill(queries, source, metadata, window, out)
    return out


def _shape(source: _Source, out: Tensor) -> tuple[int, ...]:
    """The kernels' constants from GROUP to BLOCK_TAIL."""
    (_, kv_heads, page_size, width), (_, heads, dim) = source.cache.shape, out.shape
    block_tail = tiling.dot_side(width - dim) if width > dim else 0
    return heads // kv_heads, kv_heads, page_size, width, dim, tiling.dot_side(dim), block_tail


def _batch(metadata: AttentionMetadata) -> tuple[Tensor, int, int, Tensor]:
    decodes = -1 if metadata.decode_count is None else metadata.decode_count
    return metadata.query_starts, len(metadata.context_lens), decodes, metadata.context_lens


@triton.jit
def _count_decodes(query_starts, sequences, decodes):
    """How many leading sequences bring one token. The host passes a negative `decodes` if it cannot tell."""
    if decodes < 0:
        decodes = 0
        for first in range(0, sequences, SCAN):
            index = first + tl.arange(0, SCAN)
            start = tl.load(query_starts + index, index < sequences, other=-1)
            end = tl.load(query_starts + index + 1, index < sequences, other=-1)
            decodes += tl.sum(((start == index) & (end == index + 1)).to(tl.int32))
    return decodes


@triton.jit
def _start_softmax(sinks, head, sunk, ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr):
    """Each row's weighted values, largest score and sum of weights. A finite start spares `inf - inf`.

    A row that is `sunk` has seen its head's sink, if the layer has any.
    """
    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        peak = tl.maximum(peak, tl.load(sinks + head, sunk, other=float("-inf")) * LOG2_E)
        total += sunk.to(tl.float32)
    return tl.zeros([ROWS, BLOCK_DIM], tl.float32), peak, total


@triton.jit
def _load_columns(rows, FIRST: tl.constexpr, STOP: tl.constexpr, BLOCK: tl.constexpr):
    """Columns `FIRST..STOP` of each row, padded with zeros."""
    column = FIRST + tl.arange(0, BLOCK)[None, :]
    if FIRST + BLOCK == STOP:
        loaded = tl.load(rows[:, None] + column)
    else:
        loaded = tl.load(rows[:, None] + column, column < STOP, other=0.0)
    return loaded


@triton.jit
def _attend(
    acc, peak, total, q, q_tail, position, cap_scale, scale, cache, values_offset, pages, kv_head,
    start, stop, MASKED: tl.constexpr, WINDOW: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Folds keys `start..stop` into a running softmax for the rows `q`, which are at `position`.

    Unless MASKED, the range must be whole tiles that every row sees.
    """
    for first in range(start, stop, KEYS):
        key = first + tl.arange(0, KEYS)
        # Past the end, repeat the last key: a weight of zero would not cancel an unwritten slot's NaN.
        read = tl.minimum(key, stop - 1) if MASKED else key
        rows = cache + slot_offset(tl.load(pages + read // PAGE), read % PAGE, kv_head, KV_HEADS, PAGE, WIDTH)
        k = widen(_load_columns(rows, 0, DIM, q.shape[1]), q.dtype)
        if values_offset is None:
            v = k
        else:
            v = widen(_load_columns(rows + values_offset, 0, DIM, q.shape[1]), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if WIDTH > DIM:
            k_tail = widen(_load_columns(rows, DIM, WIDTH, q_tail.shape[1]), q.dtype)
            scores = tl.dot(q_tail, tl.trans(k_tail), scores, input_precision="ieee")
        if cap_scale is not None:
            scores = 2 * tl.sigmoid(scores * (2 * cap_scale)) - 1  # tanh, which the interpreter lacks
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
def _first_tile(start, sequence, decodes, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Numbers the tiles without a prefix sum, at the price of at most one empty tile a sequence."""
    return (start - decodes) * GROUP // ROWS + sequence - decodes


@triton.jit
def _find_sequence(query_starts, sequences, decodes, tokens, tile, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The last sequence that brings tokens and whose first tile is not after `tile`."""
    sequence = decodes - 1
    for first in range(decodes, sequences, SCAN):
        index = first + tl.arange(0, SCAN)
        start = tl.load(query_starts + index, index < sequences, other=tokens)
        reached = (start < tokens) & (_first_tile(start, index, decodes, GROUP, ROWS) <= tile)
        sequence += tl.sum(reached.to(tl.int32))
    return sequence


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "all_tokens"])
def prefill_kernel(
    queries, out, cap_scale, scale, value_scale, sinks, cache, values_offset,
    query_starts, sequences, decodes, context_lens, page_table, table_stride, all_tokens,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_TAIL: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """A program takes one tile, or several if the batch has more short chunks than the grid allows for."""
    decodes = _count_decodes(query_starts, sequences, decodes)
    last = _find_sequence(query_starts, sequences, decodes, all_tokens, 1 << 30, GROUP, ROWS)
    tiles = _first_tile(all_tokens, last + 1, decodes, GROUP, ROWS)
    # A chunk's last tiles see the most keys, so they start first.
    for from_end in range(tl.program_id(1), tiles, tl.num_programs(1)):
        tile = tiles - 1 - from_end
        sequence = _find_sequence(query_starts, sequences, decodes, all_tokens, tile, GROUP, ROWS)
        first_token = tl.load(query_starts + sequence)
        tokens = tl.load(query_starts + sequence + 1) - first_token
        first_row = (tile - _first_tile(first_token, sequence, decodes, GROUP, ROWS)) * ROWS
        if first_row < tokens * GROUP:
            _prefill_tile(
                queries, out, cap_scale, scale, value_scale, sinks, cache, values_offset,
                page_table + sequence.to(tl.int64) * table_stride, tl.program_id(0),
                tl.load(context_lens + sequence) - tokens, first_token, tokens, first_row,
                WINDOW, GROUP, KV_HEADS, PAGE, WIDTH, DIM, BLOCK_DIM, BLOCK_TAIL, ROWS, KEYS,
            )  # fmt: skip


@triton.jit
def _prefill_tile(
    queries, out, cap_scale, scale, value_scale, sinks, cache, values_offset, pages, kv_head,
    cached, first_token, tokens, first_row,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_TAIL: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row = first_row + tl.arange(0, ROWS)
    token = tl.minimum(row // GROUP, tokens - 1)
    position = cached + token
    head = ((first_token + token).to(tl.int64) * KV_HEADS + kv_head) * GROUP + row % GROUP
    q = _load_columns(queries + head * WIDTH, 0, DIM, BLOCK_DIM)
    q_tail = _load_columns(queries + head * WIDTH, DIM, WIDTH, BLOCK_TAIL) if BLOCK_TAIL else q
    inside = row < tokens * GROUP

    # Only the window's edge and the diagonal need masks; every row sees the keys between them.
    earliest = cached + first_row // GROUP
    stop = cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, tokens)
    acc, peak, total = _start_softmax(sinks, kv_head * GROUP + row % GROUP, inside, ROWS, BLOCK_DIM)
    clear = 0
    if WINDOW:
        start = tl.maximum(earliest + 1 - WINDOW, 0)
        clear = tl.minimum(start + tl.cdiv(tl.maximum(stop - WINDOW, 0) - start, KEYS) * KEYS, stop)
        acc, peak, total = _attend(
            acc, peak, total, q, q_tail, position, cap_scale, scale, cache, values_offset, pages, kv_head,
            start, clear, True, WINDOW, KV_HEADS, PAGE, WIDTH, DIM, KEYS,
        )  # fmt: skip
    diagonal = clear + tl.maximum(earliest + 1 - clear, 0) // KEYS * KEYS
    acc, peak, total = _attend(
        acc, peak, total, q, q_tail, position, cap_scale, scale, cache, values_offset, pages, kv_head,
        clear, diagonal, False, WINDOW, KV_HEADS, PAGE, WIDTH, DIM, KEYS,
    )  # fmt: skip
    acc, peak, total = _attend(
        acc, peak, total, q, q_tail, position, cap_scale, scale, cache, values_offset, pages, kv_head,
        diagonal, stop, True, WINDOW, KV_HEADS, PAGE, WIDTH, DIM, KEYS,
    )  # fmt: skip
    total = tl.where(stop > 0, total, 1.0)  # A graph's padding has no keys, and gets zeros.
    acc *= (value_scale / total)[:, None]
    column = tl.arange(0, BLOCK_DIM)[None, :]
    tl.store(out + head[:, None] * DIM + column, acc, inside[:, None] & (column < DIM))


def _prefill(queries: Tensor, source: _Source, metadata: AttentionMetadata, window: int, out: Tensor) -> None:
    (tokens, heads, dim), kv_heads = out.shape, source.cache.shape[1]
    group, decodes, card = heads // kv_heads, metadata.decode_count or 0, tiling.card_of(queries.device)
    tile = tiling.prefill_tile(dim, queries.itemsize, card)
    chunks = len(metadata.context_lens) - decodes
    if metadata.decode_count is None:  # Most of these are decodes or padding, so allow for one wave only.
        chunks = min(chunks, -(-card.processors // kv_heads))
    prefill_kernel[kv_heads, (tokens - decodes) * group // tile.rows + chunks](
        queries, out, *source, *_batch(metadata), metadata.page_table, metadata.page_table.stride(0), tokens,
        window, *_shape(source, out), tile.rows, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
    )  # fmt: skip


@triton.jit
def _share_parts(part_count, filling, decodes):
    """Into how many splits to cut every context so as to fill the card, and the most for a long one.

    The second keeps one long context in a large batch from finishing long after the others.
    """
    decodes = tl.maximum(decodes, 1)
    usual = tl.minimum(tl.maximum(filling // decodes, 1), MAX_SPLITS)
    return usual, tl.minimum(tl.maximum(usual, LONG_SPLITS), part_count // decodes)


@triton.jit
def _cut_context(context, usual_splits, most_splits, WINDOW: tl.constexpr, KEYS: tl.constexpr):
    """The first key that the new token sees, the keys in a split, and how many splits that makes."""
    visible = tl.minimum(context, WINDOW) if WINDOW else context
    splits = tl.minimum(tl.maximum(usual_splits, tl.cdiv(visible, LONG_SPLIT)), most_splits)
    span = tl.maximum(tl.cdiv(visible, splits * KEYS), 1) * KEYS
    return context - visible, span, tl.maximum(tl.cdiv(visible, span), 1)


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "filling"])
def decode_kernel(
    queries, out, parts, log_totals, cap_scale, scale, value_scale, sinks, cache, values_offset,
    query_starts, sequences, decodes, context_lens, page_table, table_stride, filling,
    WINDOW: tl.constexpr, GROUP: tl.constexpr, KV_HEADS: tl.constexpr, PAGE: tl.constexpr,
    WIDTH: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_TAIL: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One split of a sequence, for a tile of a group's heads. An only split goes straight to `out`."""
    tiles: tl.constexpr = (GROUP + ROWS - 1) // ROWS
    kv_head, part = tl.program_id(0) // tiles, tl.program_id(1)
    decodes = _count_decodes(query_starts, sequences, decodes)
    usual_splits, most_splits = _share_parts(tl.num_programs(1), filling, decodes)
    sequence, split = (part // most_splits).to(tl.int64), part % most_splits
    if sequence >= decodes:
        return
    context = tl.load(context_lens + sequence)
    start, span, splits = _cut_context(context, usual_splits, most_splits, WINDOW, KEYS)
    if split >= splits:
        return

    row = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    head = (sequence * KV_HEADS + kv_head) * GROUP + tl.minimum(row, GROUP - 1)
    q = _load_columns(queries + head * WIDTH, 0, DIM, BLOCK_DIM)
    q_tail = _load_columns(queries + head * WIDTH, DIM, WIDTH, BLOCK_TAIL) if BLOCK_TAIL else q
    start += split * span
    sunk = (row < GROUP) & (split == 0)  # The merged softmax must count a sink once.
    acc, peak, total = _start_softmax(sinks, kv_head * GROUP + row, sunk, ROWS, BLOCK_DIM)
    acc, peak, total = _attend(
        acc, peak, total, q, q_tail, tl.zeros([ROWS], tl.int32) + context - 1, cap_scale, scale,
        cache, values_offset, page_table + sequence * table_stride, kv_head,
        start, tl.minimum(start + span, context), True, 0, KV_HEADS, PAGE, WIDTH, DIM, KEYS,
    )  # fmt: skip
    total = tl.where(context > 0, total, 1.0)  # A graph's padding has no keys, and gets zeros.
    acc *= (value_scale / total)[:, None]
    column = tl.arange(0, BLOCK_DIM)[None, :]
    inside = (row < GROUP)[:, None] & (column < DIM)
    if splits == 1:
        tl.store(out + head[:, None] * DIM + column, acc, inside)
    else:
        place = (part * KV_HEADS + kv_head) * GROUP + row
        tl.store(parts + place[:, None] * DIM + column, acc, inside)
        tl.store(log_totals + place, peak + tl.log2(total), row < GROUP)


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "filling", "part_count"])
def merge_kernel(
    out, parts, log_totals, query_starts, sequences, decodes, context_lens, filling, part_count,
    WINDOW: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """Averages one query head's splits, each by its share of the softmax."""
    head, heads, sequence = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    decodes = _count_decodes(query_starts, sequences, decodes)
    if sequence >= decodes:
        return
    usual_splits, most_splits = _share_parts(part_count, filling, decodes)
    _, _, splits = _cut_context(tl.load(context_lens + sequence), usual_splits, most_splits, WINDOW, KEYS)
    if splits == 1:
        return
    split = tl.arange(0, MAX_SPLITS)
    column = tl.arange(0, BLOCK_DIM)
    place = (sequence * most_splits + split) * heads + head
    inside = (split < splits)[:, None] & (column < DIM)[None, :]
    values = tl.load(parts + place[:, None] * DIM + column[None, :], inside, other=0.0)
    log_total = tl.load(log_totals + place, split < splits, other=float("-inf"))
    share = tl.exp2(log_total - tl.max(log_total))
    merged = tl.sum(values * share[:, None], axis=0) / tl.sum(share)
    tl.store(out + (sequence * heads + head) * DIM + column, merged, column < DIM)


def _decode(queries: Tensor, source: _Source, metadata: AttentionMetadata, window: int, out: Tensor) -> None:
    (tokens, heads, dim), kv_heads = out.shape, source.cache.shape[1]
    group, card = heads // kv_heads, tiling.card_of(queries.device)
    tile = tiling.decode_tile(group, dim, queries.itemsize)
    head_tiles = kv_heads * -(-group // tile.rows)
    most_decodes = metadata.decode_count or min(tokens, len(metadata.context_lens))
    filling, part_count = tiling.decode_parts(
        most_decodes, head_tiles, card, exact=metadata.decode_count is not None
    )
    parts = queries.new_empty(part_count, heads, dim, dtype=torch.float32)
    log_totals = parts.new_empty(part_count, heads)
    decode_kernel[head_tiles, part_count](
        queries, out, parts, log_totals, *source,
        *_batch(metadata), metadata.page_table, metadata.page_table.stride(0), filling,
        window, *_shape(source, out), tile.rows, tile.keys,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
    )  # fmt: skip
    merge_kernel[heads, most_decodes](
        out, parts, log_totals, *_batch(metadata), filling, part_count,
        window, dim, tiling.dot_side(dim), tile.keys, num_warps=4 if dim <= 256 else 8,
    )  # fmt: skip
