"""One router's side of the board on which routers meet."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

import psutil

from cluster.control.aggregation import CounterAggregator
from cluster.errors import BatonError
from cluster.timeouts import BUSY_REPORT_S, COUNTERS_EVERY_S, IDLE_REPORT_S
from protos.routers_pb2 import RouterReply, RouterReport, RouterState
from router.metrics.requests import RequestMetrics

CPU_SECONDS = "baton_router_cpu_seconds_total"


class Peers:
    """Reports `describe()` and the metrics' totals, and keeps a copy of the cluster's books.

    `on_elsewhere` gets the number of unstarted requests at the other routers. That is 0 while the control
    plane is away, so that a full queue of the past cannot go on refusing requests.
    """

    def __init__(
        self,
        exchange: Callable[[RouterReport], Awaitable[RouterReply]],
        metrics: RequestMetrics,
        describe: Callable[[], RouterState],
        on_elsewhere: Callable[[int], None],
    ) -> None:
        self.id = f"router-{secrets.token_hex(4)}"
        self.aggregator = CounterAggregator()
        self.in_touch = False  # with a control plane that has heard from everyone
        self._exchange = exchange
        self._metrics = metrics
        self._describe = describe
        self._on_elsewhere = on_elsewhere
        self._others: list[RouterState] = []
        self._board_id = ""
        self._reported: Mapping[str, float] = {}
        self._counters_due_at = 0.0
        self._urgent = asyncio.Event()
        self._stirred = asyncio.Event()

    def stir(self) -> None:
        """Ends an idle spell."""
        self._stirred.set()

    def hurry(self) -> None:
        """Reports at once."""
        self._urgent.set()
        self._stirred.set()

    def routers(self) -> list[RouterState]:
        """This one as it is now, and the others as they last reported."""
        return [self._state(), *self._others]

    async def run(self) -> None:
        while True:
            self._urgent.clear()
            self._stirred.clear()
            before = self._reported
            await self.report(with_counters=time.monotonic() >= self._counters_due_at)
            await _wait(self._urgent, BUSY_REPORT_S)
            if self._reported == before and not any(router.unstarted for router in self._others):
                await _wait(self._stirred, 0 if self._describe().unstarted else IDLE_REPORT_S - BUSY_REPORT_S)

    async def report(self, *, with_counters: bool, leaving: bool = False) -> None:
        totals = self._metrics.totals()
        report = RouterReport(state=self._state(), leaving=leaving)
        if with_counters or totals != self._reported:
            report.totals.series.update(totals | {CPU_SECONDS: time.process_time()})
        if with_counters:
            report.counters.CopyFrom(self.aggregator.counters)
        try:
            reply = await self._exchange(report)
        except BatonError:
            self.go_on_alone()
            return
        self._reported = totals
        if with_counters:
            self.aggregator.merge(reply.counters)
            self._board_id, self._counters_due_at = reply.board_id, time.monotonic() + COUNTERS_EVERY_S
        elif reply.board_id != self._board_id:  # A new control plane, which needs our copy.
            self._counters_due_at = 0
            self.hurry()
        self._hear(reply)

    def go_on_alone(self) -> None:
        self.aggregator.record(self.id, self._metrics.totals() | {CPU_SECONDS: time.process_time()})
        self._counters_due_at = 0
        self._hear(RouterReply())

    def _hear(self, reply: RouterReply) -> None:
        self.in_touch = reply.settled
        self._others = [router for router in reply.routers if router.id != self.id]
        self._on_elsewhere(sum(router.unstarted for router in self._others))

    def _state(self) -> RouterState:
        state, process = self._describe(), psutil.Process()
        state.id = self.id
        state.resident_memory_bytes, state.open_files = process.memory_info().rss, process.num_fds()
        return state


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
