"""The control plane's gRPC service, around a `Registry`, an `Autoscaler` and `Rollouts`.

Everything runs on one event loop. One task sweeps out dead members, and another scales the pools and moves
rollouts on. Whatever waits on the orchestrator or on a model's files has a task of its own.
"""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Protocol

import grpc
from grpc.aio import ServicerContext as Context

from cluster import rpc
from cluster.autoscaling.autoscaler import Autoscaler
from cluster.control.registry import Registry
from cluster.control.rollout_runner import RolloutRunner
from cluster.control.rollouts import Rollouts
from cluster.control.routers import RouterRegistry
from cluster.errors import InvalidRequest, NotFound, SetupError, Unavailable
from cluster.members import pool_of
from cluster.tasks import repeat
from cluster.timeouts import HEARTBEAT_S, PLACING_S, SETTLING_S, SWEEP_S
from protos import control_pb2 as pb
from protos import control_pb2_grpc
from protos.admin_pb2 import (
    DrainRequest,
    DrainResponse,
    PoolStatus,
    RolloutRequest,
    RolloutStatus,
    ScaleRequest,
    ScalingDecision,
    StatusRequest,
)
from protos.worker_pb2 import InspectRequest
from protos.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

INSPECT_TIMEOUT_S = 0.5
# After this much silence, a member's port is probed, and the member is dropped if the port is closed.
SUSPECT_AFTER_S = 3 * HEARTBEAT_S


class Orchestrator(Protocol):
    """Whatever starts and stops the workers."""

    async def apply(self, record: pb.ScalingRecord) -> None:
        """Brings each pool to its target, and keeps the record for the next control plane."""

    async def why_unplaced(self, role: str) -> str:
        """Says why a worker of the pool has no place. Returns "" if the workers are merely slow to start."""

    async def lacks_room(self, role: str) -> bool:
        """Whether a worker of the pool waits for resources that no node has free."""

    async def check_model(self, settings_json: str) -> pb.ModelGeneration:
        """Pins a rollout's model. Raises `SetupError` if workers could not load it."""


@dataclass(frozen=True)
class Scaling:
    autoscaler: Autoscaler
    orchestrator: Orchestrator
    rollouts: Rollouts | None = None


