"""The real cluster, as the APIs' `Backend`."""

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
from router.metrics.peers import Peers
from router.metrics.requests import RequestMetrics


class ClusterBackend:
    def __init__(self, control: ControlClient, settings: Settings) -> None:
        self._control = control
        self._metrics = RequestMetrics()
        self._settings = settings
        self._peers = Peers(control.exchange, self._metrics, self._describe, self._hear_of_others)
        self._dispatcher = Dispatcher(GrpcSession, self._metrics, settings, on_pending=self._peers.hurry)
        self._tasks = [
            asyncio.create_task(control.watch(self._dispatcher.update)),
            asyncio.create_task(self._tick()),
            asyncio.create_task(self._peers.run()),
        ]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._dispatcher.close()

    async def leave(self) -> None:
        """Closes, and hands in what this router counted since its last report."""
        self.close()
        await self._peers.report(with_counters=True, leaving=True)

    def _describe(self) -> RouterState:
        dispatcher = self._dispatcher
        state = RouterState(unstarted=dispatcher.unstarted, pending=len(dispatcher.pending))
        for role, held in dispatcher.held().items():
            state.held[role].requests, state.held[role].prompt_tokens = held.requests, held.prompt_tokens
        return state

    def _hear_of_others(self, unstarted: int) -> None:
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
        self._peers.stir()
        self._dispatcher.check_room(background)

    def open(self, request: TokenRequest, leader: TokenStream | None = None) -> TokenStream:
        self._peers.stir()
        return self._dispatcher.open(request, leader)

    async def status(self) -> ClusterStatus:
        snapshot = await self._control.status()
        members = sorted(snapshot.members, key=lambda member: (member.role != "prefill", member.id))
        return ClusterStatus(
            model=self._settings.model_name,
            workers=[_worker_status(member, snapshot.loads[member.id]) for member in members],
            pools=snapshot.pools,
            decisions=snapshot.decisions,
            waiting_for_worker=sum(router.pending for router in self._peers.routers()),
        )

    async def drain(self, worker_id: str) -> None:
        await self._control.drain(worker_id)

    async def scale(self, role: str, size: str) -> PoolStatus:
        return await self._control.scale(role, size)

    async def metrics(self) -> bytes:
        peers, snapshot = self._peers, None
        try:
            snapshot = await self._control.status()
        except Unavailable:
            peers.go_on_alone()  # A second call that timed out would outlast a scraper's patience.
        else:
            for member in snapshot.members:
                peers.aggregator.record_worker(member.id, member.role, snapshot.loads[member.id].counters)
            await peers.report(with_counters=True)
        # Routers that are out of touch would disagree, and to a scraper that reaches now one and now another,
        # a dip is a reset. A gap does no harm.
        totals = peers.aggregator.totals() if peers.in_touch or self._settings.routers == 1 else None
        return Exposition(self._settings, self._metrics, totals, snapshot, peers.routers()).text()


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
    )
