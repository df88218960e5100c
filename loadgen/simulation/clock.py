"""The virtual clock: a queue of calls, which are made in order of time, and then in order of scheduling."""

import heapq
import itertools
import math
from collections.abc import Callable


class VirtualClock:
    def __init__(self) -> None:
        self.now = 0.0
        self._calls: list[tuple[float, int, Callable[..., object], tuple[object, ...]]] = []
        self._numbers = itertools.count()

    def __call__(self) -> float:
        return self.now

    def at(self, time: float, call: Callable[..., object], *arguments: object) -> None:
        """A time that has passed means now."""
        heapq.heappush(self._calls, (max(time, self.now), next(self._numbers), call, arguments))

    def after(self, seconds: float, call: Callable[..., object], *arguments: object) -> None:
        self.at(self.now + seconds, call, *arguments)

    def every(self, seconds: float, call: Callable[[], object]) -> None:
        def repeat() -> None:
            call()
            self.after(seconds, repeat)

        self.after(seconds, repeat)

    def run(self, done: Callable[[], object], until: float = math.inf) -> None:
        """Makes calls until `done`, which is asked between any two of them, or until the time `until`."""
        calls = self._calls
        while not done():
            if calls[0][0] > until:
                self.now = max(self.now, until)
                return
            self.now, _, call, arguments = heapq.heappop(calls)
            call(*arguments)
