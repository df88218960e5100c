"""One scheduler for every role.

A sequence waits (in the policy's queue, or for a reservation), gets pages, and runs. When pages run out,
the sequences that began running last lose theirs and are recomputed later. The first can take every other
running sequence's pages, nothing new gets pages meanwhile, and no request is larger than the pool: so the
first always finishes, and then the next. Background sequences count as having begun after all the others.

`plan` may be called once more before the last plan's `commit`, which lets a GPU work while Python plans.
"""

from bisect import bisect_right, insort
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from operator import attrgetter

from cluster.config.settings import Batching
from cluster.control.counters import Counters
from cluster.errors import InvalidRequest
from cluster.timeouts import LEASE_S
from protos.rank_pb2 import ChunkReceived, Send
from protos.worker_pb2 import Load
from workers.kv_cache.page_pool import PagePool
from workers.scheduling.admission import BatchingPolicy, Room, batching_policy
from workers.scheduling.plan import Run, StepPlan, Token, with_batch
from workers.scheduling.send_window import SendWindow
from workers.scheduling.sequence import Sequence

# A reservation cannot be preempted, and a background one may wait without end for its KV. Beyond the first,
# they get only this much of the pool.
BACKGROUND_RESERVED_SHARE = 0.25

_priority = attrgetter("background")


@dataclass(frozen=True)
class Limits:
    page_count: int
    page_size: int
    max_model_len: int
    max_batch_size: int
    max_step_tokens: int
    staging_tokens: int  # at least max_step_tokens
    ranks: int = 1
    stored_heads: int = 1  # KV heads summed over the ranks, so that replicas count
    cache_pages: int = 0  # the most that are kept only for reuse
    local_prefill_tokens: int = 0  # if set, the most prompt tokens in a step that streams wait for


@dataclass(eq=False)
class PriorityClass:
    """The sequences of one priority that are not running."""

    background: bool
    policy: BatchingPolicy
    reserving: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    preempted: deque[Sequence] = field(default_factory=deque)
    reserved: set[Sequence] = field(default_factory=set)  # these hold pages, and wait for KV

    @property
    def waiting(self) -> int:
        return len(self.policy) + len(self.reserving) + len(self.preempted)


class Scheduler:
    def __init__(
        self, limits: Limits, batching: Batching = "continuous", batch_wait_s: float | None = None
    ) -> None:
        self.limits = limits
        cache_pages = limits.cache_pages if batching == "continuous" else 0
        self.pool = PagePool(limits.page_count, limits.page_size, cache_pages)
        self.counters = Counters()
        self.window = SendWindow(limits.staging_tokens, limits.max_step_tokens, limits.ranks, self.counters)
        self.sequences: dict[int, Sequence] = {}  # by attempt id: all that somebody still waits for
        self._priorities = [
            PriorityClass(
                background, batching_policy(batching, batch_wait_s, self.pool, limits.max_model_len)
            )
            for background in (False, True)
        ]
        self._lockstep = self._priorities[0].policy.lockstep
        self._running: list[Sequence] = []  # oldest first; those past max_batch_size wait for a seat
        self._pages_wanted = 0  # by the first in line, from background sequences
        self._cached: dict[int, int] = {}

    def load(self) -> Load:
        """Safe from any thread: it reads only numbers, and copies that are made in one go."""
        sequences, waiting = (
            list(self.sequences.values()),
            sum(priority.waiting for priority in self._priorities),
        )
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
        """When an empty plan may stop being empty with no message to cause it."""
        return next(
            (priority for priority in self._priorities if priority.waiting), self._priorities[0]
        ).policy.wake_at()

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
        """Turns a reservation into a prompt of this worker's own."""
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
        """The slots in which to store a piece before the next step (none if it is unwanted), and the first
        token if the piece completes its prompt."""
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
                new = (
                    []
                    if priority.preempted
                    else self._reserve(priority) + self._admit(priority, now, budget, own)
                )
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

    def commit(self, plan: StepPlan, token_ids: list[int]) -> list[Token]:
        """Takes a step's samples, and returns those that somebody still wants."""
        tokens = []
        for sequence, token_id in zip(plan.sampled, token_ids, strict=True):
            sequence.pending -= 1
            sequence.tokens.append(token_id)
            if not sequence.finished:
                tokens.append(Token(sequence.attempt_id, len(sequence.tokens) - 1, token_id))
                if sequence.ends_with(token_id):
                    self._finish(sequence)
        self.counters.held_slot_steps += len(token_ids)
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
        """One token for each seated sequence that is past its prompt, and those that are not."""
        if self._lockstep and (unread := [s for s in self._running if s.computed < s.prompt_len]):
            return [], unread
        batch_slots = len(self._running) if self._lockstep else self.limits.max_batch_size
        runs, prompts, size = [], [], self.pool.page_size
        # Preemption shortens the list from its far end while this walks it.
        for batch_slot, sequence in enumerate(self._running):
            if batch_slot >= batch_slots:
                break
            known = len(sequence.tokens) + sequence.pending
            if sequence.computed < known - 1 or sequence.computed < sequence.prompt_len:
                prompts.append(sequence)
            elif known < sequence.last_step_len and (
                known <= len(sequence.pages) * size or self._make_room(sequence)
            ):
                runs.append((sequence, 1))
        return runs, prompts

    def _make_room(self, sequence: Sequence) -> bool:
        """False if only older sequences or reservations have pages to give: it then sits this step out."""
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
        """Spares one that is about to hand over, which frees its pages soon enough."""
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
        """Running sequences of this lane's priority or a higher one."""
        return bisect_right(self._running, priority.background, key=_priority)

    def _claim(self, sequence: Sequence, resuming: bool = False) -> bool:
        """Gives pages to a sequence that has none, from the cache as far as it can."""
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
        """Reserves beyond the seats, so that a prompt is ready when a seat comes free."""
        reserved = []
        while (
            priority.reserving
            and self._ahead(priority) + len(priority.reserved) < 2 * self.limits.max_batch_size
        ):
            sequence = next(iter(priority.reserving))
            if self._over_share(priority, sequence) or not self._claim(sequence):
                break
            del priority.reserving[sequence]
            priority.reserved.add(sequence)
            reserved.append(sequence)
            if sequence.uncomputed <= sequence.local_prefill_up_to:
                self._run_reserved(sequence)
        return reserved

    def _over_share(self, priority: PriorityClass, sequence: Sequence) -> bool:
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
            idle=not self._running,
            claim=self._claim,
        )
        admitted = priority.policy.admit(now, room)
        for sequence in admitted:
            insort(self._running, sequence, key=_priority)
        return admitted

    def _plan_prompts(
        self, priority: PriorityClass, runs: list[Run], prompts: list[Sequence], budget: int
    ) -> int:
        """Adds to `runs`, and returns the tokens spent."""
        batch_slots = self.limits.max_batch_size - len(runs)
        if not prompts or budget < 1 or batch_slots < 1:
            return 0
        for prompt in prompts:  # A neighbour with the same prefix may have got further since the last step.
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
        elif not self._lockstep:
            self._running.remove(sequence)
            self.pool.release(sequence)
        elif all(member.finished for member in self._running):
            while self._running:
                self.pool.release(self._running.pop())
