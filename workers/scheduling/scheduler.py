"""The continuous-batching scheduler, which serves every role. It does no I/O and is given the time.

A sequence waits, gets pages, and runs. On a decode worker it first holds its pages as a reservation, until
the prompt's KV arrives. When pages run out, the sequences that started last are preempted: they lose their
pages and are recomputed later. Nothing new gets pages meanwhile, and no request is larger than the pool, so
the oldest sequence always finishes. Background sequences count as having started after all the others.

`plan` may be called once more before the last plan's `commit`, which lets a GPU work while Python plans.
"""

from bisect import bisect_right, insort
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter

from cluster.control.counters import Counters
from cluster.errors import InvalidRequest
from cluster.timeouts import LEASE_S
from protos.rank_pb2 import ChunkReceived, Send
from protos.worker_pb2 import Load
from workers.kv_cache.page_pool import PagePool
from workers.scheduling.admission import AdmissionPolicy, ContinuousAdmission, Room
from workers.scheduling.plan import Run, StepPlan, Token, with_batch
from workers.scheduling.send_window import SendWindow
from workers.scheduling.sequence import Sequence

# A reservation cannot be preempted, and a background one may wait a long time for its KV. So background
# reservations after the first may together hold only this share of the pool.
BACKGROUND_RESERVED_SHARE = 0.25

_priority = attrgetter("background")


@dataclass(frozen=True)
class SchedulerLimits:
    page_count: int
    page_size: int
    max_model_len: int
    max_batch_size: int
    max_step_tokens: int
    staging_tokens: int  # at least max_step_tokens
    ranks: int = 1
    stored_heads: int = 1  # KV heads summed over the ranks, so that replicas count
    cache_pages: int = 0  # the most idle pages that the prefix cache keeps
    local_prefill_tokens: int = 0  # If set, it caps a step's prompt tokens while streams are running.


