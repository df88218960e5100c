"""Decides which layout to simulate next, and at which rate. It does no I/O and reads no clock.

Colocated, disaggregated and flexible layouts each get a search of their own, by the same rules. A search is a
generator: it yields a `Probe`, and is sent the `Trial` that the simulator made of it.
"""

import math
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from loadgen.simulation.planner.estimate import Estimate, Estimator
from loadgen.simulation.planner.layouts import Layout
from loadgen.simulation.planner.trial import Probe, Trial

# Every rate tried is a rung of one ladder, so that layouts are compared on the very same arrivals.
RUNG = 1.03
FINE, COARSE = 1, 4  # how many rungs may lie between the rate that passed and the rate that failed
FARTHEST_RUNG = 94  # A search goes no further than 16 times above or below a layout's estimate.
HOPELESS = 0.6  # A layout whose estimate is below this share of the leader's does not challenge it.
LIGHT_LOADS = (0.6, 0.3)  # shares of the best goodput, for the plot
# No new challenger is tried, and no other layout is measured, once these shares of the budget are spent.
CHALLENGES_UNTIL, MEASURING_UNTIL = 0.65, 0.85
MOST_MEASURED = 6


@dataclass
class Candidate:
    layout: Layout
    estimate: Estimate
    trials: dict[int, Trial] = field(default_factory=dict)  # by rung

    @property
    def failed_rung(self) -> int | None:
        return min((rung for rung, trial in self.trials.items() if not trial.passed), default=None)

    @property
    def passed_rung(self) -> int | None:
        """The highest rung that passed. A pass above a failure is luck, and does not count."""
        failed = self.failed_rung
        return max((rung for rung in self.trials if failed is None or rung < failed), default=None)

    @property
    def passed(self) -> Trial | None:
        return None if self.passed_rung is None else self.trials[self.passed_rung]

    @property
    def failed(self) -> Trial | None:
        return None if self.failed_rung is None else self.trials[self.failed_rung]

    @property
    def shown(self) -> Trial:
        """The trial that a report describes: the one at the goodput, or else the lightest that failed."""
        return self.passed or self.trials[min(self.trials)]

    @property
    def goodput(self) -> float:
        return self.passed.rate if self.passed else 0.0

    @property
    def limit(self) -> str:
        return self.failed.limit if self.failed and self.failed.limit else "nothing found"

    @property
    def rank(self) -> tuple[float, ...]:
        """Sorts the best first. A tie goes to fewer GPUs, and then to the wider margin under the targets."""
        nearness = 0 if self.passed else -self.shown.good_fraction
        return -self.goodput, nearness, self.layout.gpus, self.shown.strain


class Search:
    def __init__(self, shapes: list[Layout], estimator: Estimator, budget: float) -> None:
        """`shapes` differ in their pools, and come most promising first. `budget` is in `Trial.work`."""
        self._shapes, self._estimator, self.budget = shapes, estimator, budget
        self._tried: dict[Layout, Candidate] = {}
        self._measured: list[Candidate] = []
        self.light_trials: list[Trial] = []  # of the best layout, below its goodput
        self.spent = 0.0

    @property
    def ranking(self) -> list[Candidate]:
        return sorted(self._measured, key=lambda candidate: candidate.rank)

    @property
    def beaten(self) -> list[Candidate]:
        """The layouts that were tried only just above the best goodput so far, and failed there."""
        return [candidate for candidate in self._tried.values() if candidate not in self._measured]

    def run(self) -> Generator[Probe, Trial, None]:
        """Measures the most promising layout, lets others challenge it, and then fills in the table."""
        for layout in self._shapes[:MOST_MEASURED]:
            yield from self._measure(self._candidate(layout), FINE)
            if self.ranking[0].goodput or self._has_spent(MEASURING_UNTIL):
                break
        if not self.ranking[0].goodput:
            return
        while not self._has_spent(CHALLENGES_UNTIL) and (challenger := next(self._challengers(), None)):
            yield from self._challenge(self._candidate(challenger))
        for layout in self._shapes[:MOST_MEASURED]:
            if not self._has_spent(MEASURING_UNTIL) and all(
                layout.pools != each.layout.pools for each in self._measured
            ):
                yield from self._measure(self._candidate(layout), COARSE)
        best = self.ranking[0]
        for share in LIGHT_LOADS:
            trial = yield Probe(best.layout, best.goodput * share, best.estimate.token_s, brief=True)
            self.light_trials.append(trial)

    def _has_spent(self, share: float) -> bool:
        return self.spent >= share * self.budget

    def _candidate(self, layout: Layout) -> Candidate:
        return self._tried.setdefault(layout, Candidate(layout, self._estimator.estimate(layout)))

    def _try(self, candidate: Candidate, rung: int) -> Generator[Probe, Trial, None]:
        candidate.trials[rung] = yield Probe(candidate.layout, RUNG**rung, candidate.estimate.token_s)
        self.spent += candidate.trials[rung].work

    def _measure(self, candidate: Candidate, precision: int) -> Generator[Probe, Trial, None]:
        """Takes growing strides until one rate passes and one fails, and then bisects."""
        estimated, stride = round(math.log(candidate.estimate.rate, RUNG)), max(2, precision)
        if not candidate.trials:
            yield from self._try(candidate, estimated)
        self._measured.append(candidate)
        while True:
            passed, failed = candidate.passed_rung, candidate.failed_rung
            if passed is not None and failed is not None:
                if failed - passed <= precision:
                    return
                rung = (passed + failed) // 2
            elif passed is not None:
                rung = passed + stride
            else:
                assert failed is not None
                # No lighter load helps a request that is too slow alone, or too long.
                if not candidate.estimate.feasible:
                    return
                rung = failed - stride * (1 if candidate.trials[failed].good_fraction > 0.5 else 2)
            if abs(rung - estimated) > FARTHEST_RUNG:
                return
            stride *= 2
            yield from self._try(candidate, rung)

    def _challengers(self) -> Iterator[Layout]:
        """The untried layouts that have a chance: by turns a neighbour of the leader, and another shape."""
        leader = self.ranking[0]
        neighbours = partial(self._estimator.neighbours, shapes=self._shapes)
        # A shape may have lost only because its first limits were wrong, so each gets a second chance.
        second_chances = [
            each for shape in self._shapes[:MOST_MEASURED] for each in islice(neighbours(shape), 1)
        ]
        shapes = [layout for layout in self._shapes + second_chances if layout not in self._tried]
        near = [layout for layout in neighbours(leader.layout) if layout not in self._tried]
        for layout in near + shapes if len(self._tried) % 2 else shapes + near:
            estimate = self._estimator.estimate(layout)
            if estimate.feasible and estimate.rate > HOPELESS * leader.estimate.rate:
                yield layout

    def _challenge(self, candidate: Candidate) -> Generator[Probe, Trial, None]:
        """One run is enough to dismiss a layout: it must pass a rung above the leader."""
        lead = self.ranking[0].passed_rung
        assert lead is not None
        yield from self._try(candidate, lead + 1)
        if candidate.passed:
            yield from self._measure(candidate, FINE)
