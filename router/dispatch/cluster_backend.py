"""The real cluster, as the APIs' `Backend`."""

import asyncio

from cluster.control.client import ControlClient
from cluster.errors import Unavailable
from cluster.requests import TokenRequest
from cluster.settings import Settings
from protos.admin_pb2 import ClusterStatus, WorkerStatus
from protos.control_pb2 import Member, Snapshot
from protos.worker_pb2 import Load
from router.backend import TokenStream
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.session import GrpcSession
from router.metrics import RequestMetrics


class ClusterBackend:
    def __init__(self, control: ControlClient, settings: Settings) -> None:
        self._control = control
        self._model_name = settings.model_name
        self._metrics = RequestMetrics()
        self._dispatcher = Dispatcher(GrpcSession, self._metrics, settings.max_queue)
        self._tasks = [
            asyncio.create_task(control.watch(self._dispatcher.update)),
            asyncio.create_task(self._tick()),
        ]

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._dispatcher.close()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._dispatcher.tick()

    def ready(self) -> bool:
        return self._dispatcher.fleet.can_serve()

    def kv_token_limit(self) -> int | None:
        return self._dispatcher.kv_token_limit

    def open(self, request: TokenRequest) -> TokenStream:
        return self._dispatcher.open(request)

    async def status(self) -> ClusterStatus:
        snapshot = await self._control.status()
        members = sorted(snapshot.members, key=lambda member: (member.role != "prefill", member.id))
        return ClusterStatus(
            model=self._model_name,
            workers=[_worker_status(member, snapshot.loads[member.id]) for member in members],
            waiting_for_worker=len(self._dispatcher.parked),
        )

    async def drain(self, worker_id: str) -> None:
        await self._control.drain(worker_id)

    async def metrics(self) -> bytes:
        try:
            snapshot = await self._control.status()
        except Unavailable:
            snapshot = Snapshot()  # The router's own metrics are still worth having.
        return self._metrics.exposition(snapshot, len(self._dispatcher.parked))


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
        kv_pages_total=member.profile.kv_pages_total,
        device=member.profile.device,
        dtype=member.profile.compatibility.dtype,
        kernels=member.profile.kernels,
    )
