"""A request's life: reserve on a decode worker, prefill elsewhere, collect the tokens, and retry.

Everything here runs on the router's event loop and never awaits, so each event is handled whole. `max_queue`
bounds the requests that have not started; the workers' seats and pages bound the rest.
"""

import logging
import time
from collections.abc import Callable

from cluster.errors import BatonError, Overloaded, Unavailable
from cluster.requests import TokenRequest
from cluster.rpc import LEASE_S
from protos.control_pb2 import Member, Membership
from protos.worker_pb2 import Report
from router.dispatch.fleet import Fleet, Worker
from router.dispatch.request import Request
from router.dispatch.session import Connect
from router.metrics import RequestMetrics

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 4
WORKER_WAIT_S = 120.0
RENEW_EVERY_S = LEASE_S / 6


class Dispatcher:
    def __init__(
        self,
        connect: Connect,
        metrics: RequestMetrics,
        max_queue: int,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.fleet = Fleet()
        self.kv_token_limit: int | None = None
        self.parked: dict[Request, float] = {}  # those that no worker can take, and since when
        self._connect = connect
        self._metrics = metrics
        self._max_queue = max_queue
        self._clock = clock
        self._members: dict[str, Member] = {}
        self._by_ticket: dict[int, Request] = {}
        self._unstarted: set[Request] = set()
        self._renewed_at = clock()

    def open(self, ask: TokenRequest) -> Request:
        if self.kv_token_limit is None:  # The request's length could not be checked.
            raise Unavailable("the workers are still loading the model")
        if len(self._unstarted) >= self._max_queue:
            self._metrics.requests.labels("refused").inc()
            raise Overloaded(
                f"{self._max_queue} requests are already waiting (--max-queue); try again shortly"
            )
        request = Request(ask, self._clock(), lambda request: self._end(request, "closed"))
        self._unstarted.add(request)
        self._advance(request)
        return request

    def update(self, membership: Membership) -> None:
        self._members = {member.id: member for member in membership.members if member.rank_addresses}
        gone = [worker for worker in self.fleet.workers.values() if worker.member.id not in self._members]
        for worker in gone:
            worker.answered = False  # so that one's requests are not retried on another of them
        for worker in gone:
            worker.transport.close()
            self._lost(worker)
        if profiles := [member.profile for member in self._members.values()]:
            self.kv_token_limit = min(p.kv_pages_total * p.compatibility.page_size for p in profiles)
        self._connect_members()

    def tick(self) -> None:
        """Call about once a second."""
        now = self._clock()
        self._connect_members()
        for request in [request for request, since in self.parked.items() if now - since > WORKER_WAIT_S]:
            self._end(request, "failed", Unavailable(f"no worker became ready within {WORKER_WAIT_S:.0f} s"))
        if now - self._renewed_at >= RENEW_EVERY_S:
            self._renewed_at = now
            for worker in self.fleet.workers.values():
                if worker.tickets:
                    worker.transport.commands().renewals.extend(worker.tickets)

    def close(self) -> None:
        for request in {*self._by_ticket.values(), *self.parked}:
            self._end(request, "failed", Unavailable("the server is shutting down"))
        for worker in self.fleet.workers.values():
            worker.transport.close()

    def _connect_members(self) -> None:
        for member in self._members.values():
            if member.id in self.fleet.workers:
                self.fleet.workers[member.id].member = member
            else:
                self._add_worker(member)
        self._unpark()

    def _unpark(self) -> None:
        for request in list(self.parked):
            self._advance(request)

    def _add_worker(self, member: Member) -> None:
        worker = self.fleet.workers[member.id] = Worker(member)
        worker.transport = self._connect(
            member, lambda r: self._on_report(worker, r), lambda: self._lost(worker)
        )

    def _advance(self, request: Request) -> None:
        """Gives a request the next worker that it needs, or parks it."""
        placed = self._place_prefill(request) if request.decoder else self._begin_attempt(request)
        if placed:
            self.parked.pop(request, None)
        else:
            self.parked.setdefault(request, self._clock())

    def _begin_attempt(self, request: Request) -> bool:
        if not self.fleet.can_serve():
            return False
        one_token_left = request.ask.max_tokens - len(request.tokens) == 1
        worker = self.fleet.least_loaded("colocated") or self.fleet.least_loaded(
            "prefill" if one_token_left else "decode"
        )
        assert worker
        request.new_attempt()
        self._by_ticket[request.ticket] = request
        submit = request.submission()
        if worker.member.role == "prefill":
            request.prefiller = worker
            worker.assign(request.ticket, request.length)
        else:
            request.decoder = worker
            submit.awaits_kv = worker.member.role == "decode"
            worker.assign(request.ticket, 1)
        worker.transport.commands().submits.append(submit)
        return True

    def _place_prefill(self, request: Request) -> bool:
        worker = self.fleet.least_loaded("prefill")
        if worker is None or request.decoder is None:
            return False
        submit = request.submission()
        submit.destination.worker_id = request.decoder.member.id
        submit.destination.rank_addresses.extend(request.decoder.member.rank_addresses)
        request.prefiller = worker
        worker.assign(request.ticket, request.length)
        worker.transport.commands().submits.append(submit)
        return True

    def _on_report(self, worker: Worker, report: Report) -> None:
        now = self._clock()
        if not worker.answered:
            worker.answered = True
            self._unpark()
        for ticket in report.admitted:
            if request := self._by_ticket.get(ticket):
                self._admitted(request, worker, now)
        for ticket, position, token_id in zip(
            report.tickets, report.positions, report.token_ids, strict=True
        ):
            if request := self._by_ticket.get(ticket):
                self._token(request, worker, position, token_id, now)
        for failure in report.failures:
            if failure.ticket in worker.tickets:
                self._retry(
                    self._by_ticket[failure.ticket], f"{worker.member.id} gave it up: {failure.reason}"
                )

    def _admitted(self, request: Request, worker: Worker, now: float) -> None:
        if worker.member.role != "decode":
            self._start(request, now)
        elif request.prefiller is None:
            self._advance(request)

    def _start(self, request: Request, now: float) -> None:
        self._unstarted.discard(request)
        request.started_at = request.started_at or now

    def _token(self, request: Request, worker: Worker, position: int, token_id: int, now: float) -> None:
        if request.prefiller and worker is request.decoder:
            # The decode worker has all of the KV, so the prefill worker's fate no longer matters.
            request.prefiller.withdraw(request.ticket)
            request.prefiller = None
            request.handed_off_at = request.handed_off_at or now
        if position != request.length:
            return  # Both workers report the token that they share.
        if request.tokens:
            self._metrics.inter_token.observe(now - request.last_token_at)
        else:
            self._start(request, now)
            request.first_token_at = now
            self._metrics.first_token.observe(now - request.accepted_at)
        if request.append(token_id, now):
            self._end(request, "finished")

    def _lost(self, worker: Worker) -> None:
        if self.fleet.workers.get(worker.member.id) is worker:
            del self.fleet.workers[worker.member.id]
            for ticket in list(worker.tickets):
                self._retry(self._by_ticket[ticket], f"{worker.member.id} was lost")

    def _retry(self, request: Request, cause: str) -> None:
        log.warning("request %s, attempt %d: %s", request.id, request.attempts, cause)
        if request.attempts >= MAX_ATTEMPTS:
            self._end(
                request, "failed", Unavailable(f"gave up after {request.attempts} attempts; last, {cause}")
            )
            return
        self._withdraw(request)
        self._metrics.migrations.inc()
        self._advance(request)

    def _withdraw(self, request: Request) -> None:
        self._by_ticket.pop(request.ticket, None)
        for worker in (request.prefiller, request.decoder):
            if worker:
                worker.withdraw(request.ticket)
        request.prefiller = request.decoder = None

    def _end(self, request: Request, outcome: str, error: BatonError | None = None) -> None:
        if request.ended:
            return
        self._withdraw(request)
        self._unstarted.discard(request)
        self.parked.pop(request, None)
        self._metrics.requests.labels(outcome).inc()
        self._metrics.prompt_tokens.inc(len(request.ask.prompt_ids))
        self._metrics.output_tokens.inc(len(request.tokens))
        request.end(error)
