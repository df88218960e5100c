"""Gated DeltaNet: one kernel for the convolution, and one for the recurrence.

A step may overwrite the slot that it starts from, so each float of a state belongs to one program. That is
why there are two kernels: many programs of the recurrence need the same query and key, and could not all read
the convolution's history while one of them replaced it.
"""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from cluster.config.settings import PAGE_SIZE
from workers.kernels.cuda.tiling import ALL_REGISTERS, power_of_two
from workers.kernels.interface import AttentionMetadata, DeltaRule

PAGE = tl.constexpr(PAGE_SIZE)
CONVOLVED_TOKENS = tl.constexpr(16)  # that a program takes at once
COLUMNS = 16  # of a head's matrix. One warp holds that many, so a token's sums need no barrier.
BATCH_ARGUMENTS = ["query_starts", "context_lens", "page_table", "table_stride"]


def gated_delta(
    qkv: Tensor, b: Tensor, a: Tensor, rule: DeltaRule, states: Tensor, metadata: AttentionMetadata
) -> Tensor:
    sequences, value_heads = len(metadata.context_lens), rule.key_heads * rule.ratio
    taps, table = rule.conv_weight.shape[1], metadata.page_table
    batch = (
        states,
        *states.stride()[:2],
        metadata.query_starts,
        metadata.context_lens,
        table,
        table.stride(0),
    )
    shape = (rule.key_heads, rule.ratio, rule.key_dim, rule.value_dim)
    mixed = qkv.new_empty(qkv.shape, dtype=torch.float32)
    convolve_kernel[2 * rule.key_heads + value_heads, sequences](
        qkv.contiguous(), rule.conv_weight.contiguous(), mixed, *batch, *shape,
        taps, power_of_two(taps - 1), power_of_two(max(rule.key_dim, rule.value_dim)), num_warps=4,
    )  # fmt: skip
    out = qkv.new_zeros(len(qkv), value_heads * rule.value_dim)  # A graph's padding keeps these zeros.
    recur_kernel[-(-rule.value_dim // COLUMNS), value_heads, sequences](
        mixed, b.contiguous(), a.contiguous(), rule.decay_rate, rule.dt_bias, out, *batch, *shape,
        power_of_two(rule.key_dim), COLUMNS, num_warps=1, maxnreg=ALL_REGISTERS,
    )  # fmt: skip
    return out


@triton.jit
def _sequence(sequence, query_starts, context_lens, page_table, table_stride):
    """Its first row of the batch, its new and cached tokens, its slots, and the slot that it starts from.

    A graph's padding counts as bringing no tokens.
    """
    first, context = tl.load(query_starts + sequence), tl.load(context_lens + sequence)
    tokens = tl.where(context > 0, tl.load(query_starts + sequence + 1) - first, 0)
    cached, slots = context - tokens, page_table + sequence.to(tl.int64) * table_stride
    start_slot = tl.load(slots + (cached - 1) // PAGE, cached > 0, other=0)
    return first.to(tl.int64), tokens, cached, slots, start_slot.to(tl.int64)


@triton.jit
def _locate(vector, HEADS: tl.constexpr, RATIO: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr):
    """A vector's key head, its width, and where it starts among the channels and in its head's history.

    Vectors are counted through the heads' queries, their keys and their values.
    """
    if vector < 2 * HEADS:
        head, width = vector % HEADS, KEY_DIM
        channel, within = vector * KEY_DIM, vector // HEADS * KEY_DIM
    else:
        value = vector - 2 * HEADS
        head, width = value // RATIO, VALUE_DIM
        channel, within = 2 * HEADS * KEY_DIM + value * VALUE_DIM, 2 * KEY_DIM + value % RATIO * VALUE_DIM
    return head, width, channel, within


@triton.jit(do_not_specialize=BATCH_ARGUMENTS)
def convolve_kernel(
    qkv, weight, mixed,
    states, slot_stride, head_stride, query_starts, context_lens, page_table, table_stride,
    HEADS: tl.constexpr, RATIO: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr, BLOCK_AGES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One query, key or value of every token of a sequence. Queries and keys come out with unit length."""
    channels: tl.constexpr = HEADS * (2 * KEY_DIM + RATIO * VALUE_DIM)
    head_channels: tl.constexpr = 2 * KEY_DIM + RATIO * VALUE_DIM
    ages: tl.constexpr = TAPS - 1
    first, tokens, cached, slots, start_slot = _sequence(
        tl.program_id(1), query_starts, context_lens, page_table, table_stride
    )
    if tokens == 0:
        return
    head, width, channel, within = _locate(tl.program_id(0), HEADS, RATIO, KEY_DIM, VALUE_DIM)
    column = tl.arange(0, BLOCK)[None, :]
    inside, place = column < width, first * channels + channel + column
    history = states + head * head_stride + RATIO * KEY_DIM * VALUE_DIM + within + column
    earlier, has_earlier = history + start_slot * slot_stride, inside & (cached > 0)

    for block in range(0, tokens, CONVOLVED_TOKENS):
        token = block + tl.arange(0, CONVOLVED_TOKENS)[:, None].to(tl.int64)
        wanted = inside & (token < tokens)
        total = tl.zeros([CONVOLVED_TOKENS, BLOCK], tl.float32)
        for tap in tl.static_range(TAPS):
            seen = token + (tap - ages)
            x = tl.load(qkv + place + seen * channels, wanted & (seen >= 0), other=0.0).to(tl.float32)
            x += tl.load(earlier + (seen + ages) * head_channels, has_earlier & (seen < 0), other=0.0)
            total += x * tl.load(weight + (channel + column) * TAPS + tap, inside, other=0.0)
        total *= tl.sigmoid(total)
        if tl.program_id(0) < 2 * HEADS:
            total *= tl.rsqrt(tl.sum(total * total, axis=1) + 1e-6)[:, None]
        tl.store(mixed + place + token * channels, total, wanted)

    age = tl.arange(0, BLOCK_AGES)[:, None]
    kept = inside & (age < ages)
    old = tl.load(earlier + age * head_channels, kept & has_earlier, other=0.0)
    tl.debug_barrier()  # Every thread has read the old history before any overwrites it.
    for page_end in range((cached // PAGE + 1) * PAGE, cached + tokens + PAGE, PAGE):
        slot = tl.load(slots + page_end // PAGE - 1).to(tl.int64)
        if slot != 0:
            latest = tl.minimum(page_end - cached, tokens) - ages + age
            new = tl.load(qkv + place + latest.to(tl.int64) * channels, kept & (latest >= 0), other=0.0)
            aged = tl.gather(
                old, tl.minimum(latest + ages, BLOCK_AGES - 1).broadcast_to(BLOCK_AGES, BLOCK), 0
            )
            recent = tl.where(latest >= 0, new.to(tl.float32), aged)
            tl.store(history + slot * slot_stride + age * head_channels, recent, kept)


@triton.jit(do_not_specialize=[*BATCH_ARGUMENTS, "b", "a"])
def recur_kernel(
    mixed, b, a, decay_rate, dt_bias, out,
    states, slot_stride, head_stride, query_starts, context_lens, page_table, table_stride,
    HEADS: tl.constexpr, RATIO: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_KEY: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Some columns of one value head's matrix, which stay in registers while a sequence's tokens pass."""
    channels: tl.constexpr = HEADS * (2 * KEY_DIM + RATIO * VALUE_DIM)
    first, tokens, cached, slots, start_slot = _sequence(
        tl.program_id(2), query_starts, context_lens, page_table, table_stride
    )
    if tokens == 0:
        return
    value_head, head = tl.program_id(1), tl.program_id(1) // RATIO
    row, column = tl.arange(0, BLOCK_KEY), tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    inside = (row < KEY_DIM)[:, None] & (column < VALUE_DIM)[None, :]
    cells = states + head * head_stride + (value_head % RATIO * KEY_DIM + row[:, None]) * VALUE_DIM + column
    matrix = tl.load(cells + start_slot * slot_stride, inside & (cached > 0), other=0.0)
    rate, bias = tl.load(decay_rate + value_head), tl.load(dt_bias + value_head)
    gate = first * (HEADS * RATIO) + value_head
    next_b, next_a = tl.load(b + gate), tl.load(a + gate)

    # Triton fetches the next tokens' vectors ahead of their use, but not their scalars.
    for token in tl.range(tokens, num_stages=3):
        step, decay = (
            tl.sigmoid(next_b.to(tl.float32)),
            tl.exp(rate * _softplus(next_a.to(tl.float32) + bias)),
        )
        next_gate = gate + tl.where(token + 1 < tokens, HEADS * RATIO, 0)
        next_b, next_a = tl.load(b + next_gate), tl.load(a + next_gate)
        inputs = mixed + (first + token) * channels
        query = tl.load(inputs + head * KEY_DIM + row, row < KEY_DIM, other=0.0)
        key = tl.load(inputs + (HEADS + head) * KEY_DIM + row, row < KEY_DIM, other=0.0)
        value = tl.load(
            inputs + 2 * HEADS * KEY_DIM + value_head * VALUE_DIM + column, column < VALUE_DIM, other=0.0
        )
        matrix *= decay
        matrix += key[:, None] * ((value - tl.sum(key[:, None] * matrix, axis=0)) * step)[None, :]
        result = tl.sum(query[:, None] * matrix, axis=0) * KEY_DIM**-0.5
        tl.store(out + gate * VALUE_DIM + column, result, column < VALUE_DIM)
        gate = next_gate
        if (token + 1 == tokens) | ((cached + token + 1) % PAGE == 0):
            slot = tl.load(slots + (cached + token) // PAGE).to(tl.int64)
            tl.store(cells + slot * slot_stride, matrix, inside & (slot != 0))


@triton.jit
def _softplus(x):
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))
