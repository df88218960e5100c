"""The sampler of a CPU, which is also the reference for the fused one."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.errors import InvalidRequest
from cluster.requests import Sampling
from workers.kernels import race
from workers.sampling.draw import Draw
from workers.sampling.sampler import row_runs

CANDIDATES = 128  # The nucleus is looked for among this many tokens first,
CANDIDATE_GROWTH = 16  # and among this many times more whenever they fall short.
_GREEDY = Sampling()


class HostSampler:
    """See `Sampler`. It waits for the logits, and a draw's processor needs all of the tokens before it."""

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], out: Tensor, shifts: Tensor | None = None
    ) -> dict[int, str]:
        failures: dict[int, str] = {}
        if shifts is not None:
            shifted = zip(draws, shifts.tolist(), strict=True)
            draws = [draw._replace(position=draw.position + shift) for draw, shift in shifted]
        if not any(draw.sampling.temperature or draw.processor for draw in draws):
            out.copy_(_argmax(logits.cpu()))
            return failures
        for rows in row_runs(len(draws)):
            run = draws[rows]
            values = logits[rows].to("cpu", torch.float32, copy=any(draw.processor for draw in run))
            for row, draw in enumerate(run):
                if draw.processor:
                    try:
                        draw.processor.apply(values[row].numpy(), draw.tokens)
                    except InvalidRequest as error:
                        failures[rows.start + row] = str(error)
            out[rows] = _draw(values, run)
        return failures


def _draw(logits: Tensor, draws: Sequence[Draw]) -> Tensor:
    best, vocab_size = _argmax(logits), logits.shape[1]
    samplings = [draw.sampling if race.sharpness_of(draw.sampling) else _GREEDY for draw in draws]
    if all(sampling is _GREEDY for sampling in samplings):
        return best
    settings = [(race.sharpness_of(s), min(s.top_k, vocab_size), s.top_p, s.min_p) for s in samplings]
    sharpness, top_k, top_p, min_p = torch.from_numpy(np.array(settings, np.float32)).split(1, dim=1)
    scores = (logits - logits.gather(1, best[:, None])).mul_(sharpness)  # The best token's is 0.
    weights = _weigh(scores)
    if widest := min(max(s.top_k for s in samplings), vocab_size):
        last = _largest(logits, widest).gather(1, (top_k.long() - 1).clamp_(min=0))
        weights.masked_fill_(logits < last.masked_fill_(top_k == 0, -math.inf), 0)
    if any(s.top_p < 1 for s in samplings):
        weights.masked_fill_(scores < torch.maximum(min_p.log(), _nucleus_floor(scores, weights, top_p)), 0)
    elif any(s.min_p for s in samplings):
        weights.masked_fill_(scores < min_p.log(), 0)
    return torch.where(sharpness[:, 0] == 0, best, _race(weights, draws))


def _nucleus_floor(scores: Tensor, weights: Tensor, top_p: Tensor) -> Tensor:
    """`[R, 1]`: the least score inside top-p; -inf for rows without it."""
    wanted = (_mass(weights).sum(1, keepdim=True).double() * top_p).ceil_().long()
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


def _weigh(scores: Tensor) -> Tensor:
    return scores.clamp(min=race.LEAST_SCORE).exp_()


def _mass(weights: Tensor) -> Tensor:
    return (weights * race.MASS_UNIT).long()


def _race(weights: Tensor, draws: Sequence[Draw]) -> Tensor:
    rows, vocab_size = weights.shape
    size, seeds = race.block_size(vocab_size), [draw.sampling.seed for draw in draws]
    speeds = torch.from_numpy(race.speeds(seeds, [draw.position for draw in draws], 2 * size))
    blocks = F.pad(weights, (0, size * size - vocab_size)).view(rows, size, size)
    block = (blocks.sum(2) * speeds[:, :size]).argmax(1)
    inside = blocks.gather(1, block.view(rows, 1, 1).expand(rows, 1, size))[:, 0]
    # The clamp is for a row of NaN, whose token must still be in the vocabulary.
    return (block * size + (inside * speeds[:, size:]).argmax(1)).clamp_(max=vocab_size - 1)


def _largest(values: Tensor, count: int) -> Tensor:
    """Each row's `count` largest, descending. NumPy's selection and sort are vectorised; torch's are not."""
    return torch.from_numpy(np.sort(np.partition(values.numpy(), -count)[:, -count:])).flip(1)


def _argmax(logits: Tensor) -> Tensor:
    """NumPy's argmax is vectorised too. Widening 16-bit logits first would cost more than the search."""
    if logits.dtype == torch.float32:
        return torch.from_numpy(logits.numpy().argmax(1))
    # As integers, positive floats keep their order and negative ones are reversed.
    bits = logits.view(torch.int16).numpy()
    best = bits.argmax(1)
    for row in (bits[np.arange(len(bits)), best] < 0).nonzero()[0]:
        best[row] = bits[row].argmin()
    return torch.from_numpy(best)
