"""Admission: which waiting prompts join the batch, and how chunked prefill divides a step among them."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from workers.kv_cache.page_pool import PagePool
from workers.scheduling.sequence import Sequence

AGEING_S = 2.0


@dataclass(frozen=True, slots=True)
class Room:
    """What the next step has left for new prompts."""

    batch_slots: int
    pages: int
    tokens: int
    backlog: int  # tokens of prompts that are already under way
    claim: Callable[[Sequence], bool]  # gives a prompt its pages, if there are enough


class AdmissionPolicy(Protocol):
    def __len__(self) -> int: ...

    def add(self, sequence: Sequence) -> None: ...

    def discard(self, sequence: Sequence) -> None: ...

    def admit(self, now: float, room: Room) -> list[Sequence]:
        """Takes sequences off the queue and gives them pages."""

    def share(self, prompts: list[Sequence], budget: int, batch_slots: int) -> dict[Sequence, int]:
        """Divides a step's tokens among at most `batch_slots` prompts, which come oldest first."""

    def wake_at(self) -> float:
        """The time at which `admit` may return more, even if nothing else changes."""


def length_bucket(tokens: int) -> int:
    """Bucket n holds the prompts with more than 2^(n-1) and at most 2^n tokens to compute."""
    return (tokens - 1).bit_length()


class ContinuousAdmission:
    """Admits at every step, from one length bucket, so that a short prompt does not wait for a long one.

    The shortest bucket goes first, unless a prompt has waited `AGEING_S`: from then on only older prompts,
    and those that share a step with them, start before it.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._buckets: dict[int, OrderedDict[Sequence, None]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, sequence: Sequence) -> None:
        sequence.bucket = length_bucket(self._pool.uncached(sequence))
        self._buckets.setdefault(sequence.bucket, OrderedDict())[sequence] = None
        self._count += 1

    def discard(self, sequence: Sequence) -> None:
        key = sequence.bucket
        if sequence in self._buckets.get(key, ()):
            del self._buckets[key][sequence]
            self._count -= 1
            if not self._buckets[key]:
                del self._buckets[key]

    def admit(self, now: float, room: Room) -> list[Sequence]:
        if not self._buckets:
            return []
        oldest = min((next(iter(bucket)) for bucket in self._buckets.values()), key=lambda s: s.arrived_at)
        overdue = now - oldest.arrived_at >= AGEING_S
        admitted: list[Sequence] = []
        tokens = 0
        for sequence in self._buckets[oldest.bucket if overdue else min(self._buckets)]:
            step_is_full = room.backlog + tokens >= room.tokens
            can_overtake = tokens + self._pool.uncached(sequence) <= room.tokens // 2
            if (
                len(admitted) >= room.batch_slots
                or (step_is_full and not can_overtake)
                or not room.claim(sequence)
            ):
                break
            tokens += sequence.uncomputed
            admitted.append(sequence)
        for sequence in admitted:
            self.discard(sequence)
        return admitted

    def share(self, prompts: list[Sequence], budget: int, batch_slots: int) -> dict[Sequence, int]:
        """The oldest prompt gets half of the budget, and the prompts nearest their end get the rest."""
        prompts = prompts[:batch_slots]
        shares = {prompts[0]: min(prompts[0].uncomputed, -(-budget // 2))}
        budget -= shares[prompts[0]]
        for prompt in sorted(prompts, key=lambda prompt: prompt.uncomputed):
            if extra := min(prompt.uncomputed - shares.get(prompt, 0), budget):
                shares[prompt] = shares.get(prompt, 0) + extra
                budget -= extra
        return shares

    def wake_at(self) -> float:
        return math.inf
