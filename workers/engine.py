"""The loop at the heart of a worker: take messages, plan, run, commit, report.

One thread runs it, and only that thread touches the scheduler and the pages. gRPC threads, links and the
thread that compiles grammars reach it through `inbox`, and it answers through each session's `reports`.
Routers bound the first by what they admit, and the links by their staging caps; leases bound the second,
since a router that stops reading stops renewing.
"""

import queue
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Protocol

from cluster.errors import InvalidRequest
from protos.rank_pb2 import Arrival, Departure, Notice, Send, Store
from protos.worker_pb2 import Commands, Load, Submit
from workers.batch import Batch, Details, Draw
from workers.reports import Reports, Session
from workers.scheduling import sequence as scheduling
from workers.scheduling.plan import Plan
from workers.scheduling.scheduler import Scheduler

if TYPE_CHECKING:
    from workers.steering.steerer import Steerer

LEASE_SWEEP_S = 1.0
GRAMMAR_THREADS = 2


class Step(Protocol):
    def result(self) -> list[int]: ...

    def details(self) -> Details: ...


class Executor(Protocol):
    overlaps: bool  # whether `execute` returns while the step still runs

    def execute(
        self, stores: Sequence[Store], sends: Sequence[Send], batch: Batch | None, draws: Sequence[Draw]
    ) -> Step | None: ...


@dataclass(frozen=True, slots=True)
class Delivery:
    session: Session
    commands: Commands | None  # None once the stream has ended


@dataclass(frozen=True, slots=True)
class Compiled:
    submit: Submit
    steerer: "Future[Steerer]"


