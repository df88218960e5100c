"""Admission: which waiting prompts join the batch, and how chunked prefill divides a step among them."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from workers.kv_cache.page_pool import PagePool
from workers.scheduling.sequence import Sequence

AGEING_S = 2.0
# A prompt overtakes one that has at least this many times as many tokens left.
OVERTAKE_RATIO = 2


@dataclass(frozen=True, slots=True)
class StepBudget:
    """What the next step has left for new prompts."""

    batch_slots: int
    pages: int
    tokens: int
    under_way: list[int]  # the tokens left of each prompt that has started, oldest first
    claim: Callable[[Sequence], bool]  # gives a prompt its pages, if there are enough


class AdmissionPolicy(Protocol):
    def __len__(self) -> int: ...

    def add(self, sequence: Sequence) -> None: ...

    def discard(self, sequence: Sequence) -> None: ...

    def admit(self, now: float, step: StepBudget) -> list[Sequence]:
        """Takes sequences off the queue and gives them pages."""

    def share(self, prompts: list[Sequence], budget: int, batch_slots: int) -> dict[Sequence, int]:
        """Divides a step's tokens among at most `batch_slots` prompts, which come oldest first."""

    def wake_at(self) -> float:
        """The time at which `admit` may return more, even if nothing else changes."""


def length_bucket(tokens: int) -> int:
    """Bucket n holds the prompts with more than 2^(n-1) and at most 2^n tokens to compute."""
    return (tokens - 1).bit_length()


class ContinuousAdmission:
    """Fills each step from the length buckets, shortest first, so no short prompt waits for a long one.

    Once a prompt has waited `AGEING_S`, its bucket goes first. A prompt is admitted only when the step has
    tokens for it, so that until then it holds no pages and its router may still move it.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._buckets: dict[int, OrderedDict[Sequence, None]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def add(self, sequence: Sequence) -> None:
        self._buckets.setdefault(length_bucket(sequence.uncached_on_arrival), OrderedDict())[sequence] = None
        self._count += 1

    def discard(self, sequence: Sequence) -> None:
        key = length_bucket(sequence.uncached_on_arrival)
        if sequence in self._buckets.get(key, ()):
            del self._buckets[key][sequence]
            self._count -= 1
            if not self._buckets[key]:
                del self._buckets[key]

    def admit(self, now: float, step: StepBudget) -> list[Sequence]:
        if not self._buckets:
            return []
        oldest = min((next(iter(bucket)) for bucket in self._buckets.values()), key=lambda s: s.arrived_at)
        first = length_bucket(oldest.uncached_on_arrival) if now - oldest.arrived_at >= AGEING_S else None
        admitted: list[Sequence] = []
        under_way = list(step.under_way)
        for bucket in sorted(self._buckets, key=lambda bucket: (bucket != first, bucket)):
            for sequence in self._buckets[bucket]:
                has_share = self._has_share(self._pool.uncached(sequence), under_way, step.tokens)
                if len(admitted) >= step.batch_slots or not has_share or not step.claim(sequence):
                    break
                under_way.append(0 if sequence.loading else sequence.uncomputed)
                admitted.append(sequence)
        for sequence in admitted:
            self.discard(sequence)
        return admitted

    def share(self, prompts: list[Sequence], budget: int, batch_slots: int) -> dict[Sequence, int]:
        """Half of the budget goes to the prompts in their order, and the rest to those nearest their end."""
        prompts, shares = prompts[:batch_slots], dict[Sequence, int]()
        shortest_first = sorted(prompts, key=lambda prompt: prompt.uncomputed)
        for order, left in ((prompts, budget - budget // 2), (shortest_first, budget // 2)):
            for prompt in order:
                if count := min(prompt.uncomputed - shares.get(prompt, 0), left):
                    shares[prompt] = shares.get(prompt, 0) + count
                    left -= count
        return shares

    def wake_at(self) -> float:
        return math.inf

    def _has_share(self, tokens: int, under_way: list[int], budget: int) -> bool:
        """Whether the step has tokens left for a new prompt, after the prompts that it does not overtake."""
        ahead = sum(left for left in under_way if left < OVERTAKE_RATIO * tokens)
        overtaken = sum(under_way) - ahead
        return ahead + min(overtaken, budget - budget // 2) < budget  # Those overtaken keep half of the step.


class WholePromptAdmission(ContinuousAdmission):
    """For a model that cannot take a prompt in chunks. A prompt longer than a step gets one to itself."""

    def __init__(self, pool: PagePool, step_tokens: int) -> None:
        super().__init__(pool)
        self._step_tokens = step_tokens

    def share(self, prompts: list[Sequence], budget: int, batch_slots: int) -> dict[Sequence, int]:
        return {prompt: prompt.uncomputed for prompt in prompts}

    def _has_share(self, tokens: int, under_way: list[int], budget: int) -> bool:
        return min(tokens, self._step_tokens) <= budget - sum(under_way)
