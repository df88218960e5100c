"""Estimates, from the workers' counters, how fast prompts are being computed and how fast they could be."""

import math
from collections import Counter
from collections.abc import Mapping

from cluster.autoscaling.policy import WorkerLoad
from cluster.rate import Rate

THROUGHPUT_WINDOW_S = 10.0
# The weight that earlier full steps keep beside each new measurement.
SPEED_DECAY = 0.8


class ThroughputEstimator:
    """Until a speed has been measured, a worker is assumed to compute `step_tokens` in `step_s`."""

    def __init__(self, step_tokens: int, step_s: float, now: float) -> None:
        self.throughput: dict[str, float] = {}  # Recent prompt tokens a second, by role.
        self.active_roles: frozenset[str] = frozenset()  # These ran a step since the last update.
        self.prefilling_roles: frozenset[str] = frozenset()  # These also computed prompt tokens.
        self._full_steps = Rate(step_tokens, step_s, SPEED_DECAY)
        self._at = now
        self._last: dict[str, Counter[str]] = {}
        self._unmeasured: dict[str, Counter[str]] = {}

    @property
    def speed(self) -> float:
        """The prompt tokens a second that one worker computes in full steps."""
        return self._full_steps.amount / self._full_steps.seconds

    def update(self, workers: Mapping[str, WorkerLoad], now: float) -> None:
        """A worker's first counters are only a baseline, since it may be far older than this process."""
        totals = {name: Counter(dict(worker.load.counters)) for name, worker in workers.items()}
        deltas = {name: totals[name] - self._last[name] for name in totals if name in self._last}
        self._last = {name: total for name, total in totals.items() if total}
        self._unmeasured = {name: self._unmeasured.get(name, Counter()) + deltas[name] for name in deltas}
        tokens: Counter[str] = Counter()
        for name, delta in deltas.items():
            tokens[workers[name].role] += delta["prefill_tokens"]
            self._measure(workers[name], self._unmeasured[name])
        self.active_roles = frozenset(workers[name].role for name, delta in deltas.items() if delta["steps"])
        self.prefilling_roles = frozenset(+tokens)
        if (elapsed := now - self._at) > 0:
            kept = math.exp(-elapsed / THROUGHPUT_WINDOW_S)
            self.throughput = {
                role: kept * self.throughput.get(role, 0) + (1 - kept) * tokens[role] / elapsed
                for role in self.throughput.keys() | tokens.keys()
            }
        self._at = now

    def _measure(self, worker: WorkerLoad, delta: Counter[str]) -> None:
        """Only steps at least half full of prompts show the speed: a small one is mostly overhead."""
        if not (delta["steps"] and delta["busy_seconds"]):
            return  # A step is counted as it begins and timed as it ends, so wait until both have happened.
        if 2 * delta["prefill_tokens"] >= delta["steps"] * worker.profile.max_step_tokens:
            self._full_steps.add(delta["prefill_tokens"], delta["busy_seconds"])
        delta.clear()
