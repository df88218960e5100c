"""Connects `Rollouts` to the registry, and does the slow things that a rollout waits for."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from cluster.control.registry import Registry
from cluster.control.replacement import PoolView
from cluster.control.rollouts import ClusterView, Rollouts
from cluster.control.routers import RouterRegistry
from cluster.errors import BatonError, SetupError
from cluster.members import pool_of
from cluster.timeouts import PLACING_S
from protos.control_pb2 import Assignment, Member, ModelGeneration

log = logging.getLogger(__name__)

# Takes model settings as JSON. It raises `SetupError` if workers could not load the model.
CheckModel = Callable[[str], Awaitable[ModelGeneration]]


class RolloutRunner:
    """`sizes` gives the autoscaler's target for each pool."""

    def __init__(
        self,
        rollouts: Rollouts,
        registry: Registry,
        routers: RouterRegistry,
        sizes: Callable[[], dict[str, int]],
        clock: Callable[[], float],
    ) -> None:
        self.rollouts = rollouts
        self._registry, self._routers, self._sizes, self._clock = registry, routers, sizes, clock
        self._unplaced_since: dict[str, float] = {}
        registry.on_failed_start = rollouts.worker_failed_to_start
        registry.on_started = rollouts.worker_started

    def assign(self, member: Member) -> Assignment:
        """Lists the worker at once, so that the next one to ask finds this place taken."""
        if (pool := pool_of(member)) not in self._sizes():
            raise SetupError(f"{member.id} cannot join: this cluster has no {pool} pool")
        assignment = self.rollouts.assign(pool, self._view(without=member.id))
        member.generation = assignment.generation.id
        self._registry.register(member, self._clock())
        return assignment

    def step(self) -> None:
        for member in self.rollouts.step(self._view()):
            self._registry.drain(member.id)

    async def check(self, check_model: CheckModel) -> None:
        """Checks the model that was last asked for. A later request does not wait for an earlier check."""
        rollouts, number = self.rollouts, self.rollouts.status.number
        if not rollouts.record.checking_json:
            return
        checking = asyncio.ensure_future(check_model(rollouts.record.checking_json))
        try:
            while not checking.done() and rollouts.status.number == number:
                await asyncio.wait([checking], timeout=PLACING_S / 4)
            if rollouts.status.number == number:
                rollouts.checked(checking.result(), self._view())
        except BatonError as error:
            rollouts.fail(str(error))
        except Exception as error:
            log.exception("checking the model failed")
            rollouts.fail(f"checking it gave {type(error).__name__}: {error}")
        finally:
            checking.cancel()

    async def look_for_room(self, lacks_room: Callable[[str], Awaitable[bool]]) -> None:
        now, waiting = self._clock(), self.rollouts.awaiting_a_place(self._view())
        self._unplaced_since = {role: self._unplaced_since.get(role, now) for role in waiting}
        overdue = [role for role, since in self._unplaced_since.items() if now - since >= PLACING_S]
        # All are asked first, or one pool's extra worker could take the place that another pool frees.
        for role in [role for role in overdue if await lacks_room(role)]:
            del self._unplaced_since[role]
            if role in self.rollouts.awaiting_a_place(view := self._view()):
                self.rollouts.found_no_room(role, view)

    def _view(self, without: str = "") -> ClusterView:
        snapshot = self._registry.snapshot()
        busy = {member_id for member_id, load in snapshot.loads.items() if load.waiting or load.running}
        pools = {
            role: PoolView(
                size, [m for m in snapshot.members if pool_of(m) == role and m.id != without], busy
            )
            for role, size in self._sizes().items()
        }
        return ClusterView(pools, self._routers.models(), self._clock())
