"""The workers as one router sees them: what it has given each, and what each is likely to have cached."""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from protos.control_pb2 import Member
from protos.worker_pb2 import Submit
from router.dispatch.session import Transport

# This bounds the router's memory for one worker at about 10 MB.
MAX_REMEMBERED_PAGES = 65_536


class LoadEstimate(NamedTuple):
    """The tokens that one worker still has to compute for one attempt."""

    prompt_tokens: int
    output_tokens: int
    background: bool


@dataclass(eq=False)
class Worker:
    member: Member
    transport: Transport = field(init=False)
    # By attempt id, for every attempt that this router has on the worker.
    estimates: dict[int, LoadEstimate] = field(default_factory=dict)
    # The estimated tokens ahead of a new request, indexed by its priority class (its `background` flag).
    # Only a background request waits for background work.
    backlog: list[int] = field(default_factory=lambda: [0, 0])
    prompt_backlog: list[int] = field(default_factory=lambda: [0, 0])
    # Set by the worker's first report. Being listed is not enough, since a dead worker stays listed a while.
    connected: bool = False
    draining_since: float | None = None
    # The page keys of the prompts sent there, least recent first. They only predict what the worker has
    # cached. A wrong prediction just costs time, because the worker alone decides what it reuses.
    page_keys: OrderedDict[bytes, None] = field(default_factory=OrderedDict)

    @property
    def role(self) -> str:
        return self.member.role

    @property
    def ready(self) -> bool:
        return self.connected and self.member.state == "ready"

    def submit(self, submit: Submit, page_keys: list[bytes]) -> None:
        """Sends an attempt to the worker, and remembers that its prompt will be cached there."""
        self.transport.commands().submits.append(submit)
        for key in reversed(page_keys):  # A prompt's last page is forgotten first, as the worker evicts it.
            self.page_keys[key] = None
            self.page_keys.move_to_end(key)
        for _ in range(len(self.page_keys) - min(self.member.profile.kv_pages_total, MAX_REMEMBERED_PAGES)):
            self.page_keys.popitem(last=False)

    def set_estimate(self, attempt_id: int, estimate: LoadEstimate) -> None:
        if previous := self.estimates.get(attempt_id):
            self._add_to_backlog(previous, -1)
        self._add_to_backlog(estimate, 1)
        self.estimates[attempt_id] = estimate

    def withdraw(self, attempt_id: int) -> None:
        """Idempotent. A finished attempt is withdrawn too, because the worker keeps its id until then."""
        if attempt_id in self.estimates:
            self._add_to_backlog(self.estimates.pop(attempt_id), -1)
            self.transport.commands().cancels.append(attempt_id)

    def cached_prefix_pages(self, page_keys: list[bytes]) -> int:
        """Predicts how many of a prompt's leading pages the worker has cached."""
        if not page_keys or page_keys[0] not in self.page_keys:
            return 0
        return bisect_left(page_keys, True, key=lambda key: key not in self.page_keys)

    def _add_to_backlog(self, estimate: LoadEstimate, sign: int) -> None:
        for priority_class in range(estimate.background, 2):
            self.backlog[priority_class] += sign * (estimate.prompt_tokens + estimate.output_tokens)
            self.prompt_backlog[priority_class] += sign * estimate.prompt_tokens


class Fleet:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        # By role, in round-robin order: of two equally good workers, the earlier one is chosen.
        self.ready: dict[str, list[Worker]] = {"prefill": [], "decode": [], "colocated": []}

    @property
    def decode_pool(self) -> list[Worker]:
        """The ready workers that can generate an answer."""
        return self.ready["colocated"] or self.ready["decode"]

    def refresh(self) -> None:
        """Call after a worker comes, goes or changes state. Workers that stay ready keep their order."""
        for role, pool in self.ready.items():
            ready = [worker for worker in self.workers.values() if worker.ready and worker.role == role]
            pool[:] = [worker for worker in dict.fromkeys(pool + ready) if worker in ready]

    def move_to_back(self, worker: Worker) -> None:
        pool = self.ready[worker.role]
        pool.remove(worker)
        pool.append(worker)
