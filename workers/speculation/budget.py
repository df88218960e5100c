"""The draft budget: which proposals are worth the time that they add to a step."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from workers.speculation.proposer import Proposal

LEAST_GAIN = 1.02  # in tokens a second. A smaller one is within the error of the estimates.
MOST_DEPTH = 15

# Until steps have been measured, doubling a step's rows is taken to cost 2 ** 0.4 times as much. The hope
# is deliberate: only steps with proposals show what they cost.
HOPED_POWER = 0.4
HOPE_WEIGHT = 0.1  # One step that doubles the rows has a weight of about 0.5.
POWERS = (0.02, 1.3)
KEPT_IN_A_STEP = 0.999  # Measurements fade, since the machine and the contexts change.
LARGEST_SURPRISE = math.log(2)  # A step that was held up says little about its size.
REFIT_STEPS = 4
WANTED_COMPARISONS = (
    12  # A ratio of times is trusted once the fit is as sure as this many measurements of it.
)


class StepCosts:
    """A step's relative time, as a power of its rows for each doubling of them, and likewise of its drafting.

    Long contexts and a noisy machine change every step's time alike. So the fit never uses a time, but only
    the ratio of two consecutive ones.
    """

    def __init__(self, most_rows: int, *, drafts: bool) -> None:
        self._row_terms = _doublings(np.arange(most_rows + 1).clip(min=1))
        self._depth_terms = _doublings(1 + np.arange(MOST_DEPTH + 1) * drafts)
        size = self._row_terms.shape[1] + self._depth_terms.shape[1]
        self._products, self._sums = np.zeros((size, size)), np.zeros(size)  # of a least-squares fit
        self._previous: tuple[int, int, float] | None = None
        self._steps = 0
        self._refit()

    def observe(self, rows: int, depth: int, seconds: float) -> None:
        """`depth` is the most proposals for one sequence."""
        previous, self._previous = self._previous, (rows, depth, seconds)
        if previous and previous[:2] != (rows, depth):
            change = self._terms(rows, depth) - self._terms(*previous[:2])
            expected = float(change @ self._powers)
            surprise = math.log(seconds / previous[2]) - expected
            self._products += np.outer(change, change)
            self._sums += change * (expected + min(max(surprise, -LARGEST_SURPRISE), LARGEST_SURPRISE))
        self._steps += 1
        if self._steps % REFIT_STEPS == 0:
            self._refit()

    def skip(self) -> None:
        """Notes a step that cannot be compared, such as one with a prompt."""
        self._previous = None

    def wants_plain_step(self, rows: int, with_proposals: int, depth: int) -> bool:
        """Steps that always propose as much never show its cost, so now and then one must go without."""
        if not (self._previous and self._previous[1]):
            return False
        change = self._terms(with_proposals, depth) - self._terms(rows, 0)
        return bool(change @ self._doubt @ change > 1 / WANTED_COMPARISONS)

    def _terms(self, rows: int, depth: int) -> NDArray[np.float64]:
        return np.concatenate([self._row_terms[rows], self._depth_terms[depth]])

    def _refit(self) -> None:
        self._products *= KEPT_IN_A_STEP**REFIT_STEPS
        self._sums *= KEPT_IN_A_STEP**REFIT_STEPS
        self._doubt = np.linalg.inv(self._products + HOPE_WEIGHT * np.eye(len(self._sums)))
        self._powers = self._doubt @ (self._sums + HOPE_WEIGHT * HOPED_POWER)
        of_rows, of_depth = np.split(self._powers.clip(*POWERS), [self._row_terms.shape[1]])
        self.of_rows: list[float] = np.exp(self._row_terms @ of_rows).tolist()
        self.of_depth: list[float] = np.exp(self._depth_terms @ of_depth).tolist()


def _doublings(sizes: NDArray[np.int64]) -> NDArray[np.float64]:
    """`[sizes, doublings]`: the part of each size's logarithm from 1 to 2, from 2 to 4, and so on."""
    doublings = np.arange(math.ceil(math.log2(sizes.max())))
    return (np.log2(sizes)[:, None] - doublings).clip(0, 1) * math.log(2)


def spend(proposals: Sequence[Proposal], rows: int, spare_rows: int, costs: StepCosts) -> list[int]:
    """How many tokens of each proposal to add to a step of `rows`, for the most expected tokens a second."""
    ranked = sorted(
        (-odds, depth, owner)
        for owner, proposal in enumerate(proposals)
        for depth, odds in enumerate(proposal.odds, 1)
    )[:spare_rows]
    best_rate, best_count = LEAST_GAIN * rows / costs.of_rows[rows], 0
    tokens, deepest = float(rows), 0
    for count, (minus_odds, depth, _) in enumerate(ranked, 1):
        tokens, deepest = tokens - minus_odds, max(deepest, depth)
        if (rate := tokens / (costs.of_rows[rows + count] * costs.of_depth[deepest])) > best_rate:
            best_rate, best_count = rate, count
    counts = [0] * len(proposals)
    for _, depth, owner in ranked[:best_count]:
        counts[owner] = depth
    if best_count and costs.wants_plain_step(rows, rows + best_count, max(counts)):
        return [0] * len(proposals)
    return counts
