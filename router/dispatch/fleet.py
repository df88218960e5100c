"""The workers as one router sees them: what it has given each, and what each is likely to have cached."""

from bisect import bisect_left
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from protos.control_pb2 import Member
from router.dispatch.session import Transport

# Bounds the router's memory for a worker, at about 10 MB.
MAX_REMEMBERED_PAGES = 65_536


class LoadEstimate(NamedTuple):
    """What a request still has to get from one worker, in tokens."""

    prompt: int
    answer: int
    background: bool


NO_CHARGE = LoadEstimate(0, 0, False)


@dataclass(eq=False)
class Worker:
    member: Member
    transport: Transport = field(init=False)
    attempt_ids: dict[int, LoadEstimate] = field(default_factory=dict)  # what this router has there
    # Sums of those charges, indexed by `background`: only a background request waits for background work.
    backlog: list[int] = field(default_factory=lambda: [0, 0])
    prompt_backlog: list[int] = field(default_factory=lambda: [0, 0])
    answered: bool = False  # a dead worker may stay listed until its heartbeats are missed
    draining_since: float | None = None
    # The pages of the prompts that went there, least recent first. It is a guess, and a wrong one costs
    # only time: the worker alone decides what it reuses.
    pages: OrderedDict[bytes, None] = field(default_factory=OrderedDict)

    @property
    def ready(self) -> bool:
        return self.answered and self.member.state == "ready"

    def charge(self, attempt_id: int, charge: LoadEstimate) -> None:
        """Replaces the attempt id's charge."""
        self._count(self.attempt_ids.get(attempt_id, NO_CHARGE), -1)
        self._count(charge, 1)
        self.attempt_ids[attempt_id] = charge

    def withdraw(self, attempt_id: int) -> None:
        """Idempotent. A worker remembers an attempt id until it is withdrawn, even a finished one."""
        if attempt_id in self.attempt_ids:
            self._count(self.attempt_ids.pop(attempt_id), -1)
            self.transport.commands().cancels.append(attempt_id)

    def pages_held(self, keys: list[bytes]) -> int:
        """How many of a prompt's leading pages it should have."""
        if not keys or keys[0] not in self.pages:
            return 0
        return bisect_left(keys, True, key=lambda key: key not in self.pages)

    def remember(self, keys: list[bytes]) -> None:
        for key in reversed(keys):  # so that no page outlasts those before it
            self.pages[key] = None
            self.pages.move_to_end(key)
        for _ in range(len(self.pages) - min(self.member.profile.kv_pages_total, MAX_REMEMBERED_PAGES)):
            self.pages.popitem(last=False)

    def _count(self, charge: LoadEstimate, sign: int) -> None:
        for lane in range(charge.background, 2):
            self.backlog[lane] += sign * (charge.prompt + charge.answer)
            self.prompt_backlog[lane] += sign * charge.prompt


class Fleet:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}
        self.ready: dict[str, list[Worker]] = {"prefill": [], "decode": [], "colocated": []}

    def refresh(self) -> None:
        """Call after a worker comes, goes or changes state. Those that stay keep their turn."""
        for role, pool in self.ready.items():
            now = [w for w in self.workers.values() if w.ready and w.member.role == role]
            pool[:] = [worker for worker in dict.fromkeys(pool + now) if worker in now]