class ControlPlane(control_pb2_grpc.ControlPlaneServicer):
    """Without `scaling`, it starts no workers, and only lists those that register."""

    address: str

    def __init__(self, scaling: Scaling | None = None) -> None:
        self._id = secrets.token_hex(6)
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
        self.routers = RouterRegistry(clock=lambda: self._awake_s)
        self._runner = None
        if scaling and scaling.rollouts:
            self._runner = RolloutRunner(
                scaling.rollouts,
                self._registry,
                self.routers,
                scaling.autoscaler.targets,
                lambda: self._awake_s,
            )

    async def start(self, host: str) -> None:
        control_pb2_grpc.add_ControlPlaneServicer_to_server(self, self._server)
        self.routers.attach(self._server)
        self.address = rpc.address(host, self._server.add_insecure_port(rpc.address(host, 0)))
        self._publish()
        await self._server.start()
        jobs = [self._sweep]
        if self._scaling:
            self._scaling.autoscaler.on_decision = self._count_decision
            jobs += [self._scale, self._explain_shortfalls]
        if self._scaling and self._runner:
            await self._apply(self._scaling)  # The next control plane must not pin the model again.
            jobs += [self._check_model, self._look_for_room]
        self._tasks = [asyncio.create_task(repeat(job, SWEEP_S, log)) for job in jobs]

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

    async def Register(self, member: pb.Member, context: Context) -> pb.RegisterResponse:
        try:
            state = self._registry.register(member, self._awake_s)
        except SetupError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        self._publish()
        return pb.RegisterResponse(state=state)

    async def Heartbeat(self, request: pb.HeartbeatRequest, context: Context) -> pb.HeartbeatResponse:
        try:
            member = self._registry.heartbeat(request.id, request.load, self._awake_s)
        except NotFound as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        self.routers.count_worker(request.id, pool_of(member), request.load.counters)
        return pb.HeartbeatResponse(state=member.state, role=member.role)

    async def Deregister(self, request: pb.DeregisterRequest, context: Context) -> pb.DeregisterResponse:
        self._registry.deregister(request)
        self._publish()
        return pb.DeregisterResponse()

    async def Watch(self, request: pb.WatchRequest, context: Context) -> AsyncIterator[pb.Membership]:
        await self._settled()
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

    async def Assign(self, member: pb.Member, context: Context) -> pb.Assignment:
        if self._runner is None:
            return pb.Assignment(serving=True)
        if self._runner.rollouts.status.number:  # The choice depends on the other workers and the routers.
            await self._settled()
        try:
            assignment = self._runner.assign(member)
        except (SetupError, Unavailable) as error:
            codes = grpc.StatusCode
            code = codes.UNAVAILABLE if isinstance(error, Unavailable) else codes.FAILED_PRECONDITION
            await context.abort(code, str(error))
            raise
        self._publish()
        return assignment

    async def Rollout(self, request: RolloutRequest, context: Context) -> RolloutStatus:
        try:
            if not (self._scaling and self._runner):
                raise InvalidRequest("nothing starts this cluster's workers, so it cannot roll out a model")
            self._runner.rollouts.request(request)
        except InvalidRequest as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            raise
        status = copy(self._runner.rollouts.status)
        await self._apply(self._scaling)
        return status

    async def Declare(self, request: pb.DeclareRequest, context: Context) -> pb.DeclareResponse:
        if self._scaling and self._runner:
            self._runner.rollouts.declare(request.settings_json)
            await self._apply(self._scaling)
        return pb.DeclareResponse()

    async def Status(self, request: StatusRequest, context: Context) -> pb.Snapshot:
        await asyncio.gather(*(self._inspect(m) for m in self._membership.members if m.address))
        snapshot = self._registry.snapshot()
        self._add_scaling(snapshot, with_demand=True)
        return snapshot

    def _add_scaling(self, view: pb.Membership | pb.Snapshot, *, with_demand: bool) -> None:
        if self._scaling:
            view.pools.extend(self._scaling.autoscaler.pools(with_demand=with_demand))
            view.decisions.extend(self._scaling.autoscaler.decisions)
        if self._runner:
            view.generations.CopyFrom(self._runner.rollouts.generations)
        ready = Counter(pool_of(member) for member in view.members if member.state == "ready")
        wanted = (view.generations.serving.id, view.generations.next.id)
        for pool in view.pools:
            if ready[pool.role] < pool.target_workers:
                causes = (self._registry.start_failures.get((pool.role, each)) for each in wanted)
                pool.start_failure = next(filter(None, causes), "")

    async def _inspect(self, member: pb.Member) -> None:
        if member.id not in self._channels:
            self._channels[member.id] = rpc.aio_channel(member.address)
        with suppress(grpc.RpcError):  # The load from its last heartbeat is shown instead.
            load = await WorkerStub(self._channels[member.id]).Inspect(
                InspectRequest(), timeout=INSPECT_TIMEOUT_S
            )
            self._registry.update_load(member.id, load)

    def _publish(self) -> None:
        membership = self._registry.membership()
        membership.control_plane_id = self._id
        self._add_scaling(membership, with_demand=False)
        if membership != self._membership:
            self._membership = membership
            self._changed.set()
            self._changed = asyncio.Event()

    async def _sweep(self) -> None:
        # Count sweeps instead of reading a clock. Otherwise a pause of this process, as when a laptop sleeps,
        # would make every member look silent.
        self._awake_s += SWEEP_S
        self._registry.expire(self._awake_s)
        suspects = self._registry.silent(SUSPECT_AFTER_S, self._awake_s)
        await asyncio.gather(*(self._drop_if_dead(m) for m in suspects if m.address))
        self._publish()
        for member_id in self._channels.keys() - {member.id for member in self._membership.members}:
            await self._channels.pop(member_id).close(INSPECT_TIMEOUT_S)

    async def _drop_if_dead(self, member: pb.Member) -> None:
        """A refused connection proves that the process has gone. A timeout does not, so the member stays."""
        try:
            async with asyncio.timeout(SWEEP_S / 5):
                _, writer = await asyncio.open_connection(
                    rpc.host_of(member.address), rpc.port_of(member.address)
                )
            writer.close()
        except ConnectionRefusedError:
            if member in self._registry.silent(SUSPECT_AFTER_S, self._awake_s):
                self._registry.deregister(
                    pb.DeregisterRequest(id=member.id, failure="its processes have gone")
                )
        except OSError:
            pass

    async def _scale(self) -> None:
        assert self._scaling
        await self._settled()
        self._scaling.autoscaler.observe(self._registry.worker_loads(), self.routers.pending_by_role())
        if self._runner:
            self._runner.step()
        serving = self._runner.rollouts.generations.serving.id if self._runner else ""
        self.routers.count_role_switches(
            self._scaling.autoscaler.switch_roles(self._registry.members(), serving)
        )
        await self._apply(self._scaling)

    async def _settled(self) -> None:
        await asyncio.sleep(self._settled_at - time.monotonic())

    async def _check_model(self) -> None:
        assert self._scaling and self._runner
        await self._settled()
        await self._runner.check(self._scaling.orchestrator.check_model)

    async def _look_for_room(self) -> None:
        assert self._scaling and self._runner
        await self._runner.look_for_room(self._scaling.orchestrator.lacks_room)

    async def _apply(self, scaling: Scaling) -> None:
        self._publish()
        async with self._applying:
            record = scaling.autoscaler.record()
            if scaling.rollouts:
                record.rollouts.CopyFrom(scaling.rollouts.record)
            if record != self._applied:
                await scaling.orchestrator.apply(record)
                self._applied = record

    def _count_decision(self, decision: ScalingDecision) -> None:
        if growth := decision.to_workers - decision.from_workers:
            self.routers.count_scaling(decision.role, "up" if growth > 0 else "down")

    async def _explain_shortfalls(self) -> None:
        assert self._scaling
        autoscaler, now = self._scaling.autoscaler, self._awake_s
        # A worker that is drained by hand keeps its place until it has left, so draining workers count too.
        listed = Counter(map(pool_of, self._membership.members))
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
