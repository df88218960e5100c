"""The control plane's gRPC service, around a `Registry` and an `Autoscaler`.

Everything runs on one event loop. One task sweeps out dead members, and another scales the pools.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import grpc
from grpc.aio import ServicerContext as Context

from cluster import rpc
from cluster.autoscaling.autoscaler import Autoscaler
from cluster.control.registry import Registry
from cluster.control.routers import RouterBoard
from cluster.errors import InvalidRequest, NotFound, SetupError
from cluster.timeouts import HEARTBEAT_S, PLACING_S, SETTLING_S, SWEEP_S
from protos import control_pb2 as pb
from protos import control_pb2_grpc
from protos.admin_pb2 import (
    DrainRequest,
    DrainResponse,
    PoolStatus,
    ScaleRequest,
    ScalingDecision,
    StatusRequest,
)
from protos.worker_pb2 import InspectRequest
from protos.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

INSPECT_TIMEOUT_S = 0.5
# After this much silence, a member whose port is closed is known to be dead.
SUSPECT_AFTER_S = 3 * HEARTBEAT_S


class Orchestrator(Protocol):
    """Whatever starts and stops the workers."""

    async def apply(self, record: pb.ScalingRecord) -> None:
        """Brings each pool to its target, and keeps the record for the next control plane."""

    async def why_unplaced(self, role: str) -> str:
        """Empty if every worker of the pool has a place, and is merely slow to appear."""


@dataclass(frozen=True)
class Scaling:
    autoscaler: Autoscaler
    orchestrator: Orchestrator


class ControlPlane(control_pb2_grpc.ControlPlaneServicer):
    """Without `scaling`, the workers are whichever register."""

    address: str

    def __init__(self, scaling: Scaling | None = None) -> None:
        self._registry = Registry()
        self._scaling = scaling
        self._applied = pb.ScalingRecord()
        self._applying = asyncio.Lock()
        self._membership = pb.Membership()
        self._changed = asyncio.Event()
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._server = rpc.aio_server()
        self._settled_at = time.monotonic() + SETTLING_S
        self._awake_s = 0.0
        self._short_since: dict[str, float] = {}
        self.routers = RouterBoard(clock=lambda: self._awake_s)

    async def start(self, host: str) -> None:
        control_pb2_grpc.add_ControlPlaneServicer_to_server(self, self._server)
        self.routers.attach(self._server)
        self.address = rpc.address(host, self._server.add_insecure_port(rpc.address(host, 0)))
        self._publish()
        await self._server.start()
        chores = [self._sweep]
        if self._scaling:
            self._scaling.autoscaler.on_decision = self._count
            chores += [self._scale, self._explain_shortfalls]
        self._tasks = [asyncio.create_task(_repeat(chore)) for chore in chores]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await self._server.stop(None)
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    async def emptied(self) -> None:
        while self._membership.members:
            await self._changed.wait()

    async def configure(self, sizes: object) -> None:
        if self._scaling:
            self._scaling.autoscaler.configure(sizes)
            await self._apply(self._scaling)

    async def Register(self, member: pb.Member, context: Context) -> pb.HeartbeatResponse:
        try:
            state = self._registry.register(member, self._awake_s)
        except SetupError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        self._publish()
        return pb.HeartbeatResponse(state=state)

    async def Heartbeat(self, pulse: pb.HeartbeatRequest, context: Context) -> pb.HeartbeatResponse:
        try:
            state = self._registry.heartbeat(pulse.id, pulse.load, self._awake_s)
        except NotFound as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        self.routers.count_worker(pulse.id, self._registry.role_of(pulse.id), pulse.load.counters)
        return pb.HeartbeatResponse(state=state)

    async def Deregister(self, farewell: pb.DeregisterRequest, context: Context) -> pb.Acknowledgement:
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

    async def Scale(self, request: ScaleRequest, context: Context) -> PoolStatus:
        try:
            if self._scaling is None:
                raise InvalidRequest("nothing scales this cluster")
            self._scaling.autoscaler.set_bounds(request.role, request.size, "`baton scale`")
        except InvalidRequest as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            raise
        await self._apply(self._scaling)
        return next(pool for pool in self._scaling.autoscaler.pools() if pool.role == request.role)

    async def Status(self, request: StatusRequest, context: Context) -> pb.Snapshot:
        await asyncio.gather(*(self._inspect(m) for m in self._membership.members if m.rank_addresses))
        snapshot = self._registry.snapshot()
        if self._scaling:
            snapshot.pools.extend(self._scaling.autoscaler.pools())
            snapshot.decisions.extend(self._scaling.autoscaler.decisions)
        return snapshot

    async def _inspect(self, member: pb.Member) -> None:
        if member.id not in self._channels:
            self._channels[member.id] = rpc.aio_channel(member.rank_addresses[0])
        with suppress(grpc.RpcError):  # Its last heartbeat stands.
            load = await WorkerStub(self._channels[member.id]).Inspect(
                InspectRequest(), timeout=INSPECT_TIMEOUT_S
            )
            self._registry.update_load(member.id, load)

    def _publish(self) -> None:
        membership = self._registry.membership()
        if self._scaling:
            membership.pools.extend(self._scaling.autoscaler.pools(with_demand=False))
            membership.decisions.extend(self._scaling.autoscaler.decisions)
        if membership != self._membership:
            self._membership = membership
            self._changed.set()
            self._changed = asyncio.Event()

    async def _sweep(self) -> None:
        # Time in which this process did not run, as when a laptop sleeps, is nobody's silence.
        self._awake_s += SWEEP_S
        self._registry.expire(self._awake_s)
        suspects = self._registry.silent(SUSPECT_AFTER_S, self._awake_s)
        await asyncio.gather(*(self._drop_if_dead(m) for m in suspects if m.rank_addresses))
        self._publish()
        for member_id in self._channels.keys() - {member.id for member in self._membership.members}:
            await self._channels.pop(member_id).close(INSPECT_TIMEOUT_S)

    async def _drop_if_dead(self, member: pb.Member) -> None:
        """A refusal proves that the process has gone. No answer proves nothing."""
        address = member.rank_addresses[0]
        try:
            async with asyncio.timeout(SWEEP_S / 5):
                _, writer = await asyncio.open_connection(rpc.host_of(address), address.rpartition(":")[2])
            writer.close()
        except ConnectionRefusedError:
            if member in self._registry.silent(SUSPECT_AFTER_S, self._awake_s):
                self._registry.leave(pb.DeregisterRequest(id=member.id, failure="its processes have gone"))
        except OSError:
            pass

    async def _scale(self) -> None:
        assert self._scaling
        await asyncio.sleep(self._settled_at - time.monotonic())
        self._scaling.autoscaler.observe(self._registry.readings(), self.routers.held())
        await self._apply(self._scaling)

    async def _apply(self, scaling: Scaling) -> None:
        self._publish()
        async with self._applying:
            if (record := scaling.autoscaler.record()) != self._applied:
                await scaling.orchestrator.apply(record)
                self._applied = record

    def _count(self, decision: ScalingDecision) -> None:
        if growth := decision.to_workers - decision.from_workers:
            self.routers.count_scaling(decision.role, "up" if growth > 0 else "down")

    async def _explain_shortfalls(self) -> None:
        assert self._scaling
        autoscaler, now = self._scaling.autoscaler, self._awake_s
        # One that is drained by hand keeps its place until it has left.
        listed = Counter(member.role for member in self._membership.members)
        for pool in autoscaler.pools():
            missing = pool.target_workers - listed[pool.role]
            if missing <= 0:
                self._short_since.pop(pool.role, None)
                autoscaler.set_unplaced(pool.role, 0, "")
            elif now - self._short_since.setdefault(pool.role, now) >= PLACING_S:
                self._short_since[pool.role] = now
                reason = await self._scaling.orchestrator.why_unplaced(pool.role)
                autoscaler.set_unplaced(pool.role, missing if reason else 0, reason)
            elif missing < pool.unplaced_workers:
                autoscaler.set_unplaced(pool.role, missing, pool.unplaced_reason)


async def _repeat(chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(SWEEP_S)
        try:
            await chore()
        except Exception:
            log.exception("%s failed, and will be tried again", chore.__name__)
