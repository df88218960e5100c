"""The continuous-batching scheduler, which serves every role. It does no I/O and is given the time.

A sequence waits until it is expected to fit for its whole life, gets pages, and runs. On a decode worker it
first holds its pages as a reservation, until the prompt's KV arrives. If answers outgrow the forecast and
pages run out, reservations go back to their routers. After that, the sequences that started last are
preempted and later recomputed. Nothing new gets pages meanwhile, and no request is larger than the pool, so
the oldest sequence always finishes. Background sequences count as having started after all the others.

`plan` may be called once more before the last plan's `commit`, which lets a GPU work while Python plans.
"""

from bisect import bisect_right, insort
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import cast

from cluster.control.counters import Counters
from cluster.errors import InvalidRequest
from cluster.timeouts import LEASE_S
from protos.rank_pb2 import ChunkReceived, Send
from workers.kv_cache.page_pool import PagePool
from workers.kv_cache.tiers.interface import Tiers
from workers.scheduling.admission import (
    AdmissionPolicy,
    ContinuousAdmission,
    StepBudget,
    WholePromptAdmission,
)
from workers.scheduling.answer_lengths import AnswerLengths
from workers.scheduling.limits import SchedulerLimits
from workers.scheduling.page_budget import PageBudget
from workers.scheduling.plan import Run, StepPlan, Token, with_batch
from workers.scheduling.send_window import SendWindow
from workers.scheduling.sequence import Sequence
from workers.scheduling.speculator import Speculator
from workers.speculation.proposer import Proposer

# A reservation may count on the batch slot of a stream that ends within this many steps.
SLOT_LOOKAHEAD_STEPS = 8
# While streams only grow, the forecast barely changes, so a blocked queue is looked at this often.
RETRY_ADMISSION_STEPS = 4

_priority = attrgetter("background")


@dataclass(eq=False)
class PriorityClass:
    """The sequences of one priority that are not running."""

    background: bool
    policy: AdmissionPolicy
    reserving: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    preempted: deque[Sequence] = field(default_factory=deque)
    reserved: dict[Sequence, None] = field(default_factory=dict)  # They hold pages, and wait for KV.

    @property
    def waiting(self) -> int:
        return len(self.policy) + len(self.reserving) + len(self.preempted)


