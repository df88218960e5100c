"""A request's life: reserve on a decode worker, prefill there or elsewhere, collect the tokens, and retry.

Everything here runs on the router's event loop and never awaits, so each event is handled whole. `max_queue`
bounds the requests that have not started; the workers' seats and pages bound the rest.
"""

import logging
import time
from collections.abc import Callable

from cluster.config.settings import Role, Settings, queue_places
from cluster.errors import BatonError, InvalidRequest, Overloaded, Unavailable
from cluster.requests import Held, TokenRequest
from cluster.timeouts import LEASE_S, MOVE_AFTER_S, TICK_S
from protos.control_pb2 import Member, Membership
from protos.worker_pb2 import Failure, Report
from router.backend import TokenStream
from router.dispatch.fleet import Fleet, Worker
from router.dispatch.placement import Placer
from router.dispatch.request import Request
from router.dispatch.session import Connect
from router.metrics.request_log import account_for
from router.metrics.requests import RequestMetrics

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 4
RENEW_EVERY_S = LEASE_S / 6


class Dispatcher:
    def __init__(
        self,
        connect: Connect,
        metrics: RequestMetrics,
        settings: Settings,
        clock: Callable[[], float] = time.monotonic,
        on_pending: Callable[[], None] | None = None,
    ) -> None:
        self.fleet = Fleet()
        self.kv_token_limit: int | None = None
        self.pending: dict[Request, float] = {}  # those that no worker can take, and until when they wait
        self.unstarted_elsewhere = 0  # at other routers
        self._connect = connect
        self._metrics = metrics
        self._settings = settings
        self._clock = clock
        self._on_pending = on_pending
        self._placer = Placer(self.fleet, settings)
        self._sleepers: set[str] = {role for role, bounds in settings.bounds.items() if not bounds.least}
        self._members: dict[str, Member] = {}
        self._by_attempt_id: dict[int, Request] = {}
        self._unstarted: dict[Request, None] = {}  # oldest first
        self._renewed_at = clock()

    @property
    def unstarted(self) -> int:
        return len(self._unstarted)

    def ready(self) -> bool:
        """A pool that may be empty counts as ready, or no request would come to wake it."""
        return self._sleepers.issuperset(self._placer.missing())

    def held(self) -> dict[Role, Held]:
        """The parked requests, by the pool that they wait for."""
        held: dict[Role, Held] = {}
        missing = self._placer.missing()
        for request in self.pending:
            waits_for: list[Role] = ["prefill"] if request.decoder else missing
            for role in waits_for:
                requests, tokens = held.get(role, (0, 0))
                held[role] = Held(requests + 1, tokens + request.length)
        return held

    def check_room(self, background: bool) -> None:
        limit = queue_places(self._settings.max_queue, background)
        if len(self._unstarted) + self.unstarted_elsewhere >= limit:
            self._metrics.requests.labels("refused").inc()
            raise Overloaded(f"{limit} requests are already waiting (--max-queue); try again shortly")

    def open(self, ask: TokenRequest, leader: TokenStream | None = None) -> Request:
        if self.kv_token_limit is None and not self._sleepers:
            raise Unavailable("the workers are still loading the model")
        self.check_room(ask.background)
        request = Request(ask, self._clock(), lambda request: self._end(request, "closed"))
        self._unstarted[request] = None
        if self._placer.caches and isinstance(leader, Request) and not (leader.decoding or leader.ended):
            request.keys = leader.keys  # Followers start all at once, too many to hash for each.
            leader.followers.append(request)
        else:
            self._advance(request)
        return request

    def update(self, membership: Membership) -> None:
        self._members = {member.id: member for member in membership.members if member.rank_addresses}
        gone = [worker for worker in self.fleet.workers.values() if worker.member.id not in self._members]
        for worker in gone:
            worker.answered = False  # so that one's requests are not retried on another of them
        if membership.pools:
            self._sleepers = {pool.role for pool in membership.pools if not pool.min_workers}
        if profiles := [member.profile for member in self._members.values()]:
            self.kv_token_limit = min(p.kv_pages_total * p.compatibility.page_size for p in profiles)
        self._connect_members()
        for worker in gone:
            worker.transport.close()
            self._lost(worker)

    def tick(self) -> None:
        """Call every `TICK_S`."""
        now = self._clock()
        self._connect_members()
        for request in [request for request, until in self.pending.items() if now > until]:
            limit = f"{self._settings.worker_wait:g} s" if request.ask.deadline_s is None else "the deadline"
            self._end(request, "failed", Unavailable(f"no worker became ready within {limit}"))
        for worker in self.fleet.workers.values():
            if worker.member.state == "draining":
                self._relieve(worker, now)
        if now - self._renewed_at >= RENEW_EVERY_S:
            self._renewed_at = now
            for worker in self.fleet.workers.values():
                if worker.attempt_ids:
                    worker.transport.commands().renewals.extend(worker.attempt_ids)

    def close(self) -> None:
        requests = {*self._by_attempt_id.values(), *self.pending, *self._unstarted}
        for request in requests:
            request.followers.clear()
        for request in requests:
            self._end(request, "failed", Unavailable("the server is shutting down"))
        for worker in self.fleet.workers.values():
            worker.transport.close()

    def _connect_members(self) -> None:
        for member in self._members.values():
            if member.id in self.fleet.workers:
                self.fleet.workers[member.id].member = member
            else:
                self._add_worker(member)
        self._place_pending()

    def _place_pending(self) -> None:
        self.fleet.refresh()
        for request in list(self.pending):
            self._advance(request)

    def _add_worker(self, member: Member) -> None:
        worker = self.fleet.workers[member.id] = Worker(member)
        worker.transport = self._connect(
            member, lambda r: self._on_report(worker, r), lambda: self._lost(worker)
        )

    def _advance(self, request: Request) -> None:
        """Gives a request the next worker that it needs, or parks it."""
        if self._placer.place_prompt(request) if request.decoder else self._placer.begin_attempt(request):
            self._by_attempt_id[request.attempt_id] = request
            self.pending.pop(request, None)
            if request.reserved and not request.prefiller:
                self._start(request, self._clock())
        elif request not in self.pending:
            deadline_s = request.ask.deadline_s
            self.pending[request] = (
                self._clock() + self._settings.worker_wait
                if deadline_s is None
                else request.accepted_at + deadline_s - TICK_S  # while the client can still be told why
            )
            if self._on_pending:
                self._on_pending()

    def _on_report(self, worker: Worker, report: Report) -> None:
        now = self._clock()
        if not worker.answered:
            worker.answered = True
            self.fleet.refresh()
            self._requeue(
                [request for request in self._unstarted if request.attempt_id]
            )  # It takes its share.
            self._place_pending()
        for attempt_id, tokens in report.cached_tokens.items():
            if request := self._by_attempt_id.get(attempt_id):
                request.take_cache_hit(worker, tokens)
        for attempt_id in report.admitted:
            if request := self._by_attempt_id.get(attempt_id):
                self._admitted(request, worker, now)
        for score in report.logprobs:
            if request := self._by_attempt_id.get(score.attempt_id):
                request.take_logprobs(score)
        for attempt_id in report.kv_received:
            if (request := self._by_attempt_id.get(attempt_id)) and not request.decoding:
                request.kv_received = True
                if not request.awaits_prefiller:
                    self._decoding(request, now)
        for attempt_id, position, token_id in zip(
            report.attempt_ids, report.positions, report.token_ids, strict=True
        ):
            if request := self._by_attempt_id.get(attempt_id):
                self._token(request, worker, position, token_id, now)
        for failure in report.failures:
            if failure.attempt_id in worker.attempt_ids:
                self._given_up(self._by_attempt_id[failure.attempt_id], worker, failure)

    def _admitted(self, request: Request, worker: Worker, now: float) -> None:
        if worker.member.role != "decode":
            self._start(request, now)
        elif not request.reserved:
            request.reserved = True
            self._advance(request)

    def _start(self, request: Request, now: float) -> None:
        if request.started_at is None and (worker := request.prefiller or request.decoder):
            del self._unstarted[request]
            request.started_at = now
            self._metrics.placements.labels(worker.member.role).inc()

    def _token(self, request: Request, worker: Worker, position: int, token_id: int, now: float) -> None:
        if not request.decoding and worker is request.decoder:
            if request.awaits_prefiller:
                request.early_tokens.append((position, token_id))
                return
            self._decoding(request, now)
        if position != request.length or request.ended:
            return
        if request.tokens:
            self._metrics.inter_token.observe(now - request.last_token_at)
        else:
            self._start(request, now)
            request.first_token_at = now
            self._metrics.first_token.observe(now - request.accepted_at)
        if request.append(token_id, now):
            self._end(request, "finished")
        elif request.kv_received and not request.decoding and request.decoder:
            self._decoding(request, now)
            early, request.early_tokens, decoder = request.early_tokens, [], request.decoder
            for position, token_id in early:
                self._token(request, decoder, position, token_id, now)

    def _decoding(self, request: Request, now: float) -> None:
        """The decode worker has all of the KV, so a prefill worker's fate no longer matters."""
        request.decoding = True
        if request.prefiller:
            request.prefiller.withdraw(request.attempt_id)
            request.prefiller = None
            if request.submitted_length == len(request.ask.prompt_ids):
                request.handed_off_at = now
        request.charge_decoder(0)
        self._release_followers(request, request.decoder)

    def _release_followers(self, leader: Request, home: Worker | None) -> None:
        followers, leader.followers = [request for request in leader.followers if not request.ended], []
        for follower in followers:
            follower.home = home
            self._advance(follower)

    def _given_up(self, request: Request, worker: Worker, failure: Failure) -> None:
        if failure.invalid:
            self._end(request, "failed", InvalidRequest(failure.reason))
        else:
            self._retry(request, f"{worker.member.id} gave it up: {failure.reason}")

    def _lost(self, worker: Worker) -> None:
        if self.fleet.workers.get(worker.member.id) is worker:
            del self.fleet.workers[worker.member.id]
            self.fleet.refresh()
            for attempt_id in list(worker.attempt_ids):
                self._retry(self._by_attempt_id[attempt_id], f"{worker.member.id} was lost")

    def _relieve(self, worker: Worker, now: float) -> None:
        worker.draining_since = worker.draining_since or now
        self._requeue([request for request in self._unstarted if request.attempt_id in worker.attempt_ids])
        if now - worker.draining_since >= MOVE_AFTER_S - TICK_S and not self._placer.missing():
            for attempt_id in list(worker.attempt_ids):
                self._move(self._by_attempt_id[attempt_id])

    def _requeue(self, requests: list[Request]) -> None:
        """Places afresh requests on which no work is lost, if they have somewhere to go."""
        if self._placer.missing():
            return
        for request in requests:
            request.attempts -= request.attempt_id in self._by_attempt_id
            self._withdraw(request)
        for request in requests:
            self._advance(request)

    def _retry(self, request: Request, cause: str) -> None:
        request.failures += 1
        log.warning("request %s, attempt %d: %s", request.id, request.failures, cause)
        if request.failures >= MAX_ATTEMPTS:
            self._end(request, "failed", Unavailable(f"gave up after {MAX_ATTEMPTS} attempts; last, {cause}"))
        else:
            request.excluded = (request.prefiller, request.decoder)
            self._move(request)

    def _move(self, request: Request) -> None:
        self._withdraw(request)
        self._metrics.migrations.inc()
        self._advance(request)

    def _withdraw(self, request: Request) -> None:
        self._by_attempt_id.pop(request.attempt_id, None)
        for worker in (request.prefiller, request.decoder):
            if worker:
                worker.withdraw(request.attempt_id)
        request.prefiller = request.decoder = None

    def _end(self, request: Request, outcome: str, error: BatonError | None = None) -> None:
        if request.ended:
            return
        self._withdraw(request)
        self._unstarted.pop(request, None)
        self.pending.pop(request, None)
        request.end(error)
        account_for(request, outcome, self._metrics)
        self._release_followers(request, None)
