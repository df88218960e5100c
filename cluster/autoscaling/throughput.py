"""How fast prompts are being computed, and how fast they can be, from the workers' counters."""

import math
from collections import Counter
from collections.abc import Mapping

from cluster.autoscaling.policy import Reading

FLOW_WINDOW_S = 10.0
# The weight that earlier full steps keep beside each new measurement.
SPEED_MEMORY = 0.8


class Pace:
    """`step_tokens` in `step_s` is the speed to assume until some has been measured."""

    def __init__(self, step_tokens: int, step_s: float, now: float) -> None:
        self.flow: dict[str, float] = {}
        self.stepped: frozenset[str] = frozenset()
        self.prompted: frozenset[str] = frozenset()
        self._tokens, self._seconds = float(step_tokens), step_s
        self._at = now
        self._last: dict[str, Counter[str]] = {}
        self._unmeasured: dict[str, Counter[str]] = {}

    @property
    def speed(self) -> float:
        return self._tokens / self._seconds

    def update(self, workers: Mapping[str, Reading], now: float) -> None:
        """A worker's first reading is only a baseline: it may have run long before this process did."""
        totals = {name: Counter(dict(worker.load.counters)) for name, worker in workers.items()}
        gains = {name: totals[name] - self._last[name] for name in totals.keys() & self._last.keys()}
        self._last = {name: total for name, total in totals.items() if total}
        self._unmeasured = {name: self._unmeasured.get(name, Counter()) + gains[name] for name in gains}
        tokens: Counter[str] = Counter()
        for name, gain in gains.items():
            tokens[workers[name].role] += gain["prefill_tokens"]
            self._measure(workers[name], self._unmeasured[name])
        self.stepped = frozenset(workers[name].role for name, gain in gains.items() if gain["steps"])
        self.prompted = frozenset(+tokens)
        if (elapsed := now - self._at) > 0:
            kept = math.exp(-elapsed / FLOW_WINDOW_S)
            self.flow = {
                role: kept * self.flow.get(role, 0) + (1 - kept) * tokens[role] / elapsed
                for role in self.flow.keys() | tokens.keys()
            }
        self._at = now

    def _measure(self, worker: Reading, gain: Counter[str]) -> None:
        """Only steps at least half full of prompts show the speed: a small one is mostly overhead."""
        if not (gain["steps"] and gain["busy_seconds"]):
            return  # A step is counted as it begins and timed as it ends.
        if 2 * gain["prefill_tokens"] >= gain["steps"] * worker.profile.max_step_tokens:
            self._tokens = SPEED_MEMORY * self._tokens + gain["prefill_tokens"]
            self._seconds = SPEED_MEMORY * self._seconds + gain["busy_seconds"]
        gain.clear()
