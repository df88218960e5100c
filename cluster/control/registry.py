"""The cluster's members and their latest load. The registry does no I/O and takes the time as an argument."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.autoscaling.policy import WorkerLoad
from cluster.errors import NotFound, SetupError
from cluster.members import pool_of
from cluster.timeouts import SILENCE_LIMIT_S
from protos.control_pb2 import Compatibility, DeregisterRequest, Member, Membership, Snapshot
from protos.worker_pb2 import Load

FAILURES_KEPT = 16


@dataclass
class _Entry:
    member: Member
    heard_at: float
    load: Load = field(default_factory=Load)


class Registry:
    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}
        self._failures: deque[DeregisterRequest] = deque(maxlen=FAILURES_KEPT)
        # By pool and generation, until such a worker has started.
        self.start_failures: dict[tuple[str, str], str] = {}
        self.on_failed_start: Callable[[Member, str], None] = lambda *_: None
        self.on_started: Callable[[Member], None] = lambda _: None

    def register(self, member: Member, now: float) -> str:
        """Returns the member's state. A drain or a switch of role outlasts a later registration."""
        for entry in self._entries.values():
            loaded = member.HasField("profile") and entry.member.HasField("profile")
            if loaded and member.generation == entry.member.generation:
                _check_compatible(member, entry.member)
        entry = self._entries.setdefault(member.id, _Entry(member, now))
        # A worker is listed before it has processes, while it fetches its model.
        has_processes = entry.member.pids or entry.member.HasField("profile")
        if entry.member.node != member.node or (has_processes and entry.member.pids != member.pids):
            raise SetupError(f"{member.id} cannot join: a worker on {entry.member.node} has the same id")
        if member.flexible:
            member.role = entry.member.role
        if entry.member.state == "draining":
            member.state = "draining"
        if (entry.member.state, member.state) == ("starting", "ready"):
            self.start_failures.pop((pool_of(member), member.generation), None)
            self.on_started(member)
        entry.member, entry.heard_at = member, now
        return member.state

    def heartbeat(self, member_id: str, load: Load, now: float) -> Member:
        entry = self._entry(member_id)
        entry.heard_at = now
        self.update_load(member_id, load)
        return entry.member

    def update_load(self, member_id: str, load: Load) -> None:
        """A heartbeat and an inspection may arrive out of order, so each counter keeps its highest value."""
        if entry := self._entries.get(member_id):
            for name, value in entry.load.counters.items():
                load.counters[name] = max(value, load.counters[name])
            load.resident_memory_bytes = load.resident_memory_bytes or entry.load.resident_memory_bytes
            load.open_files = load.open_files or entry.load.open_files
            entry.load = load

    def drain(self, member_id: str) -> None:
        self._entry(member_id).member.state = "draining"

    def deregister(self, request: DeregisterRequest) -> None:
        if request.failure:
            self._failures.append(request)
        entry = self._entries.pop(request.id, None)
        if request.failure and entry and entry.member.state == "starting":
            self.start_failures[pool_of(entry.member), entry.member.generation] = request.failure
            self.on_failed_start(entry.member, request.failure)

    def expire(self, now: float) -> None:
        for member_id, entry in list(self._entries.items()):
            if now - entry.heard_at > SILENCE_LIMIT_S:
                failure = f"no heartbeat for {SILENCE_LIMIT_S:.0f} s"
                self.deregister(DeregisterRequest(id=member_id, failure=failure))

    def silent(self, seconds: float, now: float) -> list[Member]:
        return [entry.member for entry in self._entries.values() if now - entry.heard_at > seconds]

    def members(self) -> list[Member]:
        """The registry's own copies, so that a change of role takes effect."""
        return [entry.member for entry in self._entries.values()]

    def worker_loads(self) -> dict[str, WorkerLoad]:
        """Returns the load of each member that has loaded its model."""
        return {
            member_id: WorkerLoad(entry.member.role, entry.member.profile, entry.load)
            for member_id, entry in self._entries.items()
            if entry.member.profile.max_batch_size
        }

    def membership(self) -> Membership:
        return Membership(members=self.members(), failures=self._failures)

    def snapshot(self) -> Snapshot:
        return Snapshot(
            members=self.members(),
            loads={member_id: entry.load for member_id, entry in self._entries.items()},
            failures=self._failures,
        )

    def _entry(self, member_id: str) -> _Entry:
        if member_id not in self._entries:
            raise NotFound(f"no worker {member_id[:60]!r}; `baton status` lists them")
        return self._entries[member_id]


def _check_compatible(newcomer: Member, member: Member) -> None:
    for name in Compatibility.DESCRIPTOR.fields_by_name:
        theirs = getattr(newcomer.profile.compatibility, name)
        ours = getattr(member.profile.compatibility, name)
        if theirs != ours:
            raise SetupError(f"{newcomer.id} cannot join: its {name} is {theirs}, but {member.id} has {ours}")
