"""Choosing tokens from logits: temperature, then top-k, top-p and min-p, in transformers' order.

Each filter is a threshold, so a token that ties with the last one kept is kept too.

A draw is an exponential race: the largest `weight / Exp(1)` wins. It is run between blocks of the
vocabulary and then inside the winning block, which needs only 2 * sqrt(vocabulary) random numbers. Unlike a
walk along cumulative sums, a race is almost never changed by the rounding that differs from one batch to
the next. The numbers are a hash of (seed, position), made on the host, so no generator holds state.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from cluster.model.memory import SAMPLER_ROWS
from cluster.requests import Sampling
from workers.sampling.draw import Draw

Floats = NDArray[np.float32]
Process = Callable[[Tensor, int], Tensor]  # Applies logits processors to rows, given the first row's number.

SETTINGS = 4  # the table's leading columns: 1 / temperature (0 is greedy), top-k, top-p, min-p
EXTREME_TEMPERATURE = 1e30  # Beyond this or its inverse, float32 would give 0 * inf.
LEAST_SCORE = -60.0  # A score this low is never drawn, and its weight is not a slow subnormal float.
CANDIDATES = 128  # A CPU looks for the nucleus among this many tokens first,
CANDIDATE_GROWTH = 16  # and among this many times more whenever they fall short.
DIGIT_BITS = (11, 10, 10)  # A GPU finds the nucleus's last score this many bits at a time.
MASS_UNIT = 2.0**40  # Weights are summed as integers, which gives one answer in any order.


@dataclass(frozen=True, slots=True)
class DrawPlan:
    """The part of sampling that the host prepares. Its table goes to the device with the batch."""

    samplings: list[Sampling]
    table: Floats  # [R, table_width], or empty when every row is greedy


NO_DRAWS = DrawPlan([], np.zeros(0, np.float32))


def table_width(vocab_size: int) -> int:
    return SETTINGS + 2 * _block_size(vocab_size)


def plan_draws(draws: Sequence[Draw], vocab_size: int) -> DrawPlan:
    if all(_is_greedy(draw.sampling) for draw in draws):
        return NO_DRAWS
    samplings = [Sampling() if _is_greedy(draw.sampling) else draw.sampling for draw in draws]
    table = np.empty((len(draws), table_width(vocab_size)), np.float32)
    table[:, :SETTINGS] = [(_sharpness(s), min(s.top_k, vocab_size), s.top_p, s.min_p) for s in samplings]
    table[:, SETTINGS:] = _race_speeds(draws, table.shape[1] - SETTINGS)
    return DrawPlan(samplings, table)


def sample(logits: Tensor, plan: DrawPlan, table: Tensor, process: Process | None = None) -> Tensor:
    """`[R, vocabulary] -> [R]`, given the plan's table on the device. Never waits for a GPU."""
    if not plan.samplings and process is None:
        return _argmax(logits)
    tokens = []
    for rows in row_runs(len(logits)):
        run = process(logits[rows], rows.start) if process else logits[rows]
        tokens.append(
            _sample_rows(run, plan.samplings[rows], table[rows]) if plan.samplings else _argmax(run)
        )
    return torch.cat(tokens)


def row_runs(count: int) -> list[slice]:
    """Splits rows of logits into runs that fit the sampler's working memory."""
    return [slice(start, start + SAMPLER_ROWS) for start in range(0, count, SAMPLER_ROWS)]


def _sample_rows(logits: Tensor, samplings: list[Sampling], table: Tensor) -> Tensor:
    vocab_size = logits.shape[1]
    sharpness, top_k, top_p, min_p = table[:, :SETTINGS].split(1, dim=1)
    logits = logits.float()
    best = _argmax(logits)
    scores = (logits - logits.gather(1, best[:, None])).mul_(sharpness)  # The best token's is 0.
    weights = _weigh(scores)
    if widest := min(max(s.top_k for s in samplings), vocab_size):
        last = _largest(logits, widest).gather(1, (top_k.long() - 1).clamp_(min=0))
        weights.masked_fill_(logits < last.masked_fill_(top_k == 0, -math.inf), 0)
    if any(s.top_p < 1 for s in samplings):
        weights.masked_fill_(scores < torch.maximum(min_p.log(), _nucleus_floor(scores, weights, top_p)), 0)
    elif any(s.min_p for s in samplings):
        weights.masked_fill_(scores < min_p.log(), 0)
    return torch.where(sharpness[:, 0] == 0, best, _race(weights, table[:, SETTINGS:]))


def _nucleus_floor(scores: Tensor, weights: Tensor, top_p: Tensor) -> Tensor:
    """`[R, 1]`: the least score inside top-p; -inf for rows without it."""
    mass = _mass(weights)
    wanted = (mass.sum(1, keepdim=True).double() * top_p).ceil_().long()
    if _may_wait(scores):
        return _floor_by_candidates(scores, wanted, top_p)
    return _floor_by_digits(scores, mass, wanted).masked_fill_(top_p >= 1, -math.inf)


