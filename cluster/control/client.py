"""The control plane's client, which follows it across restarts."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import grpc

from cluster import rpc
from cluster.errors import InvalidRequest, NotFound, SetupError, Unavailable
from protos import control_pb2 as pb
from protos.admin_pb2 import (
    DrainRequest,
    PoolStatus,
    RolloutRequest,
    RolloutStatus,
    ScaleRequest,
    StatusRequest,
)
from protos.control_pb2_grpc import ControlPlaneStub
from protos.routers_pb2 import RouterReply, RouterReport
from protos.routers_pb2_grpc import RoutersStub
from protos.worker_pb2 import Load

CALL_TIMEOUT_S = 5.0
RETRY_S = 0.5
_REFUSALS = {
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.INVALID_ARGUMENT: InvalidRequest,
    grpc.StatusCode.FAILED_PRECONDITION: SetupError,
    grpc.StatusCode.UNAUTHENTICATED: SetupError,
}


class _Stub(ControlPlaneStub, RoutersStub):
    def __init__(self, channel: grpc.aio.Channel) -> None:
        ControlPlaneStub.__init__(self, channel)
        RoutersStub.__init__(self, channel)


class ControlClient:
    """Calls raise `Unavailable` while the control plane is away. It may come back on another port, so
    `locate` is asked for its address again after each failure."""

    def __init__(self, locate: Callable[[], Awaitable[str]]) -> None:
        self._locate = locate
        self._stub: _Stub | None = None

    async def register(self, member: pb.Member) -> str:
        """Returns the state in which the member is listed."""
        async with self._connection() as stub:
            return (await stub.Register(member, timeout=CALL_TIMEOUT_S)).state

    async def heartbeat(self, member_id: str, load: Load | None) -> pb.HeartbeatResponse:
        request = pb.HeartbeatRequest(id=member_id, load=load)
        async with self._connection() as stub:
            return await stub.Heartbeat(request, timeout=CALL_TIMEOUT_S)

    async def deregister(self, member_id: str, failure: str) -> None:
        async with self._connection() as stub:
            await stub.Deregister(pb.DeregisterRequest(id=member_id, failure=failure), timeout=CALL_TIMEOUT_S)

    async def drain(self, member_id: str) -> None:
        async with self._connection() as stub:
            await stub.Drain(DrainRequest(worker_id=member_id), timeout=CALL_TIMEOUT_S)

    async def scale(self, role: str, size: str) -> PoolStatus:
        async with self._connection() as stub:
            return await stub.Scale(ScaleRequest(role=role, size=size), timeout=CALL_TIMEOUT_S)

    async def assign(self, member: pb.Member) -> pb.Assignment:
        async with self._connection() as stub:
            return await stub.Assign(member, timeout=CALL_TIMEOUT_S)

    async def rollout(self, request: RolloutRequest) -> RolloutStatus:
        async with self._connection() as stub:
            return await stub.Rollout(request, timeout=CALL_TIMEOUT_S)

    async def declare(self, settings_json: str) -> None:
        async with self._connection() as stub:
            await stub.Declare(pb.DeclareRequest(settings_json=settings_json), timeout=CALL_TIMEOUT_S)

    async def exchange(self, report: RouterReport) -> RouterReply:
        async with self._connection() as stub:
            return await stub.Exchange(report, timeout=CALL_TIMEOUT_S)

    async def status(self) -> pb.Snapshot:
        async with self._connection() as stub:
            return await stub.Status(StatusRequest(), timeout=CALL_TIMEOUT_S)

    async def watch(self, on_change: Callable[[pb.Membership], None]) -> None:
        """Runs until cancelled, across restarts of the control plane."""
        while True:
            with suppress(Unavailable):
                async with self._connection() as stub:
                    async for membership in stub.Watch(pb.WatchRequest()):
                        on_change(membership)
            await asyncio.sleep(RETRY_S)

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[_Stub]:
        try:
            if self._stub is None:
                address = await asyncio.wait_for(self._locate(), CALL_TIMEOUT_S)
                self._stub = _Stub(rpc.aio_channel(address))
            yield self._stub
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            if isinstance(error, grpc.aio.AioRpcError) and error.code() in _REFUSALS:
                raise _REFUSALS[error.code()](error.details() or "") from None
            self._stub = None
            raise Unavailable("the control plane is not answering") from None
