"""The `Backend` that the APIs use in production: a dispatcher, connected to the workers and control plane."""

import asyncio

from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.errors import Unavailable
from cluster.requests import TokenRequest
from cluster.timeouts import TICK_S
from protos.admin_pb2 import ClusterStatus, PoolStatus, WorkerStatus
from protos.control_pb2 import Member
from protos.routers_pb2 import RouterState
from protos.worker_pb2 import Load
from router.backend import TokenStream
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.session import GrpcSession
from router.metrics.exposition import Exposition
from router.metrics.reporter import RouterReporter
from router.metrics.requests import RequestMetrics


class ClusterBackend:
    def __init__(self, control: ControlClient, settings: Settings) -> None:
        self._control = control
        self._metrics = RequestMetrics()
        self._settings = settings
        self._reporter = RouterReporter(
            control.exchange, self._metrics, self._queue_state, self._set_unstarted_elsewhere
        )
        self._dispatcher = Dispatcher(
            GrpcSession, self._metrics, settings, on_pending=self._reporter.report_soon
        )
        self._tasks = [
            asyncio.create_task(control.watch(self._dispatcher.update)),
            asyncio.create_task(self._tick()),
            asyncio.create_task(self._reporter.run()),
        ]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._dispatcher.close()

    async def deregister(self) -> None:
        """Closes, and deregisters with a last report, so that none of this router's counts is lost."""
        self.close()
        await self._reporter.report(with_counters=True, deregister=True)

    def _queue_state(self) -> RouterState:
        dispatcher = self._dispatcher
        return RouterState(
            unstarted=dispatcher.unstarted,
            pending=len(dispatcher.pending),
            pending_by_role=dispatcher.pending_by_role(),
        )

    def _set_unstarted_elsewhere(self, unstarted: int) -> None:
        self._dispatcher.unstarted_elsewhere = unstarted

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_S)
            self._dispatcher.tick()

    def ready(self) -> bool:
        return self._dispatcher.ready()

    def kv_token_limit(self) -> int | None:
        return self._dispatcher.kv_token_limit

    def check_room(self, background: bool) -> None:
        self._reporter.wake()
        self._dispatcher.check_room(background)

    def open(self, request: TokenRequest, leader: TokenStream | None = None) -> TokenStream:
        self._reporter.wake()
        return self._dispatcher.open(request, leader)

    async def status(self) -> ClusterStatus:
        snapshot = await self._control.status()
        members = sorted(snapshot.members, key=lambda member: (member.role != "prefill", member.id))
        return ClusterStatus(
            model=self._settings.model_name,
            workers=[_worker_status(member, snapshot.loads[member.id]) for member in members],
            pools=snapshot.pools,
            decisions=snapshot.decisions,
            waiting_for_worker=sum(router.pending for router in self._reporter.routers()),
        )

    async def drain(self, worker_id: str) -> None:
        await self._control.drain(worker_id)

    async def scale(self, role: str, size: str) -> PoolStatus:
        return await self._control.scale(role, size)

    async def metrics(self) -> bytes:
        reporter, snapshot = self._reporter, None
        try:
            snapshot = await self._control.status()
        except Unavailable:
            reporter.mark_disconnected()  # Do not report: a second timeout would outlast the scraper's own.
        else:
            for member in snapshot.members:
                reporter.aggregator.record_worker(member.id, member.role, snapshot.loads[member.id].counters)
            await reporter.report(with_counters=True)
        # Routers that are out of sync have different totals. A scraper that alternates between them would
        # read each dip as a counter reset, so leave the counters out: a gap does no harm.
        totals = reporter.aggregator.totals() if reporter.in_sync or self._settings.routers == 1 else None
        return Exposition(self._settings, self._metrics, totals, snapshot, reporter.routers()).text()


def _worker_status(member: Member, load: Load) -> WorkerStatus:
    return WorkerStatus(
        id=member.id,
        role=member.role,
        state=member.state,
        node=member.node,
        tp=len(member.pids),
        pids=member.pids,
        waiting=load.waiting,
        running=load.running,
        kv_pages_held=load.kv_pages_held,
        kv_pages_cached=load.kv_pages_cached,
        kv_pages_total=member.profile.kv_pages_total,
        device=member.profile.device,
        dtype=member.profile.compatibility.dtype,
        kernels=member.profile.kernels,
        kv_channels=load.kv_channels,
    )
