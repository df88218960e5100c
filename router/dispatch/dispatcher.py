"""A request's life: reserve pages on a decode worker, compute the prompt, collect the tokens, and retry.

The dispatcher does no I/O and never awaits, so each event is handled whole on the router's event loop.
`max_queue` bounds the requests that have not started. The workers' batch slots and pages bound the rest.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator

from cluster.autoscaling.policy import ANY_POOL
from cluster.config.settings import Role, Settings, queue_places, roles_in
from cluster.errors import BatonError, InvalidRequest, Overloaded, Unavailable
from cluster.requests import TokenRequest
from cluster.timeouts import LEASE_S, MOVE_AFTER_S, TICK_S, TRANSFER_TIMEOUT_S
from protos.control_pb2 import Member, Membership
from protos.routers_pb2 import PendingRequests
from protos.worker_pb2 import Failure, Report
from router.backend import TokenStream
from router.dispatch.attempt import Attempt, AttemptEvent, AttemptState
from router.dispatch.fair_queue import FairQueue
from router.dispatch.fleet import Fleet, LoadEstimate, Worker
from router.dispatch.placement import PlacementDecision, Placer
from router.dispatch.rebalancing import attempts_to_recall
from router.dispatch.request import RoutedRequest
from router.dispatch.session import Connect
from router.inputs.caller import NOBODY, Caller
from router.metrics.request_log import record_request
from router.metrics.requests import RequestMetrics
from router.metrics.summary import Outcome

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 4
RENEW_EVERY_S = LEASE_S / 6
# The first token and the KV may be this far apart, and a second more for each thousand tokens to be sent.
HAND_OFF_TIMEOUT_S = 3 * TRANSFER_TIMEOUT_S
SLOWEST_TRANSFER_TOKENS_PER_S = 1000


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
        self.pending: dict[RoutedRequest, float] = {}  # No worker can take them. The value is a deadline.
        self.unstarted_elsewhere = 0  # The other routers' share of the queue.
        self._connect = connect
        self._metrics = metrics
        self._settings = settings
        self._clock = clock
        self._on_pending = on_pending
        self._placer = Placer(self.fleet, settings)
        self._workers_cache = settings.caches_prefixes
        self._rebalances = (
            settings.batching == "continuous"
        )  # A padded batch is meant to wait until it is full.
        self._scale_to_zero = _roles_of(pool for pool, bounds in settings.bounds.items() if not bounds.least)
        self._members: dict[str, Member] = {}
        self._control_plane_id = ""
        self._attempts: dict[int, Attempt] = {}  # The live ones, by id.
        self._latest_attempt: dict[RoutedRequest, Attempt] = {}  # Live or withdrawn, until the request ends.
        self._unstarted = FairQueue(self.fleet, self._placer, settings)
        self._renewed_at = clock()

    @property
    def unstarted(self) -> int:
        return len(self._unstarted)

    @property
    def has_requests(self) -> bool:
        return bool(self._unstarted or self._latest_attempt)

    def ready(self) -> bool:
        """A pool that may scale to zero counts as ready, or no request would come to wake it."""
        return self._scale_to_zero.issuperset(self._placer.missing_roles())

    def state_of(self, request: RoutedRequest) -> AttemptState | None:
        """The state of the request's latest attempt. None before its first, and once it has ended."""
        attempt = self._latest_attempt.get(request)
        return attempt.state if attempt else None

    def pending_by_role(self) -> dict[str, PendingRequests]:
        """The pending requests, by the pool that they wait for."""
        by_role: dict[str, PendingRequests] = {}
        missing = self._placer.missing_roles()
        for request in self.pending:
            roles: list[Role] = ["prefill"] if self.state_of(request) is AttemptState.RESERVED else missing
            for role in roles:
                pending = by_role.setdefault(role, PendingRequests())
                pending.requests += 1
                pending.prompt_tokens += request.length
        if (held_back := self._unstarted.held_back()).requests:
            by_role[ANY_POOL] = held_back
        return by_role

    def check_room(self, background: bool, caller: Caller = NOBODY) -> None:
        if not self._unstarted.has_room(caller.key, background, self.unstarted_elsewhere):
            self._metrics.count("refused", caller.key)
            limit = queue_places(self._settings.max_queue, background)
            raise Overloaded(f"{limit} requests are already waiting (--max-queue); try again shortly")

    def open(
        self, spec: TokenRequest, leader: TokenStream | None = None, caller: Caller = NOBODY
    ) -> RoutedRequest:
        if self.kv_token_limit is None and not self._scale_to_zero:
            raise Unavailable("the workers are still loading the model")
        if not spec.is_follow_up:
            self.check_room(spec.background, caller)
        request = RoutedRequest(spec, self._clock(), self._on_close, caller)
        self._unstarted.join(request)
        self._take_back_surplus()
        if (
            self._workers_cache
            and isinstance(leader, RoutedRequest)
            and not leader.ended
            and self.state_of(leader) is not AttemptState.DECODING
        ):
            # Followers are all released at once, and hashing the prompt for each would stall the event loop.
            request.page_keys = leader.page_keys
            leader.followers.append(request)
        else:
            self._unstarted.line_up(request)
            self._place_due()
        return request

    def update(self, membership: Membership) -> None:
        self._members = {member.id: member for member in membership.members if member.address}
        self._control_plane_id = membership.control_plane_id
        absent = [worker for worker in self.fleet.workers.values() if worker.member.id not in self._members]
        gone = [worker for worker in absent if not worker.outranks_absence_from(membership)]
        for worker in gone:
            worker.connected = False  # All are marked first, so that no retry goes to another of them.
        if membership.pools:
            self._scale_to_zero = _roles_of(pool.role for pool in membership.pools if not pool.min_workers)
        if profiles := [member.profile for member in self._members.values()]:
            self.kv_token_limit = min(p.kv_pages_total * p.compatibility.page_size for p in profiles)
        self._connect_members()
        for worker in gone:
            worker.transport.close()
            self._on_lost(worker)

    def tick(self) -> None:
        """Reconnects, enforces timeouts, drains workers and renews leases. Call every `TICK_S`."""
        now = self._clock()
        self._connect_members()
        for request in [request for request, deadline in self.pending.items() if now > deadline]:
            limit = f"{self._settings.worker_wait:g} s" if request.spec.deadline_s is None else "the deadline"
            self._end(request, "failed", Unavailable(f"no worker became ready within {limit}"))
        for attempt in [attempt for attempt in self._attempts.values() if now > attempt.hand_off_deadline]:
            self._retry(attempt, "the hand-off from prefill to decode did not finish")
        for worker in self.fleet.workers.values():
            if worker.member.state == "draining":
                self._drain(worker, now)
        self._place_due()
        if now - self._renewed_at >= RENEW_EVERY_S:
            self._renewed_at = now
            for worker in self.fleet.workers.values():
                if worker.attempt_ids:
                    worker.transport.commands().renewals.extend(worker.attempt_ids)

    def close(self) -> None:
        requests = {*self._latest_attempt, *self.pending, *self._unstarted}
        for request in requests:
            request.followers.clear()
        for request in requests:
            self._end(request, "failed", Unavailable("the server is shutting down"))
        for worker in self.fleet.workers.values():
            worker.transport.close()

    # Workers that come and go.

    def _connect_members(self) -> None:
        for member in self._members.values():
            if member.id in self.fleet.workers:
                self._update_worker(self.fleet.workers[member.id], member)
            else:
                self._add_worker(member)
            self.fleet.workers[member.id].listed_by = self._control_plane_id
        self.fleet.refresh()
        self._place_pending()

    def _add_worker(self, member: Member) -> None:
        worker = self.fleet.add(member)
        worker.transport = self._connect(
            member, lambda report: self._on_report(worker, report), lambda: self._on_lost(worker)
        )
        worker.command(LoadEstimate(0))  # Any serial makes the worker report its capacity from now on.

    def _update_worker(self, worker: Worker, member: Member) -> None:
        """A worker that switches roles finishes what it has started, and gives back what still waits."""
        if worker.role != member.role:
            for attempt in map(self._attempts.__getitem__, worker.attempt_ids):
                if attempt.queued and attempt.queued.worker is worker:
                    attempt.recall()
        worker.member = member

    def _on_connected(self, worker: Worker) -> None:
        worker.connected = True
        self.fleet.refresh()
        self._place_pending()

    def _on_lost(self, worker: Worker) -> None:
        if self.fleet.workers.get(worker.member.id) is worker:
            del self.fleet.workers[worker.member.id]
            self.fleet.refresh()
            for attempt_id in list(worker.attempt_ids):
                self._retry(self._attempts[attempt_id], f"{worker.member.id} was lost")
            self._place_due()

    def _drain(self, worker: Worker, now: float) -> None:
        """Moves unstarted requests away at once. Running ones first get `MOVE_AFTER_S` to finish."""
        worker.draining_since = worker.draining_since or now
        self._requeue([attempt for attempt in self._unstarted_attempts() if attempt.id in worker.attempt_ids])
        if now - worker.draining_since >= MOVE_AFTER_S - TICK_S and not self._placer.missing_roles():
            for attempt_id in list(worker.attempt_ids):
                self._migrate(self._attempts[attempt_id], f"{worker.member.id} is draining")

    # Applying placement's decisions.

    def _place(self, request: RoutedRequest) -> None:
        """Gives a request the next worker that it needs, or leaves it pending."""
        attempt = self._latest_attempt.get(request)
        if attempt and attempt.state is AttemptState.RESERVED:
            decision = self._placer.place_prompt(attempt)
            if decision is None:
                self._leave_pending(request)
                return
            self._begin_prefill(attempt, decision)
        else:
            if self._placer.missing_roles():
                self._leave_pending(request)
                return
            if self._workers_cache:
                request.hash_pages(self._placer.first_pool[0].member.profile.compatibility.page_size)
            decision = self._placer.place_request(request)
            self._begin_attempt(request, decision)
        for worker in decision.best_workers:
            self.fleet.move_to_back(worker)
        self.pending.pop(request, None)

    def _begin_attempt(self, request: RoutedRequest, decision: PlacementDecision) -> None:
        attempt = Attempt(request, decision.decode_worker, decision.local_prefill_up_to)
        self._attempts[attempt.id] = self._latest_attempt[request] = attempt
        request.attempts += 1
        request.affinity = None
        if decision.prefill_worker:
            attempt.submit_to_prefill(decision.prefill_worker)
        else:
            attempt.submit_to_decode()

    def _begin_prefill(self, attempt: Attempt, decision: PlacementDecision) -> None:
        if decision.prefill_worker:
            attempt.submit_to_prefill(decision.prefill_worker)
        else:
            attempt.prefill_locally()
            self._mark_started(attempt, self._clock())

    def _leave_pending(self, request: RoutedRequest) -> None:
        if request in self.pending:
            return
        if request.spec.deadline_s is None:
            self.pending[request] = self._clock() + self._settings.worker_wait
        else:  # It fails a tick early, while the client is still there to hear why.
            self.pending[request] = request.accepted_at + request.spec.deadline_s - TICK_S
        if self._on_pending:
            self._on_pending()

    def _place_pending(self) -> None:
        for request in list(self.pending):
            self._place(request)
        self._place_due()

    def _place_due(self) -> None:
        for request in self._unstarted.due(self._clock()):
            self._place(request)

    def _take_back_surplus(self) -> None:
        """No work is lost, so the attempts that this withdraws are not counted."""
        for request in self._unstarted.surplus(self._clock()):
            if (attempt := self._latest_attempt.pop(request, None)) and attempt.id in self._attempts:
                request.attempts -= 1
                self._withdraw(attempt)
            self.pending.pop(request, None)
            self._unstarted.line_up(request)

    def _release_followers(self, leader: RoutedRequest, affinity: Worker | None) -> None:
        followers, leader.followers = [request for request in leader.followers if not request.ended], []
        for follower in followers:
            follower.affinity = affinity
            self._unstarted.line_up(follower)
            self._place_due()

    # What workers report.

    def _on_report(self, worker: Worker, report: Report) -> None:
        now, attempts = self._clock(), self._attempts
        if not worker.connected:
            self._on_connected(worker)
        for attempt_id, tokens in report.cached_tokens.items():
            if attempt := attempts.get(attempt_id):
                attempt.record_cache_hit(worker, tokens)
        for attempt_id in report.admitted:
            if attempt := attempts.get(attempt_id):
                self._on_admitted(attempt, worker, now)
        for logprobs in report.logprobs:
            if attempt := attempts.get(logprobs.attempt_id):
                attempt.record_logprobs(logprobs)
        for attempt_id in report.kv_received:
            if attempt := attempts.get(attempt_id):
                self._on_prefill_progress(attempt, AttemptEvent.KV_RECEIVED, now)
        for attempt_id, position, token_id in zip(
            report.attempt_ids, report.positions, report.token_ids, strict=True
        ):
            if attempt := attempts.get(attempt_id):
                self._on_token(attempt, worker, position, token_id, now)
        for attempt_id, vector in report.vectors.items():
            if attempt := attempts.get(attempt_id):
                self._on_vector(attempt, vector, now)
        for failure in report.failures:
            if failure.attempt_id in worker.attempt_ids:
                self._on_failure(attempts[failure.attempt_id], worker, failure)
        if report.HasField("capacity"):
            worker.take_capacity(report.capacity)
        for attempt_id in report.returned:
            if attempt_id in worker.attempt_ids:
                self._on_returned(attempts[attempt_id], worker)
        if report.HasField("capacity") and self._rebalances:
            for attempt in attempts_to_recall(self.fleet.ready[worker.role], attempts.values()):
                attempt.recall()
        self._place_due()

    def _on_returned(self, attempt: Attempt, worker: Worker) -> None:
        """Places the request again. Nothing has failed, so the attempt does not count."""
        request = attempt.request
        if worker is attempt.prefill_worker and not (attempt.queued and attempt.queued.recalled):
            return
        if attempt.queued:  # The worker computed none of the prompt.
            worker.forget(request.page_keys[attempt.queued.cached_pages :])
        request.excluded, request.was_returned = (worker,), True
        if not (worker is attempt.prefill_worker and attempt.take_back_prompt()):
            request.attempts -= request.started_at is None
            if request.started_at is not None:
                request.record_restart(f"{worker.member.id} returned it", self._clock())
            self._withdraw(attempt)
        self._place(request)

    def _on_admitted(self, attempt: Attempt, worker: Worker, now: float) -> None:
        if attempt.queued and attempt.queued.worker is worker:
            attempt.queued = None
        if worker is not attempt.decode_worker or worker.role == "colocated":
            self._mark_started(attempt, now)
        elif attempt.transition(AttemptEvent.PAGES_RESERVED):
            self._place(attempt.request)

    def _on_token(self, attempt: Attempt, worker: Worker, position: int, token_id: int, now: float) -> None:
        if attempt.state is AttemptState.DECODING:
            self._deliver(attempt, position, token_id, now)
        elif worker is attempt.decode_worker:
            attempt.early_tokens.append((position, token_id))
            self._on_prefill_progress(attempt, AttemptEvent.DECODE_TOKEN, now)
        elif self._deliver(attempt, position, token_id, now):
            attempt.record.first_token_at = now
            self._on_prefill_progress(attempt, AttemptEvent.PREFILL_TOKEN, now)

    def _on_vector(self, attempt: Attempt, vector: bytes, now: float) -> None:
        self._begin_answer(attempt, now)
        attempt.record.first_token_at = attempt.request.last_token_at = now
        attempt.request.vector = vector
        self._end(attempt.request, "finished")

    def _on_prefill_progress(self, attempt: Attempt, event: AttemptEvent, now: float) -> None:
        """If the event completes the prefill, delivers the decode worker's tokens that waited for that."""
        if not attempt.transition(event):
            return
        if attempt.state is not AttemptState.DECODING:
            transfer_s = attempt.missing_tokens / SLOWEST_TRANSFER_TOKENS_PER_S
            attempt.hand_off_deadline = now + HAND_OFF_TIMEOUT_S + transfer_s
        else:
            attempt.finish_prefill(now)
            self._release_followers(attempt.request, attempt.decode_worker)
            for position, token_id in attempt.early_tokens:
                self._deliver(attempt, position, token_id, now)

    def _deliver(self, attempt: Attempt, position: int, token_id: int, now: float) -> bool:
        """Adds a token to the answer. Returns False, and drops it, if it is a repeat or follows the last."""
        request = attempt.request
        if position != request.length or request.ended:
            return False
        if request.tokens:
            self._metrics.itl.observe(now - request.last_token_at)
        else:
            self._begin_answer(attempt, now)
        if request.spec.top_logprobs is not None:
            request.logprobs.append(attempt.logprobs.pop(position))
        if request.append(token_id, now):
            self._end(request, "finished")
        return True

    def _begin_answer(self, attempt: Attempt, now: float) -> None:
        self._mark_started(attempt, now)
        attempt.record_first_token()
        attempt.request.first_token_at = now
        self._metrics.ttft.observe(now - attempt.request.accepted_at)

    def _mark_started(self, attempt: Attempt, now: float) -> None:
        request, record, worker = attempt.request, attempt.record, attempt.prompt_worker
        if worker and record.started_at is None:
            record.started_at, record.prompt_worker = now, worker.member.id
        if worker and request.started_at is None:
            self._unstarted.leave(request)
            request.started_at = now
            self._metrics.placements.labels(worker.role).inc()

    def _on_failure(self, attempt: Attempt, worker: Worker, failure: Failure) -> None:
        if failure.invalid:
            self._end(attempt.request, "failed", InvalidRequest(failure.reason))
        else:
            self._retry(attempt, f"{worker.member.id} gave it up: {failure.reason}")

    # Ending an attempt.

    def _unstarted_attempts(self) -> Iterator[Attempt]:
        return (attempt for request in self._unstarted if (attempt := self._latest_attempt.get(request)))

    def _requeue(self, attempts: list[Attempt]) -> None:
        """Places unstarted requests again, if they have somewhere to go. No work is lost, so the attempts
        that this withdraws are not counted."""
        if self._placer.missing_roles():
            return
        for attempt in attempts:
            if attempt.state is not AttemptState.WITHDRAWN:
                attempt.request.attempts -= 1
                self._withdraw(attempt)
        for attempt in attempts:
            self._place(attempt.request)

    def _retry(self, attempt: Attempt, cause: str) -> None:
        request = attempt.request
        request.failures += 1
        log.warning("request %s, attempt %d: %s", request.id, request.failures, cause)
        if request.failures >= MAX_ATTEMPTS:
            attempt.record.cause = cause
            self._end(request, "failed", Unavailable(f"gave up after {MAX_ATTEMPTS} attempts; last, {cause}"))
        else:
            request.excluded = (attempt.prefill_worker, attempt.decode_worker)
            self._migrate(attempt, cause)

    def _migrate(self, attempt: Attempt, cause: str) -> None:
        attempt.request.record_restart(cause, self._clock())
        self._withdraw(attempt)
        self._metrics.migrations.inc()
        self._place(attempt.request)

    def _withdraw(self, attempt: Attempt) -> None:
        self._attempts.pop(attempt.id, None)
        attempt.withdraw()

    def _on_close(self, request: RoutedRequest) -> None:
        self._end(request, "closed")
        self._place_due()

    def _end(self, request: RoutedRequest, outcome: Outcome, error: BatonError | None = None) -> None:
        if request.ended:
            return
        if attempt := self._latest_attempt.pop(request, None):
            self._withdraw(attempt)
        self._unstarted.leave(request)
        self.pending.pop(request, None)
        request.end(error)
        record_request(request.summary(outcome, self._clock()), self._metrics)
        self._release_followers(request, None)


def _roles_of(pools: Iterable[str]) -> set[Role]:
    return {role for pool in pools for role in roles_in(pool)}
