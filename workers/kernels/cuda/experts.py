"""A mixture of experts in five launches: sort, up, activation, down and sum.

A pair is a token and one of its experts, numbered as in `ids.flatten()`. The sort lists the pairs expert by
expert, and a program of a product takes a tile of one expert's list. Rows are never moved: each result goes
to its pair's own row, and the last kernel adds a token's rows in order, so no sum depends on timing.
"""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201
# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from collections.abc import Callable, Iterable

import torch
import triton
import triton.language as tl
from torch import Tensor

from workers.kernels.cuda import rowwise, tiling
from workers.kernels.cuda.widening import WideningLinear, multiply_tile
from workers.kernels.interface import Experts, LinearWeight
from workers.kernels.quantized import QuantizedWeight

SORT_BLOCK = tl.constexpr(1024)  # pairs that a program reads at once
SUM_BLOCK = 1024
BAND = 8  # tiles of pairs that pass over the outputs together, so that they share weights in the L2 cache
SKEW = 2  # Tiles are chosen for an expert with this many times the mean number of pairs.


def experts(
    count: int,
    up: Iterable[LinearWeight],
    down: Iterable[LinearWeight],
    activation: Callable[[Tensor], Tensor] | None,
    dtype: torch.dtype,
) -> Experts:
    ups, downs = _GroupedLinear(count, up, dtype), _GroupedLinear(count, down, dtype)

    def mix(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        (tokens, hidden), choices = x.shape, ids.shape[1]
        order = ids.new_empty(ids.numel(), dtype=torch.int32)
        starts = order.new_empty(count + 1)
        sort_pairs_kernel[(count,)](ids.contiguous(), ids.numel(), order, starts, num_warps=4)
        load = SKEW * ids.numel() // count
        inner = (activation or rowwise.silu_mul)(ups(x, choices, order, starts, load))
        results, out = downs(inner, 1, order, starts, load), x.new_empty(tokens, hidden)
        sum_pairs_kernel[tokens, -(-hidden // SUM_BLOCK)](
            results, weights.contiguous(), out, choices, hidden, SUM_BLOCK, num_warps=4
        )
        return out

    return mix


class _GroupedLinear:
    """One linear layer of every expert. Each is laid out as for the widening kernel, and they are stacked."""

    def __init__(self, count: int, weights: Iterable[LinearWeight], dtype: torch.dtype) -> None:
        self._code, self._group, self._scale_last = "plain", 0, False
        self._stacks: dict[str, Tensor] = {}
        for expert, (weight, bias) in zip(range(count), weights, strict=True):
            if isinstance(weight, QuantizedWeight):
                linear = WideningLinear.of(weight, bias)
                self._code, self._group, self._scale_last = linear.code, linear.group, linear.scale_last
                self._keep(
                    expert, count, codes=linear.codes, scales=linear.scales, zeros=linear.zeros, bias=bias
                )
            else:
                self._keep(expert, count, codes=weight.to(dtype), bias=bias)
        # Each tile's kernel is loaded now, and not under traffic. No expert has a pair, so none computes.
        starts = self._stacks["codes"].new_zeros(count + 1, dtype=torch.int32)
        for load in tiling.PRODUCT_TOKENS:
            self(starts.new_empty(1, weight.shape[1], dtype=dtype), 1, starts[:1], starts, load)

    def _keep(self, expert: int, count: int, **tensors: Tensor | None) -> None:
        parts = {name: part for name, part in tensors.items() if part is not None}
        if not expert:
            self._stacks = {name: part.new_empty(count, *part.shape) for name, part in parts.items()}
        if parts.keys() != self._stacks.keys():
            raise ValueError(f"expert {expert} differs in format from the first of its layer")
        for name, part in parts.items():
            self._stacks[name][expert] = part

    def __call__(self, x: Tensor, pairs_per_row: int, order: Tensor, starts: Tensor, load: int) -> Tensor:
        """A row of results for each pair. `load` is the number of pairs to expect of a busy expert."""
        codes = self._stacks["codes"]
        scales, zeros, bias = map(self._stacks.get, ("scales", "zeros", "bias"))
        (count, outputs, row_length), pairs = codes.shape, len(order)
        card = tiling.card_of(x.device)
        tile = tiling.expert_tile(load, x.itemsize, card, plain=scales is None, scale_last=self._scale_last)
        # At worst, each expert that has any pairs has a tile with only one.
        tiles = (pairs + min(pairs, count) * (tile.tokens - 1)) // tile.tokens
        out = x.new_empty(pairs, outputs)
        grouped_kernel[min(tiles, BAND), -(-outputs // tile.outputs), -(-tiles // BAND)](
            x.contiguous(), codes, scales, zeros, bias, out, order, starts, pairs_per_row,
            outputs, x.shape[1], row_length, 0 if scales is None else scales.stride(0),
            count, tiling.power_of_two(count),
            self._code, self._group, math.gcd(self._group, tile.inputs), self._scale_last,
            tile.tokens, tile.outputs, tile.inputs,
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers,
        )  # fmt: skip
        return out


@triton.jit(do_not_specialize=["ids", "pairs"])
def sort_pairs_kernel(ids, pairs, order, starts):
    """Lists one expert's pairs in `order`, after those of all lower experts. `starts` gets where they end."""
    expert, lane = tl.program_id(0), tl.arange(0, SORT_BLOCK)
    lower = tl.zeros([SORT_BLOCK], tl.int32)
    for first in range(0, pairs, SORT_BLOCK):
        lower += (tl.load(ids + first + lane, first + lane < pairs, other=expert) < expert).to(tl.int32)
    place = tl.sum(lower)
    tl.store(starts, place, expert == 0)
    for first in range(0, pairs, SORT_BLOCK):
        own = (tl.load(ids + first + lane, first + lane < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + place + tl.cumsum(own, 0) - 1, first + lane, own != 0)
        place += tl.sum(own)
    tl.store(starts + expert + 1, place)


@triton.jit(do_not_specialize=["pairs_per_row"])
def grouped_kernel(
    x, codes, scales, zeros, bias, out, order, starts, pairs_per_row,
    outputs, inputs, row_length, scales_stride, EXPERTS: tl.constexpr, BLOCK_EXPERTS: tl.constexpr,
    CODE: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr, SCALE_LAST: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One tile of an expert's pairs, and one block of outputs. Programs past the last tile do nothing."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    each = tl.arange(0, BLOCK_EXPERTS)
    sizes = tl.load(starts + tl.minimum(each + 1, EXPERTS)) - tl.load(starts + tl.minimum(each, EXPERTS))
    tiles = (sizes + (BLOCK_M - 1)) // BLOCK_M
    passed = (tl.cumsum(tiles, 0) <= tile).to(tl.int32)
    expert = tl.sum(passed).to(tl.int64)
    if expert >= EXPERTS:
        return
    place = tl.load(starts + expert) + (tile - tl.sum(tiles * passed)) * BLOCK_M + tl.arange(0, BLOCK_M)
    wanted = place < tl.load(starts + expert + 1)
    pair = tl.load(order + place, wanted, other=0)
    if scales is not None:
        scales += expert * scales_stride
    if zeros is not None:
        zeros += expert * scales_stride
    if bias is not None:
        bias += expert * outputs
    codes += expert * outputs * row_length
    multiply_tile(
        x, pair // pairs_per_row, out, pair, wanted, codes, scales, zeros, bias,
        outputs, inputs, row_length, CODE, GROUP, RUN, SCALE_LAST, BLOCK_N, BLOCK_K,
    )  # fmt: skip


@triton.jit(do_not_specialize=["weights"])
def sum_pairs_kernel(results, weights, out, CHOICES: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr):
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for choice in tl.static_range(CHOICES):
        pair = token * CHOICES + choice
        result = tl.load(results + pair * HIDDEN + column, column < HIDDEN, other=0.0)
        total += result.to(tl.float32) * tl.load(weights + pair).to(tl.float32)
    tl.store(out + token * HIDDEN + column, total, column < HIDDEN)