Inbox = queue.SimpleQueue[Delivery | Notice | Compiled]


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        inbox: Inbox,
        vocab_size: int,
        head_token_bytes: int,
        build_steerer: Callable[[Submit], "Steerer"],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.inbox = inbox
        self._scheduler = scheduler
        self._executor = executor
        self._vocab_size = vocab_size
        self._head_token_bytes = head_token_bytes
        self._build_steerer = build_steerer
        self._clock = clock
        self._reports = Reports()
        self._compiler = ThreadPoolExecutor(GRAMMAR_THREADS, thread_name_prefix="grammar")
        self._compiling: dict[int, Future[Steerer]] = {}
        self._stores: list[Store] = []
        self._in_flight: list[tuple[Plan, Step]] = []
        self._next_sweep = 0.0
        self._turns = 0

    def run(self) -> None:
        while True:
            if not self.step():
                self._wait_for_message()

    def step(self) -> bool:
        """False if there was nothing to compute."""
        now = self._clock()
        self._turns += 1
        while not self.inbox.empty():
            self._handle(self.inbox.get(), now)
        self._expire_leases(now)

        plan = self._scheduler.plan(now)
        for ticket, tokens in plan.cached.items():
            self._reports.about(ticket).cached_tokens[ticket] = tokens
        for ticket in plan.admitted:
            self._reports.about(ticket).admitted.append(ticket)
        self._reports.flush()

        stores, self._stores = self._stores, []
        if step := self._executor.execute(stores, plan.sends, plan.batch, plan.draws):
            self._in_flight.append((plan, step))
        if not self._in_flight:
            return False
        left_running = bool(step) and self._executor.overlaps and not plan.steered
        while len(self._in_flight) > left_running:
            self._commit(*self._in_flight.pop(0))
        self._scheduler.counters.busy_seconds += self._clock() - now
        return True

    def load(self) -> Load:
        """Safe from any thread."""
        load = self._scheduler.load()
        load.waiting += len(self._compiling)
        load.open_transfers += len(self._stores)
        load.turns = self._turns
        load.counters.update(asdict(self._scheduler.counters))
        return load

    def _commit(self, plan: Plan, step: Step) -> None:
        token_ids = step.result()
        if plan.detailed:
            details = step.details()
            for row, reason in details.failures.items():
                self._fail(plan.sampled[row].ticket, reason, invalid=True)
            drawn = [((plan.sampled[r], plan.draws[r].position), s) for r, s in details.draw_scores.items()]
            for (sequence, position), score in [
                *zip(plan.scored, details.prompt_scores, strict=True),
                *drawn,
            ]:
                if not sequence.finished:
                    self._reports.add_score(sequence.ticket, position, score)
        self._reports.add_tokens(self._scheduler.commit(plan, token_ids))
        self._reports.flush()

    def _wait_for_message(self) -> None:
        timeout = min(self._scheduler.wake_at(), self._next_sweep) - self._clock()
        try:
            message = self.inbox.get(timeout=max(timeout, 0))
        except queue.Empty:
            return
        self._handle(message, self._clock())

    def _handle(self, message: Delivery | Notice | Compiled, now: float) -> None:
        if isinstance(message, Compiled):
            if self._compiling.get(message.submit.ticket) is message.steerer:
                del self._compiling[message.submit.ticket]
                self._add(message.submit, lambda _: message.steerer.result(), now)
        elif isinstance(message, Notice):
            if message.HasField("arrival"):
                self._arrived(message.arrival)
            else:
                self._departed(message.departure, now)
        elif message.commands is None:
            for ticket in [t for t, owner in self._reports.owners.items() if owner is message.session]:
                self._drop(ticket)
        else:
            for submit in message.commands.submits:
                self._submit(message.session, submit, now)
            for ticket in message.commands.computes:
                self._scheduler.compute_here(ticket)
            for ticket in message.commands.cancels:
                self._drop(ticket)
            for ticket in message.commands.renewals:
                self._scheduler.renew(ticket, now)

    def _submit(self, session: Session, submit: Submit, now: float) -> None:
        if submit.ticket in self._reports.owners:
            return
        self._reports.owners[submit.ticket] = session
        if submit.steering.grammar:
            steerer = self._compiling[submit.ticket] = self._compiler.submit(self._build_steerer, submit)
            steerer.add_done_callback(lambda _: self.inbox.put(Compiled(submit, steerer)))
        else:
            self._add(submit, self._build_steerer, now)

    def _add(self, submit: Submit, steerer_of: Callable[[Submit], "Steerer"], now: float) -> None:
        sequence = scheduling.Sequence.submitted(submit, self._vocab_size)
        try:
            if max(sequence.tokens, default=0) >= self._vocab_size:
                raise InvalidRequest("a token is outside the vocabulary")
            if submit.HasField("steering"):
                sequence.steerer = steerer_of(submit)
            self._scheduler.add(sequence, now)
        except InvalidRequest as error:
            self._fail(submit.ticket, str(error), invalid=True)

    def _arrived(self, arrival: Arrival) -> None:
        piece = arrival.piece
        slots, first_token = self._scheduler.receive(arrival)
        self._stores.append(Store(rank=arrival.rank, buffer_id=arrival.buffer_id, slots=slots))
        self._scheduler.counters.kv_transfer_bytes += (
            piece.head_count * piece.token_count * self._head_token_bytes
        )
        if first_token:
            self._reports.add_tokens([first_token])

    def _departed(self, departure: Departure, now: float) -> None:
        ticket = self._scheduler.window.close(departure.send_id, now)
        if departure.failure:
            self._fail(ticket, departure.failure)

    def _expire_leases(self, now: float) -> None:
        if now >= self._next_sweep:
            self._next_sweep = now + LEASE_SWEEP_S
            for ticket in self._scheduler.expire(now):
                self._fail(ticket, "its lease expired")

    def _fail(self, ticket: int, reason: str, *, invalid: bool = False) -> None:
        if ticket in self._reports.owners:
            self._reports.about(ticket).failures.add(ticket=ticket, reason=reason, invalid=invalid)
            self._drop(ticket)

    def _drop(self, ticket: int) -> None:
        self._scheduler.cancel(ticket)
        self._reports.owners.pop(ticket, None)
        if steerer := self._compiling.pop(ticket, None):
            steerer.cancel()