class Scheduler:
    def __init__(self, limits: SchedulerLimits, proposer: Proposer | None = None) -> None:
        self.limits = limits
        self.pool = PagePool(limits.page_count, limits.page_size, limits.cache_pages, limits.sparse)
        self.counters = Counters()
        self.tiers = Tiers()
        self.window = SendWindow(limits, self.counters)
        self.speculator = Speculator(proposer, self.pool, limits.max_batch_size, self.counters)
        self.sequences: dict[int, Sequence] = {}  # the unfinished ones, by attempt id
        self.priorities = [
            PriorityClass(background, self._admission_policy()) for background in (False, True)
        ]
        self._running: list[Sequence] = []  # Oldest first. Those past max_batch_size wait for a batch slot.
        self.answer_lengths = AnswerLengths(limits.assumed_answer_tokens)
        self.step_prompt_tokens = [0, 0]  # in the latest plan, by priority class
        self.version = 0  # It rises whenever a sequence comes, goes, starts or has prompt tokens computed.
        self._pages_wanted = 0  # Background sequences must free this many for the first waiting sequence.
        self._returned: list[int] = []
        self._admitted_in: tuple[int, float] | None = None
        self._cached: dict[int, int] = {}

    def _admission_policy(self) -> AdmissionPolicy:
        if self.limits.whole_prompts:
            return WholePromptAdmission(self.pool, self.limits.max_step_tokens)
        return ContinuousAdmission(self.pool)

    def page_budget(self, background: bool) -> PageBudget:
        step = int(self.counters.steps)
        return PageBudget(self.pool, self.limits, self.answer_lengths, self._holders(), background, step)

    def _holders(self) -> list[Sequence]:
        return [*self._running, *self.priorities[0].reserved, *self.priorities[1].reserved]

    def _pages_suffice(self) -> bool:
        """Whether all answers fit at once. If not, admission relies on each growing one token a step."""
        pages_for, remaining = self.pool.pages_for, self.answer_lengths.remaining
        lacking = sum(max(0, pages_for(s.known + remaining(s)) - len(s.pages)) for s in self._holders())
        return lacking <= self.pool.free

    def wake_at(self) -> float:
        """The time at which an empty plan may get work, even if no message arrives."""
        foreground, background = self.priorities
        return (background if background.waiting and not foreground.waiting else foreground).policy.wake_at()

    def add(self, sequence: Sequence, now: float) -> None:
        limit = min(self.limits.max_model_len, self.pool.total * self.pool.page_size)
        held = sequence.destination.held_tokens if sequence.destination else 0
        if held >= sequence.prompt_len or sequence.max_tokens < 1:
            raise InvalidRequest("the prompt or max_tokens is empty")
        if sequence.last_step_len > limit:
            raise InvalidRequest(f"the request needs {sequence.last_step_len} tokens; the limit is {limit}")
        if sequence.destination:
            sequence.unsent = self._handed_off(sequence, held)
        sequence.arrived_at, sequence.arrived_at_step = now, self.counters.steps
        sequence.lease_ends_at = now + LEASE_S
        sequence.uncached_on_arrival = self.pool.uncached(sequence)
        self.sequences[sequence.attempt_id] = sequence
        self.version += 1
        if sequence.awaits_kv:
            self.priorities[sequence.background].reserving[sequence] = None
        else:
            self.priorities[sequence.background].policy.add(sequence)

    def prefill_locally(self, attempt_id: int) -> None:
        """Makes this worker compute the prompt of a reservation itself."""
        if not (sequence := self._reservation(attempt_id)):
            return
        if sequence.received and self.pool.sparse:  # It has let go of the pages that it would start from.
            self._return(sequence)
        else:
            self._run_reserved(sequence)

    def cancel(self, attempt_id: int) -> None:
        if sequence := self.sequences.get(attempt_id):
            self._finish(sequence)

    def recall(self, attempt_id: int) -> None:
        """Gives a sequence back to its router, unless it has started."""
        sequence = self.sequences.get(attempt_id)
        if sequence and not sequence.admitted:
            self._return(sequence)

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
        if not sequence or (chunk.group, chunk.start) in sequence.received:
            return [], False
        stop, due = chunk.start + chunk.token_count, self._handed_off(sequence, sequence.computed)
        if chunk.start not in due[chunk.group] or stop > sequence.prompt_len:
            return [], False
        self.pool.expect(sequence)
        slots = self.pool.slots(sequence, chunk.start, stop, self.limits.groups[chunk.group].pool)
        if chunk.HasField("next_token") and len(sequence.tokens) == sequence.prompt_len:
            sequence.tokens.append(chunk.next_token)
        sequence.received[chunk.group, chunk.start] = chunk.token_count
        has_token = len(sequence.tokens) > sequence.prompt_len
        if not has_token or sum(sequence.received.values()) < sum(map(len, due)):
            return slots, False
        sequence.computed, sequence.logprobs_owed = sequence.prompt_len, range(0)
        self.pool.publish(sequence)
        self._run_reserved(sequence)
        return slots, True

    def plan(self, now: float) -> StepPlan:
        admitted = self._end_loads()
        sends = self._plan_sends(now)
        self._take_pages_from_background()
        runs, prompts = self._plan_decodes()
        budget = self.limits.max_step_tokens - len(runs)
        # A reservation whose KV has begun to arrive is about to be a stream.
        if self.limits.local_prefill_tokens and (
            runs or any(s.received for s in self.priorities[0].reserved)
        ):
            budget = min(budget, self.limits.local_prefill_tokens)

        state, had_prompts = (
            (self.version, self.counters.steps // RETRY_ADMISSION_STEPS),
            any(self.step_prompt_tokens),
        )
        admitting, self._admitted_in = not runs or state != self._admitted_in, state
        for priority in self.priorities:
            own = [prompt for prompt in prompts if prompt.background == priority.background]
            if admitting and priority.waiting:
                own += self._resume(priority)
                new = [] if priority.preempted else self._admit(priority, now, budget, own)
                own += [sequence for sequence in new if not sequence.awaits_kv]
                admitted += [sequence for sequence in new if not (sequence.loading and sequence.awaits_kv)]
                admitting = not priority.waiting
            self.step_prompt_tokens[priority.background] = self._plan_prompts(priority, runs, own, budget)
            budget -= self.step_prompt_tokens[priority.background]

        admitted = [sequence for sequence in admitted if not sequence.finished]
        for sequence in admitted:
            sequence.admitted = True
            self.counters.queued_steps += self.counters.steps - sequence.arrived_at_step
        self.counters.steps += bool(runs)
        self.counters.step_sequences += len(runs)
        self.version += bool(admitted) or had_prompts or any(self.step_prompt_tokens)
        plan = StepPlan(
            [sequence.attempt_id for sequence in admitted],
            self._returned,
            self._cached,
            sends,
            sum(self.step_prompt_tokens),
        )
        self._returned, self._cached = [], {}
        proposals = self.speculator.propose([] if any(self.step_prompt_tokens) else runs, self._pages_suffice)
        self.pool.cover(runs)
        plan = with_batch(plan, runs, self.pool, proposals)
        for sequence, _ in runs:
            self._publish(sequence)
        return plan

    def commit(self, plan: StepPlan, token_ids: list[list[int]], seconds: float = 0.0) -> list[Token]:
        """Appends each draw's tokens to its sequence, and returns those that belong to an answer.

        `seconds` is the time that the step took, if it was measured.
        """
        self.speculator.observe(plan, token_ids, seconds)
        self.tiers.observe(plan.prompt_tokens, seconds)
        tokens = []
        for sequence, drawn in zip(plan.sampled, token_ids, strict=True):
            for index, token_id in enumerate(drawn[: sequence.last_step_len - len(sequence.tokens)]):
                sequence.tokens.append(token_id)
                if index:
                    self._count_accepted(sequence)
                self.counters.held_slot_steps += 1
                if not sequence.finished:
                    tokens.append(Token(sequence.attempt_id, len(sequence.tokens) - 1, token_id))
                    if sequence.ends_with(token_id):
                        self._finish(sequence)
        self.counters.useful_slot_steps += len(tokens)
        return tokens

    def _count_accepted(self, sequence: Sequence) -> None:
        """The step went one token further than was planned. The KV is lost if the sequence has no pages."""
        sequence.drawn_to += 1
        if sequence.pages:
            sequence.computed += 1
            self._publish(sequence)

    def _publish(self, sequence: Sequence) -> None:
        if sequence.computed // self.pool.page_size > sequence.published:
            self.pool.publish(sequence)

    def _handed_off(self, sequence: Sequence, held: int) -> list[range]:
        return [self.pool.handed_off(sequence, group.pool, held) for group in self.limits.groups]

    def _end_loads(self) -> list[Sequence]:
        """Returns the reservations among them, whose routers can now be told how much is cached."""
        reservations = []
        for sequence, tokens in cast(list[tuple[Sequence, int]], self.tiers.end_loads()):
            self._count_hit(sequence, tokens)
            self.version += 1
            if sequence.awaits_kv and not sequence.loading:
                reservations.append(sequence)
                self._run_if_short(sequence)
        return reservations

    def _plan_sends(self, now: float) -> list[Send]:
        senders = [sequence for sequence in self._running if sequence.destination]
        sends = self.window.plan(senders, self.pool, now)
        for sequence in senders:
            if not any(sequence.unsent):
                self._finish(sequence)
        return sends

    def _plan_decodes(self) -> tuple[list[Run], list[Sequence]]:
        """Returns a one-token run for each decoding sequence, and the sequences that need chunked prefill."""
        runs, prompts, size = [], [], self.pool.page_size
        # Preemption shortens the list from its far end while this loop walks it.
        for sequence in islice(self._running, self.limits.max_batch_size):
            known = sequence.known
            if known >= sequence.last_step_len or sequence.loading:
                continue
            if known > len(sequence.pages) * size and not self._make_room(sequence):
                continue
            if sequence.computed < known - 1 or sequence.computed < sequence.prompt_len:
                prompts.append(sequence)
            else:
                runs.append((sequence, 1))
        return runs, prompts

    def _make_room(self, sequence: Sequence) -> bool:
        """Takes pages from sequences that matter less. If that is not enough, this one must skip the step."""
        while not self.pool.grow(sequence, sequence.known):
            if not (
                self._evict(True, sequence) or (not sequence.background and self._evict(False, sequence))
            ):
                return False
        return True

    def _take_pages_from_background(self) -> None:
        wanted, self._pages_wanted = self._pages_wanted, 0
        while self.pool.free < wanted and self._evict(True, None):
            pass

    def _evict(self, background: bool, kept: Sequence | None) -> bool:
        """Frees the newest reservation of a priority class or, if it has none, preempts its newest sequence.

        A sequence that is being handed off is spared, because it will soon free its pages anyway.
        """
        priority = self.priorities[background]
        if priority.reserved:
            self._return(next(reversed(priority.reserved)))
            return True
        victim = self._running[-1] if self._running else None
        if not victim or victim.background != background or victim is kept or victim.destination:
            return False
        self.pool.release(self._running.pop())
        priority.preempted.appendleft(victim)
        self.counters.preemptions += 1
        self.version += 1
        return True

    def _return(self, sequence: Sequence) -> None:
        self._finish(sequence)
        self._returned.append(sequence.attempt_id)

    def _spare_pages(self) -> int:
        """Keeps a page back for each running sequence, or a resumed one would be preempted again at once."""
        return self.pool.free - len(self._running)

    def _ahead(self, priority: PriorityClass) -> int:
        """Counts the running sequences of this priority or a higher one."""
        return bisect_right(self._running, priority.background, key=_priority)

    def _claim(self, budget: PageBudget, sequence: Sequence) -> bool:
        """Gives a new sequence the pages for its prompt, taking as many as possible from the prefix cache."""
        if budget.exhausted:
            return False
        tokens, expected = sequence.known + 1, sequence.known + self.answer_lengths.remaining(sequence)
        if not self._has_sparse_room(sequence, expected := max(tokens, expected)):
            budget.close()
            return False
        cost = self.pool.cost(sequence, tokens)
        if not budget.grant(sequence, self.pool.pages_for(tokens), cost):
            return False
        # The budget treats background pages as free. Background reservations are dropped now, and running
        # background sequences are preempted at the start of the next plan.
        while cost > self.pool.free:
            if not self.priorities[True].reserved:
                self._pages_wanted = max(self._pages_wanted, cost)
                return False
            self._evict(True, None)
            cost = self.pool.cost(sequence, tokens)
        self.pool.promise(sequence, expected)
        self._count_hit(sequence, self.pool.reuse(sequence))
        if grown := self.pool.grow(sequence, tokens):
            self.tiers.begin_load(sequence)
        return grown

    def _has_sparse_room(self, sequence: Sequence, tokens: int) -> bool:
        """If there is none for a foreground sequence, the next plan evicts a background one."""
        if self.pool.can_promise((sequence, tokens)):
            return True
        if not sequence.background:
            self._pages_wanted = max(self._pages_wanted, self.pool.free + 1)
        return False

    def _count_hit(self, sequence: Sequence, tokens: int) -> None:
        if tokens and len(sequence.tokens) == sequence.prompt_len:
            sequence.cached += tokens
            self.counters.cached_tokens += tokens
            self._cached[sequence.attempt_id] = sequence.cached

    def _resume(self, priority: PriorityClass) -> list[Sequence]:
        resumed = []
        while priority.preempted and self._ahead(priority) < self.limits.max_batch_size:
            sequence = priority.preempted[0]
            if sequence.pending or not self._has_sparse_room(sequence, sequence.known):
                break
            if (cost := self.pool.cost(sequence, sequence.known)) > self._spare_pages():
                if not priority.background:
                    self._pages_wanted = cost + len(self._running)
                break
            self.pool.reuse(sequence)
            self.pool.grow(sequence, sequence.known)
            self.tiers.begin_load(sequence)
            resumed.append(priority.preempted.popleft())
            insort(self._running, sequence, key=_priority)
        return resumed

    def _reserve(self, priority: PriorityClass, budget: PageBudget) -> list[Sequence]:
        """Reserves only for requests that will have a batch slot, or they would stall after one token."""
        staying = sum(
            tokens > SLOT_LOOKAHEAD_STEPS for tokens in budget.output_tokens[: self._ahead(priority)]
        )
        batch_slots = self.limits.max_batch_size - staying - len(priority.reserved)
        reserved: list[Sequence] = []
        for sequence in priority.reserving:
            if len(reserved) >= batch_slots or budget.exhausted:
                break
            if self._claim(budget, sequence):
                reserved.append(sequence)
        for sequence in reserved:
            del priority.reserving[sequence]
            priority.reserved[sequence] = None
            self._run_if_short(sequence)
        return reserved

    def _run_if_short(self, reservation: Sequence) -> None:
        if reservation.uncomputed <= reservation.local_prefill_up_to and not reservation.loading:
            self._run_reserved(reservation)

    def _reservation(self, attempt_id: int) -> Sequence | None:
        sequence = self.sequences.get(attempt_id)
        return sequence if sequence and sequence.awaits_kv and sequence.pages else None

    def _run_reserved(self, sequence: Sequence) -> None:
        sequence.awaits_kv = False
        self.version += 1
        del self.priorities[sequence.background].reserved[sequence]
        insort(self._running, sequence, key=_priority)

    def _admit(
        self, priority: PriorityClass, now: float, budget: int, prompts: list[Sequence]
    ) -> list[Sequence]:
        pages = self.page_budget(priority.background)
        reserved = self._reserve(priority, pages) if priority.reserving else []
        step = StepBudget(
            batch_slots=self.limits.max_batch_size - self._ahead(priority),
            pages=self._spare_pages(),
            tokens=budget,
            under_way=[prompt.uncomputed for prompt in prompts],
            claim=partial(self._claim, pages),
        )
        admitted = priority.policy.admit(now, step)
        for sequence in admitted:
            insort(self._running, sequence, key=_priority)
        return reserved + admitted

    def _plan_prompts(
        self, priority: PriorityClass, runs: list[Run], prompts: list[Sequence], budget: int
    ) -> int:
        """Adds prompt chunks to `runs`, and returns their total of tokens."""
        batch_slots = self.limits.max_batch_size - len(runs)
        prompts = [prompt for prompt in prompts if not prompt.loading]
        if not prompts or budget < 1 or batch_slots < 1:
            return 0
        # Another prompt with the same prefix may have cached more since the last step.
        for prompt in prompts:
            self._count_hit(prompt, self.pool.reuse(prompt))
        shares = priority.policy.share(prompts, budget, batch_slots)
        runs += shares.items()
        self.counters.prompt_slots += sum(shares.values())
        self.counters.prefill_tokens += sum(count for prompt, count in shares.items() if not prompt.finished)
        return sum(shares.values())

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self.sequences[sequence.attempt_id]
        self.answer_lengths.record(sequence)
        self.version += 1
        priority = self.priorities[sequence.background]
        if not sequence.pages:
            priority.policy.discard(sequence)
            priority.reserving.pop(sequence, None)
            if sequence in priority.preempted:
                priority.preempted.remove(sequence)
        elif sequence.awaits_kv:
            del priority.reserved[sequence]
            self.pool.release(sequence)
        else:
            self._stop_running(sequence)

    def _stop_running(self, sequence: Sequence) -> None:
        self._running.remove(sequence)
        self.pool.release(sequence)