@dataclass(eq=False)
class PriorityClass:
    """The sequences of one priority that are not running."""

    background: bool
    policy: AdmissionPolicy
    reserving: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    preempted: deque[Sequence] = field(default_factory=deque)
    reserved: set[Sequence] = field(default_factory=set)  # these hold pages, and wait for KV

    @property
    def waiting(self) -> int:
        return len(self.policy) + len(self.reserving) + len(self.preempted)


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.page_count, limits.page_size, limits.cache_pages)
        self.counters = Counters()
        self.window = SendWindow(limits.staging_tokens, limits.max_step_tokens, limits.ranks, self.counters)
        self.sequences: dict[int, Sequence] = {}  # the unfinished ones, by attempt id
        self._priorities = [
            PriorityClass(background, self._admission_policy()) for background in (False, True)
        ]
        self._running: list[Sequence] = []  # Oldest first. Those past max_batch_size wait for a batch slot.
        self._pages_wanted = (
            0  # what the first waiting sequence needs, which background sequences must give up
        )
        self._cached: dict[int, int] = {}

    def _admission_policy(self) -> AdmissionPolicy:
        return ContinuousAdmission(self.pool)

    def load(self) -> Load:
        """Any thread may call this, because it reads only numbers and atomic copies."""
        sequences = list(self.sequences.values())
        waiting = sum(priority.waiting for priority in self._priorities)
        reserved = [sequence for sequence in sequences if sequence.awaits_kv and sequence.pages]
        reserving = [sequence for sequence in sequences if sequence.awaits_kv and not sequence.pages]
        own = [sequence for sequence in sequences if not sequence.awaits_kv]
        return Load(
            waiting=waiting,
            running=max(0, len(sequences) - waiting),
            generating=sum(s.computed >= s.prompt_len and not s.destination for s in own),
            reserved=len(reserved),
            reserving=len(reserving),
            reserving_tokens=sum(sequence.prompt_len for sequence in reserving),
            queued_prompt_tokens=sum(
                max(0, s.prompt_len - s.computed) for s in own if len(s.tokens) == s.prompt_len
            ),
            kv_pages_held=self.pool.held,
            kv_pages_cached=self.pool.cached,
            kv_pages_reserved=sum(len(s.pages) - s.cached // self.pool.page_size for s in reserved),
            open_transfers=len(self.window),
        )

    def wake_at(self) -> float:
        """The time at which an empty plan may get work, even if no message arrives."""
        foreground, background = self._priorities
        return (background if background.waiting and not foreground.waiting else foreground).policy.wake_at()

    def add(self, sequence: Sequence, now: float) -> None:
        limit = min(self.limits.max_model_len, self.pool.total * self.pool.page_size)
        if sequence.sent >= sequence.prompt_len or sequence.max_tokens < 1:
            raise InvalidRequest("the prompt or max_tokens is empty")
        if sequence.last_step_len > limit:
            raise InvalidRequest(f"the request needs {sequence.last_step_len} tokens; the limit is {limit}")
        sequence.arrived_at, sequence.arrived_at_step = now, self.counters.steps
        sequence.lease_ends_at = now + LEASE_S
        self.sequences[sequence.attempt_id] = sequence
        if sequence.awaits_kv:
            self._priorities[sequence.background].reserving[sequence] = None
        else:
            self._priorities[sequence.background].policy.add(sequence)

    def prefill_locally(self, attempt_id: int) -> None:
        """Makes this worker compute the prompt of a reservation itself."""
        if sequence := self._reservation(attempt_id):
            self._run_reserved(sequence)

    def cancel(self, attempt_id: int) -> None:
        if sequence := self.sequences.get(attempt_id):
            self._finish(sequence)

    def renew(self, attempt_id: int, now: float) -> None:
        if sequence := self.sequences.get(attempt_id):
            sequence.lease_ends_at = now + LEASE_S

    def expire(self, now: float) -> list[int]:
        expired = [
            attempt_id for attempt_id, sequence in self.sequences.items() if sequence.lease_ends_at <= now
        ]
        for attempt_id in expired:
            self.cancel(attempt_id)
        self.counters.expired_leases += len(expired)
        return expired

    def receive(self, received: ChunkReceived) -> tuple[list[int], bool]:
        """Returns the slots for a chunk of KV, and whether the prompt's KV is now complete.

        There are no slots for a chunk that is unwanted or repeated.
        """
        chunk, sequence = received.chunk, self._reservation(received.chunk.attempt_id)
        stop, name = chunk.start + chunk.token_count, (received.rank, chunk.first_head, chunk.start)
        if (
            not sequence
            or chunk.start < sequence.computed
            or stop > sequence.prompt_len
            or name in sequence.chunks
        ):
            return [], False
        slots = self.pool.slots(sequence, chunk.start, stop)
        if chunk.HasField("next_token") and len(sequence.tokens) == sequence.prompt_len:
            sequence.tokens.append(chunk.next_token)
        sequence.chunks.add(name)
        sequence.received += chunk.token_count * chunk.head_count
        has_token = len(sequence.tokens) > sequence.prompt_len
        if (
            not has_token
            or sequence.received < (sequence.prompt_len - sequence.computed) * self.limits.stored_heads
        ):
            return slots, False
        sequence.computed, sequence.logprobs_owed = sequence.prompt_len, range(0)
        self.pool.publish(sequence)
        self._run_reserved(sequence)
        return slots, True

    def plan(self, now: float) -> StepPlan:
        sends = self._plan_sends(now)
        self._take_pages_from_background()
        runs, prompts = self._plan_decodes()
        budget = self.limits.max_step_tokens - len(runs)
        if self.limits.local_prefill_tokens and (runs or self._priorities[0].reserved):
            budget = min(budget, self.limits.local_prefill_tokens)

        admitted: list[Sequence] = []
        admitting = True
        for priority in self._priorities:
            own = [prompt for prompt in prompts if prompt.background == priority.background]
            if admitting and priority.waiting:
                own += self._resume(priority)
                new = []
                if not priority.preempted:
                    new = self._reserve(priority) + self._admit(priority, now, budget, own)
                own += [sequence for sequence in new if not sequence.awaits_kv]
                admitted += [sequence for sequence in new if not sequence.finished]
                admitting = not priority.waiting
            budget -= self._plan_prompts(priority, runs, own, budget)

        self.counters.queued_steps += sum(self.counters.steps - new.arrived_at_step for new in admitted)
        self.counters.steps += bool(runs)
        self.counters.step_sequences += len(runs)
        cached, self._cached = self._cached, {}
        size = self.pool.page_size
        plan = with_batch(StepPlan([sequence.attempt_id for sequence in admitted], cached, sends), runs, size)
        for sequence, _ in runs:
            if sequence.computed // size > sequence.published:
                self.pool.publish(sequence)
        return plan

    def commit(self, plan: StepPlan, token_ids: list[list[int]]) -> list[Token]:
        """Appends each draw's tokens to its sequence, and returns those that belong to an answer."""
        tokens = []
        for sequence, draw, drawn in zip(plan.sampled, plan.draws, token_ids, strict=True):
            # If the step before gave several tokens, this one was planned for a position that is now known.
            for token_id in drawn[
                len(sequence.tokens) - draw.position : sequence.last_step_len - draw.position
            ]:
                sequence.tokens.append(token_id)
                self.counters.held_slot_steps += 1
                if not sequence.finished:
                    tokens.append(Token(sequence.attempt_id, len(sequence.tokens) - 1, token_id))
                    if sequence.ends_with(token_id):
                        self._finish(sequence)
        self.counters.useful_slot_steps += len(tokens)
        return tokens

    def _plan_sends(self, now: float) -> list[Send]:
        senders = [sequence for sequence in self._running if sequence.destination]
        sends = self.window.plan(senders, self.pool, now)
        for sequence in senders:
            if sequence.sent == sequence.prompt_len:
                self._finish(sequence)
        return sends

    def _plan_decodes(self) -> tuple[list[Run], list[Sequence]]:
        """Returns a one-token run for each decoding sequence, and the sequences that need chunked prefill."""
        runs, prompts, size = [], [], self.pool.page_size
        # Preemption shortens the list from its far end while this loop walks it.
        for sequence in islice(self._running, self.limits.max_batch_size):
            known = sequence.known
            if known >= sequence.last_step_len:
                continue
            if known > len(sequence.pages) * size and not self._make_room(sequence):
                continue
            if sequence.computed < known - 1 or sequence.computed < sequence.prompt_len:
                prompts.append(sequence)
            else:
                runs.append((sequence, 1))
        return runs, prompts

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts younger sequences for pages. If that is not enough, the sequence must skip this step."""
        while not self.pool.grow(sequence, sequence.known):
            if not self._preempt_after(sequence):
                return False
        return True

    def _take_pages_from_background(self) -> None:
        wanted, self._pages_wanted = self._pages_wanted, 0
        while wanted and self._spare_pages() < wanted and self._running and self._running[-1].background:
            if not self._preempt_after(None):
                break

    def _preempt_after(self, kept: Sequence | None) -> bool:
        """Preempts the youngest sequence, unless it is `kept` or will soon free its pages by a hand-off."""
        victim = self._running[-1]
        if victim is kept or victim.destination:
            return False
        self.pool.release(self._running.pop())
        self._priorities[victim.background].preempted.appendleft(victim)
        self.counters.preemptions += 1
        return True

    def _spare_pages(self) -> int:
        """Keeps a page back for each running sequence, or a newcomer would be preempted at once."""
        return self.pool.free - len(self._running)

    def _ahead(self, priority: PriorityClass) -> int:
        """Counts the running sequences of this priority or a higher one."""
        return bisect_right(self._running, priority.background, key=_priority)

    def _claim(self, sequence: Sequence, resuming: bool = False) -> bool:
        """Gives pages to a sequence that has none, taking as many as possible from the prefix cache."""
        tokens = sequence.known + (not resuming)
        if (cost := self.pool.cost(sequence, tokens)) > self._spare_pages():
            self._pages_wanted = self._pages_wanted if sequence.background else cost
            return False
        reused = self.pool.reuse(sequence)
        self._count_hit(sequence, 0 if resuming else reused)
        return self.pool.grow(sequence, tokens)

    def _count_hit(self, sequence: Sequence, tokens: int) -> None:
        if tokens and len(sequence.tokens) == sequence.prompt_len:
            sequence.cached += tokens
            self.counters.cached_tokens += tokens
            self._cached[sequence.attempt_id] = sequence.cached

    def _resume(self, priority: PriorityClass) -> list[Sequence]:
        resumed = []
        while priority.preempted and self._ahead(priority) < self.limits.max_batch_size:
            if priority.preempted[0].pending or not self._claim(priority.preempted[0], resuming=True):
                break
            resumed.append(priority.preempted.popleft())
            insort(self._running, resumed[-1], key=_priority)
        return resumed

    def _reserve(self, priority: PriorityClass) -> list[Sequence]:
        """Reserves for up to twice the batch size, so that a prompt is ready when a batch slot comes free."""
        reserved = []
        while (
            priority.reserving
            and self._ahead(priority) + len(priority.reserved) < 2 * self.limits.max_batch_size
        ):
            sequence = next(iter(priority.reserving))
            if self._exceeds_background_share(priority, sequence) or not self._claim(sequence):
                break
            del priority.reserving[sequence]
            priority.reserved.add(sequence)
            reserved.append(sequence)
            if sequence.uncomputed <= sequence.local_prefill_up_to:
                self._run_reserved(sequence)
        return reserved

    def _exceeds_background_share(self, priority: PriorityClass, sequence: Sequence) -> bool:
        if not (priority.background and priority.reserved):
            return False
        pages = self.pool.pages_for(sequence.known + 1) + sum(len(other.pages) for other in priority.reserved)
        return pages > BACKGROUND_RESERVED_SHARE * self.pool.total

    def _reservation(self, attempt_id: int) -> Sequence | None:
        sequence = self.sequences.get(attempt_id)
        return sequence if sequence and sequence.awaits_kv and sequence.pages else None

    def _run_reserved(self, sequence: Sequence) -> None:
        sequence.awaits_kv = False
        self._priorities[sequence.background].reserved.remove(sequence)
        insort(self._running, sequence, key=_priority)

    def _admit(
        self, priority: PriorityClass, now: float, budget: int, prompts: list[Sequence]
    ) -> list[Sequence]:
        room = Room(
            batch_slots=self.limits.max_batch_size - self._ahead(priority),
            pages=self._spare_pages(),
            tokens=budget,
            backlog=sum(prompt.uncomputed for prompt in prompts),
            claim=self._claim,
        )
        admitted = priority.policy.admit(now, room)
        for sequence in admitted:
            insort(self._running, sequence, key=_priority)
        return admitted

    def _plan_prompts(
        self, priority: PriorityClass, runs: list[Run], prompts: list[Sequence], budget: int
    ) -> int:
        """Adds prompt chunks to `runs`, and returns their total of tokens."""
        batch_slots = self.limits.max_batch_size - len(runs)
        if not prompts or budget < 1 or batch_slots < 1:
            return 0
        for (
            prompt
        ) in prompts:  # Another prompt with the same prefix may have cached more since the last step.
            self._count_hit(prompt, self.pool.reuse(prompt))
        shares = priority.policy.share(prompts, budget, batch_slots)
        runs += shares.items()
        self.counters.prompt_slots += sum(shares.values())
        self.counters.prefill_tokens += sum(count for prompt, count in shares.items() if not prompt.finished)
        return sum(shares.values())

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self.sequences[sequence.attempt_id]
        priority = self._priorities[sequence.background]
        if not sequence.pages:
            priority.policy.discard(sequence)
            priority.reserving.pop(sequence, None)
            if sequence in priority.preempted:
                priority.preempted.remove(sequence)
        elif sequence.awaits_kv:
            priority.reserved.remove(sequence)
            self.pool.release(sequence)
        else:
            self._stop_running(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self.pool.release(sequence)
