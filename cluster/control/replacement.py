"""How one pool's workers are replaced in a rollout. It does no I/O and takes the time as an argument.

The pool asks for one more worker than its size, and that worker loads the next generation. Old workers then
leave one at a time, until the next generation has half of the pool. A pool with no room for the extra worker
begins by giving up an old one. It then asks only for the places that it has, or a worker of its own that
waits for room would take the place that another pool frees.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cluster.timeouts import SILENCE_LIMIT_S
from protos.control_pb2 import Member, PoolRollout

# How long the orchestrator may take to notice that a worker has left, and then to remove its replacement.
NOTICE_S = SILENCE_LIMIT_S


@dataclass(frozen=True)
class PoolView:
    size: int  # the autoscaler's target
    members: Sequence[Member]
    busy: Collection[str]  # the ids of the workers that have requests

    def staying(self, generation: str) -> list[Member]:
        return [each for each in self.members if each.generation == generation and each.state != "draining"]

    def ready(self, generation: str) -> list[Member]:
        return [each for each in self.staying(generation) if each.state == "ready"]

    @property
    def is_draining(self) -> bool:
        return any(each.state == "draining" for each in self.members)


class PoolReplacement:
    """`required` says whether requests need a worker of this pool. `record` is changed in place."""

    def __init__(self, record: PoolRollout, *, required: bool) -> None:
        self.required = required
        self.record = record
        # A restarted control plane, whose clock starts at 0, keeps the places that the last one held.
        self._holds_extra = bool(record.least_replicas)
        self._size = record.least_replicas - (self._holds_extra and not record.cramped)
        self._needed_at = 0 if self._holds_extra else -math.inf

    def begin(self, pool: PoolView, old: str) -> None:
        self.record.wanted, self.record.cramped = 1, False
        self.record.ready_before = sum(member.state == "ready" for member in pool.members)
        # A pool that has yet to shrink has more workers than its size, and the extra place is beyond them.
        self._size = max(self._size, len(pool.staying(old)))

    def found_no_room(self, pool: PoolView, new: str) -> None:
        self.record.cramped, self.record.wanted = True, len(pool.staying(new))
        self._size = min(self._size, max(len(pool.members), self.record.ready_before))

    def awaits_a_place(self, pool: PoolView, old: str, new: str) -> bool:
        """Whether a worker should have appeared, and none is about to make room."""
        leaving = pool.is_draining or any(each.generation not in (old, new) for each in pool.members)
        asks_for_more = not self.record.cramped and len(pool.members) < self.record.least_replicas
        return (asks_for_more or len(pool.staying(new)) < self.record.wanted) and not leaving

    def can_take_over(self, pool: PoolView, old: str, new: str) -> bool:
        if self.record.cramped and not pool.size:
            return True
        return len(pool.ready(new)) >= max(1, len(pool.ready(old)) - 1)

    def is_due(self, pool: PoolView, old: str, new: str) -> bool:
        """Whether the next generation has every worker that it was given room for, and needs another."""
        has_wanted = len(pool.ready(new)) >= self.record.wanted
        return has_wanted and not pool.is_draining and not self.can_take_over(pool, old, new)

    def needs_a_pause(self, pool: PoolView, old: str) -> bool:
        """Whether the old generation could not serve without the worker that must go next."""
        return self.required and len(pool.ready(old)) <= 1

    def make_room(self, pool: PoolView, old: str, new: str) -> Member | None:
        """Returns the old worker to drain, if there is one."""
        self.record.wanted = len(pool.ready(new)) + 1
        return min(pool.staying(old), key=lambda m: (m.state == "ready", m.id in pool.busy), default=None)

    def resize(self, pool: PoolView, *, in_rollout: bool, now: float) -> None:
        """The orchestrator picks which worker leaves a shrinking pool, and would pick a new one. So the pool
        does not shrink in a rollout, and keeps its extra place until the last old worker is known to be gone.
        """
        if in_rollout:
            self._holds_extra, self._needed_at = True, now
            if not self.record.cramped:
                self._size = max(self._size, pool.size)
        elif now - self._needed_at > NOTICE_S:
            self._holds_extra = False
        if not self._holds_extra:
            self._size = 0
        self.record.least_replicas = self._size + (self._holds_extra and not self.record.cramped)

    def turns_away(self, pool: PoolView, serving: str, now: float) -> bool:
        """Whether a new worker only fills the extra place of a rollout that has ended. It must then load
        nothing, so that it is the one that the orchestrator removes."""
        if now - self._needed_at > 2 * NOTICE_S or len(pool.staying(serving)) < pool.size:
            return False
        if any(each.generation != serving for each in pool.members):
            return False
        self._holds_extra = False
        return True


def spare_workers(pool: PoolView, generation: str, *, in_use: bool) -> list[Member]:
    """The workers that a retiring generation can do without. It keeps one for its requests' retries."""
    if not in_use:
        return pool.staying(generation)
    ready = sorted(pool.ready(generation), key=lambda member: member.id not in pool.busy)
    return [member for member in ready[1:] if member.id not in pool.busy]
