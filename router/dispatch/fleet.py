"""The workers as one router sees them: the room that each reports, and what each is likely to have cached."""

from bisect import bisect_left
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.requests import MAX_COUNTED_OUTPUT_TOKENS
from protos.control_pb2 import Member, Membership
from protos.worker_pb2 import Capacity, Commands, Submit
from router.dispatch.session import Transport
from router.dispatch.tier_memory import DISK_COST, HOST_COST, MAX_REMEMBERED_PAGES, TierMemory


class LoadEstimate(NamedTuple):
    """What one command adds to a worker's load."""

    prompt_tokens: int
    output_tokens: int = 0
    kv_tokens: int = 0
    batch_slots: int = 0
    background: bool = False


@dataclass(slots=True)
class WorkerRoom:
    """A worker's queues and room as one priority class sees them. The fields are `ClassCapacity`'s."""

    prompt_tokens: int = 0
    output_tokens: int = 0
    free_kv_tokens: int = 0
    free_batch_slots: int = 0
    waiting: int = 0
    streams: int = 0

    @property
    def backlog(self) -> int:
        return self.prompt_tokens + self.output_tokens

    def holds(self, kv_tokens: int) -> bool:
        return kv_tokens <= self.free_kv_tokens and self.free_batch_slots > 0

    def add(self, estimate: LoadEstimate) -> None:
        self.prompt_tokens += estimate.prompt_tokens
        self.output_tokens += estimate.output_tokens
        self.free_kv_tokens -= estimate.kv_tokens
        self.free_batch_slots -= estimate.batch_slots


@dataclass(eq=False)
class Worker:
    member: Member
    transport: Transport = field(init=False)
    attempt_ids: dict[int, None] = field(default_factory=dict)  # Every attempt that this router has there.
    # By priority class (a request's `background` flag): the worker's latest report, which counts the work of
    # all routers, and on top of it the commands of this router that the report does not include.
    room: list[WorkerRoom] = field(init=False)
    expected_answer_tokens: int = MAX_COUNTED_OUTPUT_TOKENS
    sent_serial: int = 0
    reported_serial: int = 0
    _unreported: deque[tuple[int, LoadEstimate]] = field(default_factory=deque)
    # Set by the worker's first report. Being listed is not enough, since a dead worker stays listed a while.
    connected: bool = False
    listed_by: str = ""  # The id of the control plane that last listed it.
    draining_since: float | None = None
    # The page keys of the prompts sent there, least recent first. They only predict what the worker has
    # cached. A wrong prediction just costs time, because the worker alone decides what it reuses.
    page_keys: OrderedDict[bytes, None] = field(default_factory=OrderedDict)
    tiers: list[TierMemory] = field(default_factory=list)  # The nearest first. Workers may share the disk's.

    def __post_init__(self) -> None:
        profile = self.member.profile
        kv_tokens = profile.kv_pages_total * profile.compatibility.page_size
        self.room = [WorkerRoom(0, 0, kv_tokens, profile.max_batch_size) for _ in range(2)]

    @property
    def role(self) -> str:
        return self.member.role

    @property
    def ready(self) -> bool:
        return self.connected and self.member.state == "ready"

    def outranks_absence_from(self, membership: Membership) -> bool:
        """A restarted control plane may not have heard from the worker yet, so a live stream wins."""
        failed = any(failure.id == self.member.id for failure in membership.failures)
        return self.connected and self.listed_by != membership.control_plane_id and not failed

    def submit(self, submit: Submit, page_keys: list[bytes], estimate: LoadEstimate) -> None:
        """Sends an attempt to the worker, and remembers that its prompt will be cached there."""
        self.attempt_ids[submit.attempt_id] = None
        self.command(estimate).submits.append(submit)
        for key in reversed(page_keys):  # A prompt's last page is forgotten first, as the worker evicts it.
            self.page_keys[key] = None
            self.page_keys.move_to_end(key)
        for _ in range(len(self.page_keys) - min(self.member.profile.kv_pages_total, MAX_REMEMBERED_PAGES)):
            self.page_keys.popitem(last=False)

    def computed(self, page_keys: list[bytes]) -> None:
        """Tiers hear of a prompt only now, or it would look cached to all who share the disk at once."""
        for tier in self.tiers:
            tier.add(page_keys)

    def forget(self, page_keys: list[bytes]) -> None:
        for key in page_keys:
            self.page_keys.pop(key, None)

    def command(self, estimate: LoadEstimate) -> Commands:
        """Returns the next message, for a command whose load counts until the worker has reported it."""
        self.sent_serial += 1
        self._unreported.append((self.sent_serial, estimate))
        self._count(estimate)
        commands = self.transport.commands()
        commands.serial = self.sent_serial
        return commands

    def take_capacity(self, capacity: Capacity) -> None:
        self.reported_serial, self.expected_answer_tokens = capacity.serial, capacity.expected_answer_tokens
        self.room = [
            WorkerRoom(
                c.prompt_tokens, c.output_tokens, c.free_kv_tokens, c.free_batch_slots, c.waiting, c.streams
            )
            for c in capacity.classes
        ]
        while self._unreported and self._unreported[0][0] <= capacity.serial:
            self._unreported.popleft()
        for _, estimate in self._unreported:
            self._count(estimate)

    def withdraw(self, attempt_id: int) -> None:
        """Idempotent. A finished attempt is withdrawn too, because the worker keeps its id until then."""
        if attempt_id in self.attempt_ids:
            del self.attempt_ids[attempt_id]
            self.transport.commands().cancels.append(attempt_id)

    def cached_prefix_pages(self, page_keys: list[bytes]) -> int:
        """Predicts how many of a prompt's leading pages the worker has cached."""
        if not page_keys or page_keys[0] not in self.page_keys:
            return 0
        return bisect_left(page_keys, True, key=lambda key: key not in self.page_keys)

    def saved_pages(self, page_keys: list[bytes]) -> float:
        """Predicts how many pages' worth of computing its device and its tiers save of a prompt."""
        reached = self.cached_prefix_pages(page_keys)
        saved = float(reached)
        for tier in self.tiers:
            more = max(0, tier.prefix_pages(page_keys) - reached)
            saved, reached = saved + more * (1 - tier.cost), reached + more
        return saved

    def _count(self, estimate: LoadEstimate) -> None:
        """Only a background request waits for background work."""
        for room in self.room[estimate.background :]:
            room.add(estimate)


