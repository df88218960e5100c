"""Batching policies: which of the waiting prompts join the batch, when, and how fast each is read."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from cluster.config.settings import Batching
from workers.kv_cache.page_pool import PagePool
from workers.scheduling.sequence import Sequence

AGEING_S = 2.0
DEFAULT_BATCH_WAIT_S = {"static": 1.0, "bucketed": 1.0, "dynamic": 0.05}


@dataclass(frozen=True, slots=True)
class Room:
    """What the next step has left for new prompts."""

    batch_slots: int
    pages: int
    tokens: int
    backlog: int  # tokens of prompts that are already under way
    idle: bool  # nothing is running
    claim: Callable[[Sequence], bool]  # gives a prompt its pages, if there are enough


class BatchingPolicy(Protocol):
    lockstep: bool  # whether a batch starts to generate together, and holds every slot to its end

    def __len__(self) -> int: ...

    def add(self, sequence: Sequence) -> None: ...

    def discard(self, sequence: Sequence) -> None: ...

    def admit(self, now: float, room: Room) -> list[Sequence]:
        """Takes sequences off the queue and gives them pages."""

    def share(self, prompts: list[Sequence], budget: int, batch_slots: int) -> dict[Sequence, int]:
        """Divides a step's tokens between at most `batch_slots` of the prompts under way, given oldest first."""

    def wake_at(self) -> float:
        """When time alone may change what `admit` returns."""


def length_bucket(tokens: int) -> int:
    """n for more than 2^(n-1) and at most 2^n tokens to compute."""
    return (tokens - 1).bit_length()


class Continuous:
    """Admits at every step, from one length bucket, so that a short prompt does not wait for a long one.

    The shortest bucket goes first, unless a prompt has waited `AGEING_S`: from then on only older prompts,
    and those that share a step with them, start before it.
    """

    lockstep = False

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
        """Half the budget is the oldest's, and the rest goes to those nearest their end."""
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


class Padded:
    """The baselines: one batch at a time, padded to its longest prompt and its longest answer.

    A batch closes when it is full. Short of that, `static` and `bucketed` close it once nothing has arrived
    for `wait_s`, and `dynamic` once its oldest request has waited that long. `bucketed` fills it with the
    prompts nearest in length to the oldest. The padding is really computed, as sequences nobody reads.
    """

    lockstep = True

    def __init__(self, pool: PagePool, kind: Batching, wait_s: float, max_model_len: int) -> None:
        self._pool = pool
        self._kind = kind
        self._wait_s = wait_s
        self._max_model_len = max_model_len
        self._waiting: OrderedDict[Sequence, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._waiting)

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence] = None

    def discard(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)

    def admit(self, now: float, room: Room) -> list[Sequence]:
        if not room.idle or (len(self) < room.batch_slots and now < self.wake_at()):
            return []
        members = list(self._waiting)
        if self._kind == "bucketed":
            lead = length_bucket(members[0].prompt_len)
            members.sort(key=lambda member: abs(length_bucket(member.prompt_len) - lead))
        del members[room.batch_slots :]
        while self._pages_for(members) > room.pages:
            members.pop()

        longest_prompt = max(member.prompt_len for member in members)
        longest_answer = max(member.max_tokens for member in members)
        padding = []
        for member in members:
            self.discard(member)
            member.last_step_len = min(member.prompt_len + longest_answer, self._max_model_len)
            if member.prompt_len < longest_prompt:
                filler = [0] * (longest_prompt - member.prompt_len)
                padding.append(Sequence(0, filler, 0, background=member.background, finished=True))
        for sequence in members + padding:
            self._pool.grow(sequence, sequence.last_step_len)
        return members + padding

    def share(self, prompts: list[Sequence], budget: int, batch_slots: int) -> dict[Sequence, int]:
        """Each member's last token waits for the last step, so that all first tokens come together."""
        last_step = len(prompts) <= batch_slots and sum(prompt.uncomputed for prompt in prompts) <= budget
        shares: dict[Sequence, int] = {}
        for prompt in prompts:
            kept_back = 1 if prompt.max_tokens and not last_step else 0
            if len(shares) < batch_slots and (count := min(prompt.uncomputed - kept_back, budget)):
                shares[prompt] = count
                budget -= count
        return shares

    def _pages_for(self, members: list[Sequence]) -> int:
        longest_prompt = max(member.prompt_len for member in members)
        longest_answer = max(member.max_tokens for member in members)
        pages_for = self._pool.pages_for
        return sum(
            pages_for(member.prompt_len + longest_answer) + pages_for(longest_prompt - member.prompt_len)
            for member in members
        )

    def wake_at(self) -> float:
        if not self._waiting:
            return math.inf
        timed = iter(self._waiting) if self._kind == "dynamic" else reversed(self._waiting)
        return next(timed).arrived_at + self._wait_s


def batching_policy(
    kind: Batching, wait_s: float | None, pool: PagePool, max_model_len: int
) -> BatchingPolicy:
    if kind == "continuous":
        return Continuous(pool)
    return Padded(pool, kind, DEFAULT_BATCH_WAIT_S[kind] if wait_s is None else wait_s, max_model_len)
