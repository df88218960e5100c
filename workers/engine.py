"""The loop at the heart of a worker: take messages, plan, run, commit, report.

One thread runs it, and only that thread touches the scheduler and the pages. gRPC threads and links reach
it through `inbox`, and it answers through each session's `reports`. Routers bound the first by what they
admit, and the links by their staging caps; leases bound the second, since a router that stops reading stops
renewing.
"""

import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Protocol

from cluster import requests
from cluster.errors import InvalidRequest
from protos.rank_pb2 import Arrival, Departure, Notice, Send, Store
from protos.worker_pb2 import Commands, Load, Report, Submit
from workers.batch import Batch, Draw
from workers.scheduling import sequence as scheduling
from workers.scheduling.plan import Plan, Token
from workers.scheduling.scheduler import Scheduler

LEASE_SWEEP_S = 1.0


class Step(Protocol):
    def result(self) -> list[int]: ...


class Executor(Protocol):
    overlaps: bool  # whether `execute` returns while the step still runs

    def execute(
        self, stores: Sequence[Store], sends: Sequence[Send], batch: Batch | None, draws: Sequence[Draw]
    ) -> Step | None: ...


@dataclass(eq=False)
class Session:
    """One router's stream. None in `reports` ends it."""

    reports: queue.SimpleQueue[Report | None] = field(default_factory=queue.SimpleQueue)


@dataclass(frozen=True, slots=True)
class Delivery:
    session: Session
    commands: Commands | None  # None once the stream has ended


Inbox = queue.SimpleQueue[Delivery | Notice]


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        inbox: Inbox,
        vocab_size: int,
        head_token_bytes: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.inbox = inbox
        self._scheduler = scheduler
        self._executor = executor
        self._vocab_size = vocab_size
        self._head_token_bytes = head_token_bytes
        self._clock = clock
        self._owners: dict[int, Session] = {}  # by ticket; finished ones stay until the router cancels them
        self._reports: dict[Session, Report] = {}
        self._stores: list[Store] = []
        self._in_flight: tuple[Plan, Step] | None = None
        self._next_sweep = 0.0

    def run(self) -> None:
        while True:
            if not self.step():
                self._wait_for_message()

    def step(self) -> bool:
        """False if there was nothing to compute."""
        now = self._clock()
        while not self.inbox.empty():
            self._handle(self.inbox.get(), now)
        self._expire_leases(now)

        plan = self._scheduler.plan(now)
        for ticket in plan.admitted:
            self._report_for(ticket).admitted.append(ticket)
        self._flush()

        stores, self._stores = self._stores, []
        step = self._executor.execute(stores, plan.sends, plan.batch, plan.draws)
        finishing = (plan, step) if step else None
        if self._executor.overlaps:
            finishing, self._in_flight = self._in_flight, finishing
        if finishing:
            self._report_tokens(self._scheduler.commit(finishing[0], finishing[1].result()))
            self._flush()
        return bool(step or finishing)

    def load(self) -> Load:
        """Safe from any thread: it reads only numbers and lengths."""
        scheduler = self._scheduler
        return Load(
            waiting=scheduler.waiting,
            running=scheduler.running,
            kv_pages_held=scheduler.pool.held,
            open_transfers=len(scheduler.window) + len(self._stores),
            counters=asdict(scheduler.counters),
        )

    def _wait_for_message(self) -> None:
        timeout = min(self._scheduler.wake_at(), self._next_sweep) - self._clock()
        try:
            message = self.inbox.get(timeout=max(timeout, 0))
        except queue.Empty:
            return
        self._handle(message, self._clock())

    def _handle(self, message: Delivery | Notice, now: float) -> None:
        if isinstance(message, Notice):
            if message.HasField("arrival"):
                self._arrived(message.arrival)
            else:
                self._departed(message.departure)
        elif message.commands is None:
            for ticket in [ticket for ticket, owner in self._owners.items() if owner is message.session]:
                self._drop(ticket)
        else:
            for submit in message.commands.submits:
                self._submit(message.session, submit, now)
            for ticket in message.commands.cancels:
                self._drop(ticket)
            for ticket in message.commands.renewals:
                self._scheduler.renew(ticket, now)

    def _submit(self, session: Session, submit: Submit, now: float) -> None:
        if submit.ticket in self._owners:
            return
        self._owners[submit.ticket] = session
        how = submit.sampling
        sequence = scheduling.Sequence(
            ticket=submit.ticket,
            tokens=list(submit.token_ids),
            max_tokens=submit.max_tokens,
            stop_ids=frozenset(submit.stop_ids),
            sampling=requests.Sampling(
                how.temperature, min(how.top_k, self._vocab_size), how.top_p, how.min_p, how.seed
            ),
            awaits_kv=submit.awaits_kv,
            destination=submit.destination if submit.destination.rank_addresses else None,
        )
        try:
            if max(sequence.tokens, default=0) >= self._vocab_size:
                raise InvalidRequest("a token is outside the vocabulary")
            self._scheduler.add(sequence, now)
        except InvalidRequest as error:
            self._fail(submit.ticket, str(error))

    def _arrived(self, arrival: Arrival) -> None:
        piece = arrival.piece
        slots, first_token = self._scheduler.receive(piece)
        self._stores.append(Store(rank=arrival.rank, buffer_id=arrival.buffer_id, slots=slots))
        self._scheduler.counters.kv_transfer_bytes += (
            piece.head_count * piece.token_count * self._head_token_bytes
        )
        if first_token:
            self._report_tokens([first_token])

    def _departed(self, departure: Departure) -> None:
        ticket = self._scheduler.window.close(departure.send_id)
        if departure.failure:
            self._fail(ticket, departure.failure)

    def _expire_leases(self, now: float) -> None:
        if now >= self._next_sweep:
            self._next_sweep = now + LEASE_SWEEP_S
            for ticket in self._scheduler.expire(now):
                self._fail(ticket, "its lease expired")

    def _fail(self, ticket: int, reason: str) -> None:
        if ticket in self._owners:
            self._report_for(ticket).failures.add(ticket=ticket, reason=reason)
            self._drop(ticket)

    def _drop(self, ticket: int) -> None:
        self._scheduler.cancel(ticket)
        self._owners.pop(ticket, None)

    def _report_tokens(self, tokens: list[Token]) -> None:
        for ticket, position, token_id in tokens:
            report = self._report_for(ticket)
            report.tickets.append(ticket)
            report.positions.append(position)
            report.token_ids.append(token_id)

    def _report_for(self, ticket: int) -> Report:
        session = self._owners[ticket]
        if session not in self._reports:
            self._reports[session] = Report()
        return self._reports[session]

    def _flush(self) -> None:
        for session, report in self._reports.items():
            session.reports.put(report)
        self._reports.clear()
