"""Reports this router's queue and counters to the control plane, and hears of the other routers in return."""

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


class RouterReporter:
    """Also keeps a copy of the cluster's aggregated counters, which restores a restarted control plane.

    `on_elsewhere` gets the number of unstarted requests at the other routers. That is 0 while the control
    plane is away, so that a stale report of a full queue cannot go on refusing requests.
    """

    def __init__(
        self,
        exchange: Callable[[RouterReport], Awaitable[RouterReply]],
        metrics: RequestMetrics,
        queue_state: Callable[[], RouterState],
        on_elsewhere: Callable[[int], None],
    ) -> None:
        self.id = f"router-{secrets.token_hex(6)}"
        self.aggregator = CounterAggregator()
        self.in_sync = False  # True while connected to a control plane that has heard from everyone.
        self._exchange = exchange
        self._metrics = metrics
        self._queue_state = queue_state
        self._on_elsewhere = on_elsewhere
        self._others: list[RouterState] = []
        self._control_plane_id = ""
        self._reported: Mapping[str, float] = {}
        self._counters_due_at = 0.0
        self._urgent = asyncio.Event()
        self._woken = asyncio.Event()

    def wake(self) -> None:
        """Returns from the idle reporting interval to the busy one."""
        self._woken.set()

    def report_soon(self) -> None:
        """Makes `run` send its next report without waiting."""
        self._urgent.set()
        self._woken.set()

    def routers(self) -> list[RouterState]:
        """Returns this router's present state, and the others' last reported states."""
        return [self._state(), *self._others]

    async def run(self) -> None:
        while True:
            self._urgent.clear()
            self._woken.clear()
            before = self._reported
            await self.report(with_counters=time.monotonic() >= self._counters_due_at)
            await _wait(self._urgent, BUSY_REPORT_S)
            queued = self._queue_state().unstarted or any(router.unstarted for router in self._others)
            if self._reported == before and not queued:
                await _wait(self._woken, IDLE_REPORT_S - BUSY_REPORT_S)

    async def report(self, *, with_counters: bool, deregister: bool = False) -> None:
        totals = self._metrics.totals()
        report = RouterReport(state=self._state(), deregister=deregister)
        if with_counters or totals != self._reported:
            report.totals.series.update(totals | {CPU_SECONDS: time.process_time()})
        if with_counters:
            report.counters.CopyFrom(self.aggregator.counters)
        try:
            reply = await self._exchange(report)
        except BatonError:
            self.mark_disconnected()
            return
        self._reported = totals
        if with_counters:
            self.aggregator.merge(reply.counters)
            self._control_plane_id = reply.control_plane_id
            self._counters_due_at = time.monotonic() + COUNTERS_EVERY_S
        elif reply.control_plane_id != self._control_plane_id:  # A new control plane needs our counters.
            self._counters_due_at = 0
            self.report_soon()
        self._apply_reply(reply)

    def mark_disconnected(self) -> None:
        self.aggregator.record(self.id, self._metrics.totals() | {CPU_SECONDS: time.process_time()})
        self._counters_due_at = 0
        self._apply_reply(RouterReply())

    def _apply_reply(self, reply: RouterReply) -> None:
        self.in_sync = reply.settled
        self._others = [router for router in reply.routers if router.id != self.id]
        self._on_elsewhere(sum(router.unstarted for router in self._others))

    def _state(self) -> RouterState:
        state, process = self._queue_state(), psutil.Process()
        state.id = self.id
        state.resident_memory_bytes, state.open_files = process.memory_info().rss, process.num_fds()
        return state


async def _wait(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
