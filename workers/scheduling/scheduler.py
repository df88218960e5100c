"""One scheduler for every role.

A sequence waits (in the policy's queue, or for a reservation), gets pages, and runs. When pages run out,
the sequences that began running last lose theirs and are recomputed later. The first can take every other
running sequence's pages, nothing new gets pages meanwhile, and no request is larger than the pool: so the
first always finishes, and then the next.

`plan` may be called once more before the last plan's `commit`, which lets a GPU work while Python plans.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass

from cluster.counters import Counters
from cluster.errors import InvalidRequest
from cluster.rpc import LEASE_S
from cluster.settings import Batching
from protos.rank_pb2 import Send
from protos.worker_pb2 import Piece
from workers.scheduling.pages import PagePool
from workers.scheduling.plan import BatchBuilder, Plan, Token
from workers.scheduling.policies import Room, batching_policy
from workers.scheduling.sequence import Sequence
from workers.scheduling.staging import SendWindow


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


class Scheduler:
    def __init__(
        self, limits: Limits, batching: Batching = "continuous", batch_wait_s: float | None = None
    ) -> None:
        self.limits = limits
        self.pool = PagePool(limits.page_count, limits.page_size)
        self.window = SendWindow(limits.staging_tokens, limits.ranks)
        self.counters = Counters()
        self.sequences: dict[int, Sequence] = {}  # by ticket: all that somebody still waits for
        self._policy = batching_policy(batching, batch_wait_s, self.pool, limits.max_model_len)
        self._reserving: OrderedDict[Sequence, None] = OrderedDict()
        self._reserved: set[Sequence] = set()
        self._running: list[Sequence] = []  # oldest first; those past max_batch_size wait for a seat
        self._preempted: deque[Sequence] = deque()

    @property
    def waiting(self) -> int:
        return len(self._policy) + len(self._reserving) + len(self._preempted)

    @property
    def running(self) -> int:
        return max(0, len(self.sequences) - self.waiting)

    def wake_at(self) -> float:
        """When an empty plan may stop being empty with no message to cause it."""
        return self._policy.wake_at()

    def add(self, sequence: Sequence, now: float) -> None:
        limit = min(self.limits.max_model_len, self.pool.total * self.pool.page_size)
        if not sequence.tokens or sequence.max_tokens < 1:
            raise InvalidRequest("the prompt or max_tokens is empty")
        if sequence.last_step_len > limit:
            raise InvalidRequest(f"the request needs {sequence.last_step_len} tokens; the limit is {limit}")
        sequence.arrived_at, sequence.arrived_at_step = now, self.counters.steps
        sequence.lease_ends_at = now + LEASE_S
        self.sequences[sequence.ticket] = sequence
        if sequence.awaits_kv:
            self._reserving[sequence] = None
        else:
            self._policy.add(sequence)

    def cancel(self, ticket: int) -> None:
        if sequence := self.sequences.get(ticket):
            self._finish(sequence)

    def renew(self, ticket: int, now: float) -> None:
        if sequence := self.sequences.get(ticket):
            sequence.lease_ends_at = now + LEASE_S

    def expire(self, now: float) -> list[int]:
        expired = [ticket for ticket, sequence in self.sequences.items() if sequence.lease_ends_at <= now]
        for ticket in expired:
            self.cancel(ticket)
        self.counters.expired_leases += len(expired)
        return expired

    def receive(self, piece: Piece) -> tuple[list[int], Token | None]:
        """The slots in which to store a piece before the next step (none if it is unwanted), and the first
        token if the piece completes its prompt."""
        sequence = self.sequences.get(piece.ticket)
        stop = piece.start + piece.token_count
        if sequence is None or sequence not in self._reserved or stop > sequence.prompt_len:
            return [], None
        slots = self.pool.slots(sequence, piece.start, stop)
        if piece.HasField("next_token") and len(sequence.tokens) == sequence.prompt_len:
            sequence.tokens.append(piece.next_token)
        sequence.received += piece.token_count * piece.head_count
        has_token = len(sequence.tokens) > sequence.prompt_len
        if not has_token or sequence.received < sequence.prompt_len * self.limits.stored_heads:
            return slots, None
        sequence.computed = sequence.prompt_len
        self._reserved.remove(sequence)
        self._running.append(sequence)
        return slots, Token(sequence.ticket, sequence.prompt_len, sequence.tokens[-1])

    def plan(self, now: float) -> Plan:
        sends = self._plan_sends()
        builder = BatchBuilder(self.pool)
        prompts = self._plan_decodes(builder)
        budget = self.limits.max_step_tokens - len(builder.runs)
        prompts += self._resume()
        admitted: list[Sequence] = []
        if not self._preempted:
            reserved = self._reserve()
            new_prompts = self._admit(now, budget, prompts)
            prompts += new_prompts
            admitted = [sequence for sequence in reserved + new_prompts if not sequence.finished]
        self._plan_prompts(builder, prompts, budget)

        self.counters.queued_steps += sum(self.counters.steps - new.arrived_at_step for new in admitted)
        self.counters.steps += bool(builder.runs)
        self.counters.step_sequences += len(builder.runs)
        return builder.build([sequence.ticket for sequence in admitted], sends)

    def commit(self, plan: Plan, token_ids: list[int]) -> list[Token]:
        """Takes a step's samples, and returns those that somebody still wants."""
        tokens = []
        for sequence, token_id in zip(plan.sampled, token_ids, strict=True):
            sequence.pending -= 1
            sequence.tokens.append(token_id)
            if not sequence.finished:
                tokens.append(Token(sequence.ticket, len(sequence.tokens) - 1, token_id))
                if sequence.ends_with(token_id):
                    self._finish(sequence)
        self.counters.held_slot_steps += len(token_ids)
        self.counters.useful_slot_steps += len(tokens)
        return tokens

    def _plan_sends(self) -> list[Send]:
        """Sends what earlier steps computed. The last chunk waits for the first token, which it carries."""
        sends: list[Send] = []
        for sequence in [sequence for sequence in self._running if sequence.destination]:
            while sequence.sent < sequence.computed and not sequence.pending:
                start = sequence.sent
                stop = min(sequence.computed, start + self.limits.max_step_tokens)
                if stop - start > self.window.free:
                    return sends
                sends.append(
                    Send(
                        send_id=self.window.open(sequence.ticket, stop - start),
                        ticket=sequence.ticket,
                        start=start,
                        slots=self.pool.slots(sequence, start, stop),
                        destination=sequence.destination,
                        next_token=sequence.tokens[-1] if stop == sequence.prompt_len else None,
                    )
                )
                sequence.sent = stop
            if sequence.sent == sequence.prompt_len:
                self._finish(sequence)
        return sends

    def _plan_decodes(self, builder: BatchBuilder) -> list[Sequence]:
        """Gives one token to each seated sequence that is past its prompt, and returns those that are not."""
        if self._policy.lockstep and (unread := [s for s in self._running if s.computed < s.prompt_len]):
            return unread
        seats = len(self._running) if self._policy.lockstep else self.limits.max_batch_size
        prompts = []
        # Preemption shortens the list from its far end while this walks it.
        for seat, sequence in enumerate(self._running):
            if seat >= seats:
                break
            known = sequence.known
            if sequence.computed < max(sequence.prompt_len, known - 1):
                prompts.append(sequence)
            elif known < sequence.last_step_len and self._make_room(sequence):
                builder.add(sequence, 1)
        return prompts

    def _make_room(self, sequence: Sequence) -> bool:
        """False if only older sequences or reservations have pages to give: it then sits this step out."""
        while not self.pool.grow(sequence, sequence.known):
            if self._running[-1] is sequence:
                return False
            victim = self._running.pop()
            self.pool.release(victim)
            victim.computed = victim.sent = 0
            self._preempted.appendleft(victim)
            self.counters.preemptions += 1
        return True

    def _spare_pages(self) -> int:
        """Keeps a page back for each running sequence, or a newcomer would be preempted at once."""
        return self.pool.free - len(self._running)

    def _resume(self) -> list[Sequence]:
        resumed = []
        while self._preempted and len(self._running) < self.limits.max_batch_size:
            sequence = self._preempted[0]
            if sequence.pending or self.pool.pages_for(sequence.known) > self._spare_pages():
                break
            self.pool.grow(sequence, sequence.known)
            self._running.append(self._preempted.popleft())
            resumed.append(sequence)
        return resumed

    def _reserve(self) -> list[Sequence]:
        """Reserves beyond the seats, so that a prompt is ready when a seat comes free."""
        reserved = []
        while self._reserving and len(self._running) + len(self._reserved) < 2 * self.limits.max_batch_size:
            sequence = next(iter(self._reserving))
            if self.pool.pages_for(sequence.known + 1) > self._spare_pages():
                break
            self.pool.grow(sequence, sequence.known + 1)
            del self._reserving[sequence]
            self._reserved.add(sequence)
            reserved.append(sequence)
        return reserved

    def _admit(self, now: float, budget: int, prompts: list[Sequence]) -> list[Sequence]:
        room = Room(
            seats=self.limits.max_batch_size - len(self._running),
            pages=self._spare_pages(),
            tokens=budget,
            backlog=sum(prompt.uncomputed for prompt in prompts),
            idle=not self._running,
        )
        admitted = self._policy.admit(now, room)
        self._running += admitted
        return admitted

    def _plan_prompts(self, builder: BatchBuilder, prompts: list[Sequence], budget: int) -> None:
        if not prompts or budget < 1:
            return
        seats = self.limits.max_batch_size - len(builder.runs)
        for prompt, count in self._policy.share(prompts, budget, seats).items():
            builder.add(prompt, count)
            self.counters.prompt_slots += count
            self.counters.prefill_tokens += 0 if prompt.finished else count

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self.sequences[sequence.ticket]
        if not sequence.pages:
            self._policy.discard(sequence)
            self._reserving.pop(sequence, None)
            if sequence in self._preempted:
                self._preempted.remove(sequence)
        elif sequence in self._reserved:
            self._reserved.remove(sequence)
            self.pool.release(sequence)
        elif not self._policy.lockstep:
            self._running.remove(sequence)
            self.pool.release(sequence)
        elif all(member.finished for member in self._running):
            while self._running:
                self.pool.release(self._running.pop())
