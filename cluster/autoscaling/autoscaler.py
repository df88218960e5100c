"""Each pool's bounds and target over time, and the record of why they changed. It does no I/O."""

import logging
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cluster.autoscaling import policy
from cluster.autoscaling.roles import Needs, RoleAssigner
from cluster.autoscaling.throughput import ThroughputEstimator
from cluster.config.settings import Bounds, Settings, parse_bounds
from cluster.errors import InvalidRequest, SetupError
from protos.admin_pb2 import PoolStatus, ScalingDecision
from protos.control_pb2 import Member, ScalingRecord
from protos.routers_pb2 import PendingRequests

log = logging.getLogger(__name__)

DECISIONS_KEPT = 20
# The prompt tokens a second that a worker is assumed to compute, until its speed has been measured.
ASSUMED_CPU_SPEED = 500
ASSUMED_GPU_SPEED = 20_000


@dataclass
class _Pool:
    bounds: Bounds
    target: policy.PoolTarget
    demand: policy.Demand = policy.IDLE
    unplaced: tuple[int, str] = (0, "")


class Autoscaler:
    """`max_ranks` caps the ranks that new bounds may allow. It is for a CPU, where Ray sets no limit."""

    def __init__(
        self,
        settings: Settings,
        *,
        on_gpu: bool,
        max_ranks: int | None = None,
        record: ScalingRecord | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        record, now = record or ScalingRecord(), clock()
        self.decisions = deque(record.decisions, DECISIONS_KEPT)
        self.on_decision: Callable[[ScalingDecision], None] = lambda _: None
        self._settings, self._max_ranks, self._clock = settings, max_ranks, clock
        self._delays = policy.Delays(settings.scale_up_delay, settings.scale_down_delay)
        self._batch_slots, step_tokens = settings.step_size(on_gpu)
        self._estimator = ThroughputEstimator(
            step_tokens, step_tokens / (ASSUMED_GPU_SPEED if on_gpu else ASSUMED_CPU_SPEED), now
        )
        self._roles = RoleAssigner(settings.scale_up_delay)
        self._observed: policy.Observation | None = None
        self._has_served = False
        self._configured = dict(record.configured)
        self._pools: dict[str, _Pool] = {
            role: _Pool(bounds, policy.PoolTarget.at(bounds.least, now))
            for role, bounds in settings.bounds.items()
        }
        for pool in record.pools:
            self._pools[pool.role] = _Pool(
                Bounds(pool.min_workers, pool.max_workers), policy.PoolTarget.at(pool.target_workers, now)
            )

    def observe(
        self, workers: Mapping[str, policy.WorkerLoad], pending: Mapping[str, PendingRequests]
    ) -> None:
        now, estimator = self._clock(), self._estimator
        estimator.update(workers, now)
        self._observed = observed = policy.Observation(
            workers=list(workers.values()),
            pending=pending,
            batch_slots=self._batch_slots,
            prompt_speed=estimator.speed,
            prompt_throughput=estimator.throughput,
            active_roles=estimator.active_roles,
            prefilling_roles=estimator.prefilling_roles,
            local_prefill=self._settings.disaggregate == "auto",
        )
        for role, pool in self._pools.items():
            before, pool.demand = pool.target.size, policy.demand(role, observed)
            pool.target = policy.next_target(pool.target, pool.demand, pool.bounds, self._delays, now)
            if pool.target.size != before:
                self._record_decision(role, before, self._reason(pool, before))

    def switch_roles(self, members: Sequence[Member], serving: str) -> int:
        """Gives flexible members the roles that the latest observation asks for, and counts the switches.

        Until the cluster has served, its workers are only being dealt their first roles, which do not count.
        """
        if not (self._settings.workers and (observed := self._observed)):
            return 0
        self._has_served |= any(worker.load.counters.get("steps") for worker in observed.workers)
        needs = Needs(
            *policy.role_demands(observed),
            streams=sum(worker.load.generating for worker in observed.workers),
            has_served=self._has_served,
        )
        roles = self._roles.assign(members, serving, needs, self._clock())
        own = [member for member in members if (member.state, member.generation) == ("ready", serving)]
        before = sum(member.role == "prefill" for member in own)
        for member in members:
            member.role = roles.get(member.id, member.role)
        if not needs.has_served:
            return 0
        if (after := sum(member.role == "prefill" for member in own)) != before:
            switched = ", ".join(f"{each.id} to {each.role}" for each in own if each.id in roles)
            demands = f"prefill needs {needs.prefill:.1f} workers and decode {needs.decode:.1f}"
            self._record_decision("prefill", before, f"switched {switched}, as {demands}", after)
        return len(roles)

    def _reason(self, pool: _Pool, before: int) -> str:
        if before == 0:
            return "a request needs it"
        if pool.target.size > before:
            return pool.demand.reason
        lasted = f"for {self._delays.down_s:g} s"
        if pool.target.size == 0:
            return f"idle {lasted}"
        return f"{pool.target.size} would have coped {lasted}; now {pool.demand.reason}"

    def set_bounds(self, role: str, size: object, source: str) -> None:
        """Raises `InvalidRequest`."""
        bounds = self._checked_bounds(role, size)
        pool = self._pools[role]
        if bounds != pool.bounds:
            before, pool.bounds = pool.target.size, bounds
            if not bounds.least <= before <= bounds.most:
                pool.target = policy.next_target(
                    pool.target, pool.demand, bounds, self._delays, self._clock()
                )
            self._record_decision(role, before, f"{source} set its size to {size}")

    def _checked_bounds(self, role: str, size: object) -> Bounds:
        if role not in self._pools:
            raise InvalidRequest(
                f"no pool {role[:60]!r}; this cluster has {' and '.join(self._pools)}", "role"
            )
        try:
            bounds = parse_bounds(role, size[:60] if isinstance(size, str) else size)
        except SetupError as error:
            raise InvalidRequest(str(error).replace(f"--{role}", "the size", 1), "size") from None
        largest = {name: pool.bounds.most for name, pool in self._pools.items()} | {role: bounds.most}
        ranks = sum(most * self._settings.tp_of(name) for name, most in largest.items())
        if self._max_ranks and ranks > self._max_ranks:
            raise InvalidRequest(
                f"the pools could then reach {ranks} ranks; this machine's CPU may run {self._max_ranks}",
                "size",
            )
        return bounds

    def configure(self, sizes: object) -> None:
        """Takes a mapping of pool to size, and applies only the sizes that have changed.

        Serve gives the mapping again to every new control plane, and that must not undo a later `set_bounds`.
        """
        if not isinstance(sizes, Mapping):
            self._refuse("", 'it must hold lines such as `decode: "1:4"`')
            return
        for role, size in sizes.items():
            if self._configured.get(role) == repr(size):
                continue
            try:
                if isinstance(size, int) and size >= 60:
                    raise InvalidRequest(
                        f"put the size in quotes: YAML reads a bare 1:4 as 64, and {size} came"
                    )
                self.set_bounds(role, size, "user_config")
            except InvalidRequest as error:
                self._refuse(role, str(error))
        self._configured = {role: repr(size) for role, size in sizes.items()}

    def _refuse(self, role: str, why: str) -> None:
        """Records the refusal as a decision. Raising would make Serve restart the control plane for ever."""
        role = role if role in self._pools else next(iter(self._pools))
        self._record_decision(role, self._pools[role].target.size, f"user_config was refused: {why}")

    def set_unplaced(self, role: str, count: int, reason: str) -> None:
        pool = self._pools[role]
        if count and (count, reason) != pool.unplaced:
            log.warning("%d %s worker(s) not placed: %s", count, role, reason)
        pool.unplaced = (count, reason if count else "")

    def _record_decision(self, role: str, before: int, reason: str, after: int | None = None) -> None:
        decision = ScalingDecision(
            number=self.decisions[-1].number + 1 if self.decisions else 1,
            unix_time=time.time(),
            role=role,
            from_workers=before,
            to_workers=self._pools[role].target.size if after is None else after,
            reason=reason,
        )
        self.decisions.append(decision)
        log.info("%s", describe(decision))
        self.on_decision(decision)

    def targets(self) -> dict[str, int]:
        return {role: pool.target.size for role, pool in self._pools.items()}

    def pools(self, *, with_demand: bool = True) -> list[PoolStatus]:
        return [
            PoolStatus(
                role=role,
                min_workers=pool.bounds.least,
                max_workers=pool.bounds.most,
                target_workers=pool.target.size,
                unplaced_workers=pool.unplaced[0],
                unplaced_reason=pool.unplaced[1],
                demand=round(pool.demand.workers, 2) if with_demand else 0,
            )
            for role, pool in self._pools.items()
        ]

    def record(self) -> ScalingRecord:
        return ScalingRecord(
            pools=self.pools(with_demand=False), decisions=self.decisions, configured=self._configured
        )


def replicas_in(record: ScalingRecord) -> dict[str, int]:
    """How many workers the orchestrator should keep in each pool."""
    replicas = {pool.role: pool.target_workers for pool in record.pools}
    for role, pool in record.rollouts.pools.items():
        if held := pool.least_replicas:
            replicas[role] = held if pool.cramped else max(held, replicas[role])
    return replicas


def describe(decision: ScalingDecision) -> str:
    before, after = decision.from_workers, decision.to_workers
    verb = "grows" if after > before else "shrinks"
    change = f"stays at {after}" if after == before else f"{verb} from {before} to {after}"
    return f"{decision.role} {change}: {decision.reason}"
