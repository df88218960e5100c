"""The control plane's gRPC service, around a `Registry`."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import grpc
from grpc.aio import ServicerContext as Context

from cluster import rpc
from cluster.control.registry import HEARTBEAT_S, Registry
from cluster.errors import NotFound, SetupError
from protos import control_pb2 as pb
from protos import control_pb2_grpc
from protos.admin_pb2 import DrainRequest, DrainResponse, StatusRequest
from protos.worker_pb2 import InspectRequest
from protos.worker_pb2_grpc import WorkerStub

# After a restart the registry is empty, which must not look to routers as if every worker had left.
SETTLING_S = 4 * HEARTBEAT_S
INSPECT_TIMEOUT_S = 0.5
SWEEP_S = 1.0


class ControlPlane(control_pb2_grpc.ControlPlaneServicer):
    address: str

    def __init__(self) -> None:
        self._registry = Registry()
        self._membership = pb.Membership()
        self._changed = asyncio.Event()
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._server = grpc.aio.server(options=rpc.SERVER_OPTIONS)
        self._settled_at = time.monotonic() + SETTLING_S
        self._awake_s = 0.0

    async def start(self, host: str) -> None:
        control_pb2_grpc.add_ControlPlaneServicer_to_server(self, self._server)
        self.address = rpc.address(host, self._server.add_insecure_port(rpc.address(host, 0)))
        await self._server.start()
        self._sweeper = asyncio.create_task(self._sweep())

    async def stop(self) -> None:
        self._sweeper.cancel()
        await self._server.stop(None)
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    async def emptied(self) -> None:
        while self._membership.members:
            await self._changed.wait()

    async def Register(self, member: pb.Member, context: Context) -> pb.Standing:
        try:
            state = self._registry.register(member, self._awake_s)
        except SetupError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        self._publish()
        return pb.Standing(state=state)

    async def Heartbeat(self, pulse: pb.Pulse, context: Context) -> pb.Standing:
        try:
            state = self._registry.heartbeat(pulse.id, pulse.load, self._awake_s)
        except NotFound as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        return pb.Standing(state=state)

    async def Leave(self, farewell: pb.Farewell, context: Context) -> pb.Acknowledgement:
        self._registry.leave(farewell)
        self._publish()
        return pb.Acknowledgement()

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.Membership]:
        await asyncio.sleep(self._settled_at - time.monotonic())
        while True:
            changed = self._changed
            yield self._membership
            await changed.wait()

    async def Drain(self, request: DrainRequest, context: Context) -> DrainResponse:
        try:
            self._registry.drain(request.worker_id)
        except NotFound as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        self._publish()
        return DrainResponse()

    async def Status(self, request: StatusRequest, context: Context) -> pb.Snapshot:
        await asyncio.gather(*(self._inspect(m) for m in self._membership.members if m.rank_addresses))
        return self._registry.snapshot()

    async def _inspect(self, member: pb.Member) -> None:
        if member.id not in self._channels:
            self._channels[member.id] = grpc.aio.insecure_channel(
                member.rank_addresses[0], rpc.CHANNEL_OPTIONS
            )
        with suppress(grpc.RpcError):  # Its last heartbeat stands.
            load = await WorkerStub(self._channels[member.id]).Inspect(
                InspectRequest(), timeout=INSPECT_TIMEOUT_S
            )
            self._registry.update_load(member.id, load)

    def _publish(self) -> None:
        if (membership := self._registry.membership()) != self._membership:
            self._membership = membership
            self._changed.set()
            self._changed = asyncio.Event()

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_S)
            # Time in which this process did not run, as when a laptop sleeps, is nobody's silence.
            self._awake_s += SWEEP_S
            self._registry.expire(self._awake_s)
            self._publish()
            for member_id in self._channels.keys() - {member.id for member in self._membership.members}:
                await self._channels.pop(member_id).close(INSPECT_TIMEOUT_S)
