"""The workers of a simulated cluster: where each runs, and how the autoscaler starts and stops them."""

import itertools
from collections import Counter
from collections.abc import Callable

from cluster.autoscaling.autoscaler import Autoscaler
from cluster.autoscaling.policy import WorkerLoad
from cluster.config.settings import PAGE_SIZE, PoolName, Settings
from cluster.errors import SetupError
from cluster.members import new_member, pool_of
from cluster.model.memory import limits_of
from cluster.timeouts import LEAVING_GRACE_S
from loadgen.simulation.clock import VirtualClock
from loadgen.simulation.cost.model import CostModel
from loadgen.simulation.wire import Port
from loadgen.simulation.worker import SimulatedWorker
from protos.control_pb2 import Member, Membership
from protos.rank_pb2 import Send
from protos.routers_pb2 import PendingRequests
from workers.engine.sizes import build_proposer, build_scheduler, capacity_profile, scheduler_limits
from workers.process.supervisor import IDLE_READINGS_TO_LEAVE
from workers.scheduling.limits import SchedulerLimits
from workers.speculation.drafted import DraftProposer


class Pools:
    """Does the part of Ray Serve and the control plane. Each pool begins ready, at its minimum."""

    def __init__(
        self,
        settings: Settings,
        cost: CostModel,
        clock: VirtualClock,
        startup_s: float,
        publish: Callable[[Membership], None],
        worker_type: type[SimulatedWorker],
        acceptance: float,
    ) -> None:
        if settings.has_tiers:
            raise SetupError("the simulator has no cache tiers, so leave out --kv-host-gib and --kv-disk")
        self.workers: dict[str, SimulatedWorker] = {}  # By id. Those that have left stay, with `left_at` set.
        self._settings, self._clock, self._startup_s, self._publish = settings, clock, startup_s, publish
        self._costs = {role: cost.worker(settings.tp_of(role)) for role in settings.bounds}
        self._on_gpu = next(iter(self._costs.values())).on_gpu
        self._gpus_per_node = cost.hardware.gpus_per_node
        self.limits = {role: self._limits_of(role, cost) for role in settings.bounds}
        self.autoscaler = Autoscaler(settings, on_gpu=self._on_gpu, clock=clock)
        self._members: list[Member] = []  # Oldest first, whatever their state.
        self._worker_type, self._acceptance = worker_type, acceptance
        self.role_switches = 0
        self._restarts = 0  # Of the control plane.
        self._unheard: set[str] = set()  # The members that it has yet to hear from.
        self._draining_since: dict[str, float] = {}
        self._idle_readings: Counter[str] = Counter()
        self._numbers = {role: itertools.count(1) for role in settings.bounds}

    def start(self) -> None:
        bounds = self._settings.bounds
        for role in sorted(bounds, key=self._settings.tp_of, reverse=True):  # Large workers pack best first.
            for _ in range(bounds[role].least):
                self._load(role, self._add(role))
        if self._settings.workers:
            self.scale({})
        self._announce()

    @property
    def present(self) -> list[SimulatedWorker]:
        return [worker for worker in self.workers.values() if worker.left_at is None]

    def scale(self, pending: dict[str, PendingRequests]) -> None:
        """Shows the autoscaler the load, and brings each pool to its target. The newest leave first."""
        loads = {
            worker.member.id: WorkerLoad(worker.member.role, worker.member.profile, worker.engine.load())
            for worker in self.present
        }
        self.autoscaler.observe(loads, pending)
        before = self._membership()
        for member_id, since in list(self._draining_since.items()):
            if member_id not in loads:  # It has died, and is about to be unlisted.
                continue
            load = loads[member_id].load
            busy = load.waiting or load.running or load.open_transfers
            readings = self._idle_readings[member_id] = 0 if busy else self._idle_readings[member_id] + 1
            if readings >= IDLE_READINGS_TO_LEAVE or self._clock.now - since >= LEAVING_GRACE_S:
                self._remove(self.workers[member_id])
        for role, pool in zip(self._settings.bounds, self.autoscaler.pools(), strict=True):
            staying = [each for each in self._members if pool_of(each) == role and each.state != "draining"]
            for _ in range(pool.target_workers - len(staying)):
                self._clock.after(self._startup_s, self._finish_starting, role, self._add(role))
            for member in staying[pool.target_workers :]:
                if member.state == "starting":
                    self._members.remove(member)
                else:
                    member.state, self._draining_since[member.id] = "draining", self._clock.now
        self.role_switches += self.autoscaler.switch_roles(self._members, "")
        if self._membership() != before:
            self._announce()

    def drain(self, member: Member) -> None:
        member.state = "draining"
        self._draining_since.setdefault(member.id, self._clock.now)
        self._announce()

    def unlist(self, worker: SimulatedWorker) -> None:
        self._remove(worker)
        self._announce()

    def restart_control_plane(self, unheard: set[str]) -> None:
        self._restarts += 1
        self._unheard = unheard
        self._announce()

    def hear_from(self, member_id: str) -> None:
        self._unheard.discard(member_id)
        self._announce()

    def _limits_of(self, role: PoolName, cost: CostModel) -> SchedulerLimits:
        settings, worker, tp = self._settings, self._costs[role], self._settings.tp_of(role)
        if not (tokens := worker.kv_tokens(settings, role)):
            remedy = "lower --kv-tokens" if settings.kv_tokens else "raise --tp, or try --quantization fp8"
            raise SetupError(f"the model and its KV cache do not fit a {role} worker at TP {tp}: {remedy}")
        return scheduler_limits(
            settings,
            role,
            limits_of(settings, role, cost.shape.spec, gpu=self._on_gpu),
            worker.cache,
            on_gpu=self._on_gpu,
            page_count=tokens // PAGE_SIZE,
        )

    def _add(self, role: PoolName) -> Member:
        """Places a worker on the first node with room for all of its ranks. CPU workers share one node."""
        used: Counter[str] = Counter()
        for member in self._members if self._on_gpu else ():
            used[member.node] += self._settings.tp_of(member.role)
        nodes = (f"node-{number}" for number in itertools.count(1))
        most = max(0, self._gpus_per_node - self._settings.tp_of(role))
        node = next(node for node in nodes if used[node] <= most)
        number = next(self._numbers[role])  # Flexible workers' ids must sort by age.
        member = new_member(
            role, node, f"worker-{number:04}" if self._settings.workers else f"{role}-{number}"
        )
        self._members.append(member)
        return member

    def _finish_starting(self, role: PoolName, member: Member) -> None:
        if member in self._members:
            self._load(role, member)
            self._announce()

    def _load(self, role: PoolName, member: Member) -> None:
        member.state = "ready"
        member.address = member.id
        member.profile.CopyFrom(capacity_profile(self.limits[role]))
        member.profile.device = "cuda" if self._on_gpu else "cpu"
        # There is no text to match, so every proposer learns of its acceptance as a draft model's does.
        real = build_proposer(self._settings, self.limits[role])
        proposer = DraftProposer(drafts=real.drafts) if real and self._acceptance else None
        scheduler = build_scheduler(self._settings, self.limits[role], proposer)
        self.workers[member.id] = self._worker_type(
            member, scheduler, self._costs[role], self._clock, self._send, self._acceptance
        )

    def _remove(self, worker: SimulatedWorker) -> None:
        worker.end()
        self._members.remove(worker.member)
        self._draining_since.pop(worker.member.id, None)

    def _send(self, source: Port, send: Send) -> None:
        self.workers[send.destination.worker_id].port.offer(source, send)

    def _membership(self) -> Membership:
        return Membership(
            members=[member for member in self._members if member.id not in self._unheard],
            pools=self.autoscaler.pools(with_demand=False),
            control_plane_id=str(self._restarts),
        )

    def _announce(self) -> None:
        self._publish(self._membership())
