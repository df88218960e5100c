"""How many pages will be free in the coming steps, as sequences grow and end.

A request is admitted only if it fits for its whole life, so that admitting it stalls no stream later. Time is
counted in ticks of `page_size` steps, because a decoding sequence needs one more page in each.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class PageDemand(NamedTuple):
    """One sequence's use of the pool. It takes one page a tick until it has `final`."""

    first: int  # the pages that it needs for its next step, less any that it shares with others
    final: int
    last_tick: int


class PageForecast:
    def __init__(self, pages: int, holders: Iterable[PageDemand]) -> None:
        """`pages` are those that are free, and those that only one of the `holders` has."""
        first, final, last_tick = np.array(list(holders), np.int64).reshape(-1, 3).T
        ticks = int(last_tick.max(initial=0)) + 2
        # A holder that grows by n pages takes one in each of the ticks from 1 to n.
        change = np.bincount(final - first, minlength=ticks)[::-1].cumsum()[::-1]
        change[0] = first.sum()
        np.subtract.at(change, last_tick + 1, final)
        self._free: NDArray[np.int64] = pages - change.cumsum()  # The last entry holds for all later ticks.

    @property
    def least_free(self) -> int:
        return int(self._free.min())

    def fits(self, demand: PageDemand) -> bool:
        return bool((self._needs(demand) <= self._free[: demand.last_tick + 1]).all())

    def take(self, demand: PageDemand) -> None:
        needs = self._needs(demand)
        self._free[: len(needs)] -= needs

    def first_tick_with(self, pages: int) -> int:
        """The tick from which `pages` stay free. If they never do, the end of the forecast."""
        short = np.flatnonzero(self._free[:-1] < pages)
        return int(short[-1]) + 1 if len(short) else 0

    def set_aside(self, pages: int, from_tick: int) -> None:
        self._free[min(from_tick, len(self._free) - 1) :] -= pages

    def _needs(self, demand: PageDemand) -> NDArray[np.int64]:
        if (missing := demand.last_tick + 2 - len(self._free)) > 0:
            self._free = np.pad(self._free, (0, missing), mode="edge")
        return np.minimum(demand.first + np.arange(demand.last_tick + 1), demand.final)