def _may_wait(scores: Tensor) -> bool:
    """On a GPU, trying a few candidates first would mean waiting to hear whether they sufficed."""
    return scores.is_cpu


def _floor_by_candidates(scores: Tensor, wanted: Tensor, top_p: Tensor) -> Tensor:
    """Sums the largest scores' mass until it reaches `wanted`, taking more candidates if they fall short."""
    floor = torch.full_like(top_p, -math.inf)
    rows, count, vocab_size = (top_p[:, 0] < 1).nonzero()[:, 0], CANDIDATES, scores.shape[1]
    while len(rows):
        count = min(count, vocab_size)
        largest = _largest(scores if len(rows) == len(scores) else scores.index_select(0, rows), count)
        index = torch.searchsorted(_mass(_weigh(largest)).cumsum_(1), wanted[rows])
        floor[rows] = largest.gather(1, index.clamp(max=count - 1))
        if count == vocab_size:
            break
        rows, count = rows[index[:, 0] == count], count * CANDIDATE_GROWTH
    return floor


def _floor_by_digits(scores: Tensor, mass: Tensor, wanted: Tensor) -> Tensor:
    """The same score with no sort and a fixed amount of work. Overwrites `mass` and `wanted`.

    No score is positive, so its bits without the sign grow as it falls. Each pass sums the mass by one digit
    of those bits, and keeps the tokens of the digit at which the running sum reaches `wanted`.
    """
    bits, found, shift = scores.view(torch.int32), torch.zeros_like(wanted), sum(DIGIT_BITS)
    for width in DIGIT_BITS:
        shift, base = shift - width, 1 << width
        digits = (bits >> shift).bitwise_and_(base - 1).long()
        sums = mass.new_zeros(len(mass), base).scatter_add_(1, digits, mass)
        running = sums.cumsum(1)
        digit = torch.searchsorted(running, wanted).clamp_(max=base - 1)
        found.add_(digit, alpha=1 << shift)
        if shift:
            wanted -= (running - sums).gather(1, digit)
            mass.masked_fill_(digits != digit, 0)
    return -found.int().view(torch.float32)


def _weigh(scores: Tensor) -> Tensor:
    return scores.clamp(min=LEAST_SCORE).exp_()


def _mass(weights: Tensor) -> Tensor:
    return (weights * MASS_UNIT).long()


def _race(weights: Tensor, speeds: Tensor) -> Tensor:
    (rows, vocab_size), size = weights.shape, speeds.shape[1] // 2
    blocks = F.pad(weights, (0, size * size - vocab_size)).view(rows, size, size)
    block = (blocks.sum(2) * speeds[:, :size]).argmax(1)
    inside = blocks.gather(1, block.view(rows, 1, 1).expand(rows, 1, size))[:, 0]
    # The clamp is for a row of NaN, whose token must still be in the vocabulary.
    return (block * size + (inside * speeds[:, size:]).argmax(1)).clamp_(max=vocab_size - 1)


def _largest(values: Tensor, count: int) -> Tensor:
    """Each row's `count` largest, descending."""
    if values.is_cpu:  # NumPy's selection and sort are vectorised; torch's are not.
        ascending = np.sort(np.partition(values.numpy(), -count)[:, -count:])
        return torch.from_numpy(ascending).flip(1)
    return (values.sort(descending=True) if count == values.shape[1] else values.topk(count)).values


def _argmax(logits: Tensor) -> Tensor:
    if logits.is_cpu:  # NumPy's argmax is vectorised too.
        return torch.from_numpy(logits.float().numpy().argmax(1))
    return logits.argmax(1)


def _race_speeds(draws: Sequence[Draw], count: int) -> NDArray[np.float64]:
    """`[R, count]` of `1 / Exp(1)`, all positive and finite."""
    seeds = np.array([draw.sampling.seed for draw in draws], np.uint64)
    positions = np.array([draw.position for draw in draws], np.uint64)
    bits = _mix(
        _mix(_mix(seeds, np.zeros_like(seeds)), positions)[:, None], np.arange(count, dtype=np.uint64)
    )
    return -1 / np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)


def _mix(state: NDArray[np.uint64], index: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Output number `index` of the SplitMix64 generator that starts at `state`."""
    bits = state + (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    return bits ^ (bits >> np.uint64(31))


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature == 0 or sampling.top_k == 1


def _sharpness(sampling: Sampling) -> float:
    if sampling.temperature == 0:
        return 0.0
    return 1 / min(max(sampling.temperature, 1 / EXTREME_TEMPERATURE), EXTREME_TEMPERATURE)


def _block_size(vocab_size: int) -> int:
    """The side of a square that holds the vocabulary; a multiple of 16 so that every row sums alike."""
    return 16 * (math.isqrt(vocab_size - 1) // 16 + 1)
