"""Static, dynamic and bucketed batching: the baselines that `baton bench batching` measures against."""

import math
from collections import OrderedDict

from cluster.config.settings import Batching
from workers.kv_cache.page_pool import PagePool
from workers.scheduling.admission import AdmissionPolicy, StepBudget, length_bucket
from workers.scheduling.limits import SchedulerLimits
from workers.scheduling.plan import Run
from workers.scheduling.scheduler import PriorityClass, Scheduler
from workers.scheduling.sequence import Sequence

DEFAULT_BATCH_WAIT_S = {"static": 1.0, "bucketed": 1.0, "dynamic": 0.05}


class PaddedScheduler(Scheduler):
    """Runs one batch at a time. Its members start to generate together, and keep their slots to its end."""

    def __init__(self, limits: SchedulerLimits, kind: Batching, wait_s: float | None = None) -> None:
        self._kind, self._wait_s = kind, DEFAULT_BATCH_WAIT_S[kind] if wait_s is None else wait_s
        super().__init__(limits)

    def _admission_policy(self) -> AdmissionPolicy:
        return PaddedAdmission(self.pool, self._kind, self._wait_s, self.limits.max_model_len)

    def _admit(
        self, priority: PriorityClass, now: float, budget: int, prompts: list[Sequence]
    ) -> list[Sequence]:
        return [] if self._running else super()._admit(priority, now, budget, prompts)

    def _plan_decodes(self) -> tuple[list[Run], list[Sequence]]:
        if prompts := [s for s in self._running if s.computed < s.prompt_len]:
            return [], prompts
        return [(s, 1) for s in self._running if s.known < s.last_step_len], []

    def _stop_running(self, sequence: Sequence) -> None:
        if all(member.finished for member in self._running):
            while self._running:
                self.pool.release(self._running.pop())


class PaddedAdmission:
    """Forms a batch that is padded to its longest prompt and its longest answer.

    A batch closes when it is full. Short of that, `static` and `bucketed` close it once nothing has arrived
    for `wait_s`, and `dynamic` once its oldest request has waited that long. `bucketed` fills it with the
    prompts nearest in length to the oldest. The padding is really computed, as extra sequences.
    """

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

    def admit(self, now: float, step: StepBudget) -> list[Sequence]:
        if len(self) < step.batch_slots and now < self.wake_at():
            return []
        members = list(self._waiting)
        if self._kind == "bucketed":
            lead = length_bucket(members[0].prompt_len)
            members.sort(key=lambda member: abs(length_bucket(member.prompt_len) - lead))
        del members[step.batch_slots :]
        while not self._fits(members, step.pages):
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

    def _fits(self, members: list[Sequence], pages: int) -> bool:
        longest_prompt = max(member.prompt_len for member in members)
        longest_answer = max(member.max_tokens for member in members)
        lengths = [member.prompt_len + longest_answer for member in members]
        lengths += [longest_prompt - member.prompt_len for member in members]
        has_sparse_room = self._pool.can_promise(*((None, length) for length in lengths))
        return has_sparse_room and sum(map(self._pool.pages_for, lengths)) <= pages

    def wake_at(self) -> float:
        if not self._waiting:
            return math.inf
        timed = iter(self._waiting) if self._kind == "dynamic" else reversed(self._waiting)
        return next(timed).arrived_at + self._wait_s