class Fleet:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        # By role, in round-robin order: of two equally good workers, the earlier one is chosen.
        self.ready: dict[str, list[Worker]] = {"prefill": [], "decode": [], "colocated": []}
        self._disks: dict[str, TierMemory] = {}  # They outlive their workers.

    def add(self, member: Member) -> Worker:
        worker, profile = Worker(member), member.profile
        if profile.host_pages:
            worker.tiers.append(TierMemory(profile.kv_pages_total + profile.host_pages, HOST_COST))
        if profile.disk_pages:
            if profile.disk_id not in self._disks:
                self._forget_unused_disks()
                self._disks[profile.disk_id] = TierMemory(profile.disk_pages, DISK_COST)
            worker.tiers.append(self._disks[profile.disk_id])
        self.workers[member.id] = worker
        return worker

    def _forget_unused_disks(self) -> None:
        used = {worker.member.profile.disk_id for worker in self.workers.values()}
        self._disks = {disk_id: memory for disk_id, memory in self._disks.items() if disk_id in used}

    @property
    def decode_pool(self) -> list[Worker]:
        """The ready workers that can generate an answer."""
        return self.ready["colocated"] or self.ready["decode"]

    def refresh(self) -> None:
        """Call after a worker comes, goes or changes. Workers that stay in a pool keep their order."""
        for role, pool in self.ready.items():
            ready = [worker for worker in self.workers.values() if worker.ready and worker.role == role]
            pool[:] = [worker for worker in dict.fromkeys(pool + ready) if worker in ready]

    def move_to_back(self, worker: Worker) -> None:
        pool = self.ready[worker.role]
        pool.remove(worker)
        pool.append(worker)
