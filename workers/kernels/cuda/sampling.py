"""Drawing a token from each row of logits, with at most three kernels for any batch.

The arithmetic follows `workers.sampling.host`, which is the reference. `recount_kernel` rebuilds the penalty
counts of sequences that are new to the device. `process_kernel` applies biases, penalties and masks, a chunk
of the vocabulary to a program. `draw_kernel` takes a whole row: it finds the thresholds of top-k and top-p by
bisection, runs the race, and counts the token that won.
"""

# To Triton an annotation is an instruction, so a kernel annotates only its constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, allow-incomplete-defs

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from workers.kernels import race
from workers.kernels.cuda.tiling import power_of_two
from workers.kernels.upload import aligned, upload

BLOCK = tl.constexpr(4096)  # logits in a chunk, and in a row's shortlist
INF = tl.constexpr(float("inf"))
EXTREME = tl.constexpr(race.EXTREME)
LEAST_SCORE = tl.constexpr(race.LEAST_SCORE)
MASS_UNIT = tl.constexpr(race.MASS_UNIT)
# A penalty count's lowest bit says that the prompt has the token. The other bits count it in the answer.
IN_PROMPT, IN_ANSWER = tl.constexpr(1), tl.constexpr(2)


class Row(NamedTuple):
    """How to draw from one row of logits. Each field is 32 bits on the device."""

    sharpness: float  # 1 / temperature; 0 is greedy
    top_k: int
    top_p: float
    min_score: float  # the logarithm of min-p
    seed_low: int
    seed_high: int
    position: int
    first_bias: int = 0
    bias_count: int = 0
    mask: int = -1  # which of the masks it has
    slot: int = -1  # where its penalty counts are kept
    presence: float = 0
    frequency: float = 0
    factor: float = 1
    prompt_len: int = 0
    first_token: int = -1  # where its tokens so far begin, if they are to be counted afresh


(
    SHARPNESS, TOP_K, TOP_P, MIN_SCORE, SEED_LOW, SEED_HIGH, POSITION, FIRST_BIAS, BIAS_COUNT, MASK, SLOT,
    PRESENCE, FREQUENCY, FACTOR, PROMPT_LEN, FIRST_TOKEN, FIELDS,
) = map(tl.constexpr, range(len(Row._fields) + 1))  # fmt: skip
_ROW_TYPE = np.dtype(
    [
        (name, "f4" if kind is float else "u4" if name.startswith("seed") else "i4")
        for name, kind in Row.__annotations__.items()
    ]
)


class SamplingKernels:
    """Holds the penalty counts and the working memory for `capacity` rows, so a step allocates little."""

    def __init__(self, capacity: int, vocab_size: int, device: torch.device) -> None:
        self._chunks, width = -(-vocab_size // BLOCK.value), aligned(vocab_size)
        self._counts = torch.empty(capacity, width, dtype=torch.int32, device=device)
        # A row's processed logits, and then its shortlist.
        self._values = torch.empty(capacity, width + BLOCK.value, dtype=torch.float32, device=device)
        # Each chunk's largest logit and its least finite one, and the token of the largest.
        self._extremes = self._values.new_empty(capacity, self._chunks, 2)
        self._best_ids = self._counts.new_empty(capacity, self._chunks)

    def draw(
        self,
        logits: Tensor,
        rows: Sequence[Row],
        out: Tensor,
        shifts: Tensor | None = None,
        *,
        biases: NDArray[np.int32],
        masks: NDArray[np.int32],
        tokens: NDArray[np.int32],
    ) -> None:
        """Writes a token for each row to `out`, and never waits for the device.

        `biases` is `[n, 2]`: a token, and the bits of a float32. `masks` has a bit for each allowed token.
        `shifts` are added to the rows' positions.
        """
        (count, vocab_size), width = logits.shape, self._counts.shape[1]
        records = np.array(rows, _ROW_TYPE).view(np.int32)
        table, bias_pairs, mask_words, token_ids = upload([records, biases, masks, tokens], logits.device)
        if shifts is not None:
            table.view(count, -1)[:, POSITION.value].add_(shifts)
        if len(tokens):
            recount_kernel[count, self._chunks](table, token_ids, self._counts, width, num_warps=8)
        process_kernel[count, self._chunks](
            logits, logits.stride(0), table, bias_pairs, mask_words, self._counts,
            self._values, self._extremes, self._best_ids, vocab_size, width, num_warps=8,
        )  # fmt: skip
        side = race.block_size(vocab_size)
        draw_kernel[(count,)](
            table, self._values, self._extremes, self._best_ids, self._counts, out,
            vocab_size, width, power_of_two(self._chunks), side, power_of_two(side), num_warps=16,
        )  # fmt: skip


@triton.jit
def _real(field):
    return tl.load(field).to(tl.float32, bitcast=True)


@triton.jit
def recount_kernel(table, token_ids, counts, WIDTH: tl.constexpr):
    row = table + tl.program_id(0) * FIELDS
    first = tl.load(row + FIRST_TOKEN)
    if first < 0:
        return
    counts += tl.load(row + SLOT).to(tl.int64) * WIDTH
    chunk, length, prompt_len = tl.program_id(1), tl.load(row + POSITION), tl.load(row + PROMPT_LEN)
    column = chunk * BLOCK + tl.arange(0, BLOCK)
    tl.store(counts + column, 0, column < WIDTH)
    tl.debug_barrier()
    for start in range(0, length, BLOCK):
        position = start + tl.arange(0, BLOCK)
        token = tl.load(token_ids + first + position, position < length, other=0)
        own = (position < length) & (token // BLOCK == chunk)
        tl.atomic_or(counts + token, IN_PROMPT, own & (position < prompt_len), sem="relaxed")
        tl.atomic_add(counts + token, IN_ANSWER, own & (position >= prompt_len), sem="relaxed")


@triton.jit
def _add_biases(x, values, column, inside, pairs, count, chunk):
    """Biases are sparse, so the chunk `x` goes through memory to meet them."""
    tl.store(values + column, x, inside)
    tl.debug_barrier()
    for start in range(0, count, 256):
        entry = start + tl.arange(0, 256)
        token = tl.load(pairs + 2 * entry, entry < count, other=0)
        own = (entry < count) & (token // BLOCK == chunk)
        bias = tl.load(pairs + 2 * entry + 1, own, other=0).to(tl.float32, bitcast=True)
        tl.store(values + token, tl.load(values + token, own, other=0.0) + bias, own)
    tl.debug_barrier()
    return tl.load(values + column, inside, other=-INF)


@triton.jit
def process_kernel(
    logits, stride, table, bias_pairs, mask_words, counts, values, extremes, best_ids,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row, values = table + index * FIELDS, values + index * (WIDTH + BLOCK)
    column = chunk * BLOCK + tl.arange(0, BLOCK)
    inside = column < VOCAB
    x = tl.load(logits + index * stride + column, inside, other=0.0).to(tl.float32)
    bias_count, mask, slot = tl.load(row + BIAS_COUNT), tl.load(row + MASK), tl.load(row + SLOT)
    if bias_count > 0:
        pairs = bias_pairs + 2 * tl.load(row + FIRST_BIAS)
        x = _add_biases(x, values, column, inside, pairs, bias_count, chunk)
    possible = inside & (x > -INF)  # NaN is impossible too.
    if mask >= 0:
        word = tl.load(mask_words + mask * ((VOCAB + 31) // 32) + column // 32, inside, other=0)
        possible &= ((word >> (column % 32)) & 1) != 0
    if slot >= 0:
        seen = tl.load(counts + slot.to(tl.int64) * WIDTH + column, inside, other=0)
        factor = tl.where(seen > 0, _real(row + FACTOR), 1.0)
        penalty = _real(row + PRESENCE) + _real(row + FREQUENCY) * (seen // IN_ANSWER).to(tl.float32)
        x = tl.where(x < 0, x * factor, tl.div_rn(x, factor)) - tl.where(seen >= IN_ANSWER, penalty, 0.0)
    x = tl.where(possible, tl.minimum(tl.maximum(x, -EXTREME), EXTREME), -INF)

    if _real(row + SHARPNESS) != 0:
        tl.store(values + column, x, inside)
    part, best = index * tl.num_programs(1) + chunk, tl.max(x)
    tl.store(extremes + 2 * part, best)
    tl.store(extremes + 2 * part + 1, tl.min(tl.where(possible, x, INF)))
    tl.store(best_ids + part, tl.min(tl.where(x == best, column, VOCAB)))


@triton.jit
def _weigh(scores):
    return tl.exp(tl.maximum(scores, LEAST_SCORE))


@triton.jit
def _split(values, length, pivot, best, sharpness, WEIGH: tl.constexpr):
    """The count, mass and least of the values from `pivot` up, and the largest of the others."""
    count, mass = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int64)
    above, below = tl.full([BLOCK], INF, tl.float32), tl.full([BLOCK], -INF, tl.float32)
    for start in range(0, length, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(values + column, column < length, other=-INF)
        kept = x >= pivot
        count += kept.to(tl.int32)
        if WEIGH:
            mass += tl.where(kept, _weigh((x - best) * sharpness) * MASS_UNIT, 0.0).to(tl.int64)
        above = tl.minimum(above, tl.where(kept, x, INF))
        below = tl.maximum(below, tl.where(kept, -INF, x))
    return tl.sum(count), tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _copy_from(pivot, values, length, shortlist):
    """Copies the values from `pivot` up, which must fit the shortlist."""
    filled = 0
    for start in range(0, length, BLOCK):
        column = start + tl.arange(0, BLOCK)
        x = tl.load(values + column, column < length, other=-INF)
        kept = (x >= pivot).to(tl.int32)
        tl.store(shortlist + filled + tl.cumsum(kept, 0) - 1, x, kept != 0)
        filled += tl.sum(kept)
    tl.debug_barrier()


@triton.jit
def _threshold(values, length, shortlist, low, best, sharpness, wanted, WEIGH: tl.constexpr):
    """The largest value, not below `low`, from which up the count or the mass reaches `wanted`.

    Each pass moves a bound to a value that the row has, so the result is exact. Once few enough values are
    left, the passes read only a shortlist of them. Also returns where the values are now, and their number.
    """
    high = best
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where(middle > low, middle, high)
        count, mass, above, below = _split(values, length, pivot, best, sharpness, WEIGH)
        if (mass if WEIGH else count) >= wanted:
            low = above
            if (length > BLOCK) & (count <= BLOCK):
                _copy_from(pivot, values, length, shortlist)
                values, length = shortlist, count
        else:
            high = below
    return low, values, length


@triton.jit
def _mix(state, index):
    """`race.mix`."""
    bits = state + (index + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return bits ^ (bits >> 31)


@triton.jit
def _winner(weights, stream, runner):
    """The index of the largest weight times its speed, which is that of `race.speeds`."""
    uniform = ((_mix(stream, runner) >> 12).to(tl.float64) + 0.5) * 2.0**-52
    return tl.argmax(weights * (-1.0 / tl.log(uniform)).to(tl.float32), 0)


@triton.jit
def _kept_weights(values, token, inside, best, sharpness, least_logit, least_score):
    x = tl.load(values + token, inside, other=-INF)
    scores = (x - best) * sharpness
    return tl.where((x >= least_logit) & (scores >= least_score), _weigh(scores), 0.0)


@triton.jit
def _race(
    row, values, sums, best, sharpness, least_logit, least_score,
    VOCAB: tl.constexpr, SIDE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    TOGETHER: tl.constexpr = BLOCK // LANES if LANES * LANES > BLOCK else LANES
    lane = tl.arange(0, LANES)
    for first in range(0, SIDE, TOGETHER):
        block = first + tl.arange(0, TOGETHER)
        tile = block[:, None] * SIDE + lane[None, :]
        inside = (lane < SIDE)[None, :] & (tile < VOCAB)
        tile_weights = _kept_weights(values, tile, inside, best, sharpness, least_logit, least_score)
        tl.store(sums + block, tl.sum(tile_weights, axis=1))
    tl.debug_barrier()

    seed_low = tl.load(row + SEED_LOW).to(tl.uint32, bitcast=True).to(tl.uint64)
    seed = (tl.load(row + SEED_HIGH).to(tl.uint32, bitcast=True).to(tl.uint64) << 32) | seed_low
    stream = _mix(_mix(seed, tl.full([], 0, tl.int32)), tl.load(row + POSITION))
    start = _winner(tl.load(sums + lane, lane < SIDE, other=0.0), stream, lane) * SIDE
    within = (lane < SIDE) & (start + lane < VOCAB)
    weights = _kept_weights(values, start + lane, within, best, sharpness, least_logit, least_score)
    return start + _winner(weights, stream, SIDE + lane)


@triton.jit
def draw_kernel(
    table, values, extremes, best_ids, counts, out,
    VOCAB: tl.constexpr, WIDTH: tl.constexpr, CHUNK_LANES: tl.constexpr, SIDE: tl.constexpr,
    LANES: tl.constexpr,
):  # fmt: skip
    CHUNKS: tl.constexpr = (VOCAB + BLOCK - 1) // BLOCK
    index, chunk = tl.program_id(0).to(tl.int64), tl.arange(0, CHUNK_LANES)
    row, values, part = table + index * FIELDS, values + index * (WIDTH + BLOCK), index * CHUNKS + chunk
    peaks = tl.load(extremes + 2 * part, chunk < CHUNKS, other=-INF)
    best, sharpness = tl.max(peaks), _real(row + SHARPNESS)
    token = tl.min(tl.where(peaks == best, tl.load(best_ids + part, chunk < CHUNKS, other=VOCAB), VOCAB))

    if (sharpness != 0) & (best > -INF):
        least_logit = tl.min(tl.load(extremes + 2 * part + 1, chunk < CHUNKS, other=INF))
        top_k, top_p, least_score = tl.load(row + TOP_K), _real(row + TOP_P), _real(row + MIN_SCORE)
        left, length, shortlist = values, tl.full([], VOCAB, tl.int32), values + WIDTH
        if top_k > 0:
            least_logit, left, length = _threshold(
                left, length, shortlist, least_logit, best, sharpness, top_k, False
            )
        if top_p < 1:
            total = _split(left, length, least_logit, best, sharpness, True)[1]
            wanted = tl.ceil(total.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64)
            last = _threshold(left, length, shortlist, least_logit, best, sharpness, wanted, True)[0]
            least_score = tl.maximum(least_score, (last - best) * sharpness)
        token = _race(row, values, shortlist, best, sharpness, least_logit, least_score, VOCAB, SIDE, LANES)

    tl.store(out + index, token)
    slot = tl.load(row + SLOT)
    if slot >= 0:
        tl.atomic_add(counts + slot.to(tl.int64) * WIDTH + token, IN_ANSWER, sem="relaxed")
