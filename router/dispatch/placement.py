"""Decides which worker generates a request's answer, and which computes its prompt.

Placement reads the fleet and changes nothing: the dispatcher applies each decision. Every cost is in tokens.
"""

import math
from dataclasses import dataclass, replace

from cluster.config.settings import Role, Settings
from cluster.members import sends_to
from router.dispatch.attempt import Attempt
from router.dispatch.fleet import Fleet, Worker
from router.dispatch.request import RoutedRequest

# Local prefill shares steps with the decode worker's streams and slows them, so its tokens count this much.
LOCAL_PREFILL_SLOWDOWN = 2
# A CPU's step takes about as long as its tokens do, so there the streams add little to each chunk.
CPU_LOCAL_PREFILL_SLOWDOWN = 1.2
# The slowdown is far too low where a small step takes as long as a full one, so cap the steps of prompt work
# that a decode worker may queue. docs/benchmarks.md has the simulated sweep behind both values.
MAX_LOCAL_PREFILL_STEPS = 32
# Sending a token's KV to another node counts as this share of computing it.
CROSS_NODE_COST = 0.125
# After this many failed attempts, KV transfer may be the cause, so a request avoids it if the settings allow.
MAX_HAND_OFF_FAILURES = 2


@dataclass(frozen=True, slots=True)
class PlacementDecision:
    # The decode or colocated worker that generates the answer. None if the prefill worker does it all.
    decode_worker: Worker | None
    # The prefill worker that computes the prompt, if one does.
    prefill_worker: Worker | None = None
    # Otherwise the decode worker computes the prompt, provided that its cache lacks no more tokens than this.
    local_prefill_up_to: int = 0
    # The workers that were the best of their pools. Each moves to the back, so that ties go round.
    best_workers: tuple[Worker, ...] = ()


class Placer:
    def __init__(self, fleet: Fleet, settings: Settings) -> None:
        self._fleet = fleet
        self._allows_local_prefill = settings.disaggregate == "auto"
        # A flexible worker may be the only one, so it must do without a prefill worker in any mode.
        self._prefill_only = settings.roles == ["prefill"]
        self._needs_prefill_pool = self._prefill_only or not (self._allows_local_prefill or settings.workers)
        self._required_roles = [
            role for role in settings.roles if role != "prefill" or self._needs_prefill_pool
        ]

    def missing_roles(self) -> list[Role]:
        """The pools that requests need, and that have no ready worker."""
        return [role for role in self._required_roles if not self._fleet.ready[role]]

    @property
    def first_pool(self) -> list[Worker]:
        """The ready workers among which a new attempt is placed."""
        return self._fleet.ready["prefill"] if self._prefill_only else self._fleet.decode_pool

    def place_request(self, request: RoutedRequest) -> PlacementDecision:
        """Decides where a new attempt goes. No role may be missing."""
        pool, affinity = self.first_pool, request.affinity
        worker = affinity if affinity and affinity in pool else _least_loaded(pool, request)
        if self._prefill_only:
            return PlacementDecision(None, prefill_worker=worker, best_workers=(worker,))
        decision = self._decide_prefill(request, worker, reserved=None)
        assert decision
        if worker is affinity:
            return decision
        return replace(decision, best_workers=(worker, *decision.best_workers))

    def place_prompt(self, attempt: Attempt) -> PlacementDecision | None:
        """Decides for an attempt whose pages are reserved. None means: wait for a prefill worker."""
        assert attempt.decode_worker
        return self._decide_prefill(attempt.request, attempt.decode_worker, reserved=attempt)

    def _decide_prefill(
        self, request: RoutedRequest, worker: Worker, reserved: Attempt | None
    ) -> PlacementDecision | None:
        """Decides who computes the prompt of a request that is placed on `worker`. No other code does.

        It is asked before the submit, when the router can only predict what `worker` has cached, and again
        once `worker` has reserved pages and reported it. The first answer is a limit that the worker applies
        itself, so that a short prompt starts without another round trip.
        """
        short = worker.member.profile.local_prefill_tokens if self._allows_local_prefill else 0
        if reserved:
            uncached = reserved.missing_tokens
            if uncached <= reserved.local_prefill_up_to:
                return PlacementDecision(worker, local_prefill_up_to=uncached)
        else:
            uncached = request.uncached_tokens(worker)
            if worker.role == "colocated" or worker is request.affinity:
                return PlacementDecision(worker, local_prefill_up_to=uncached)
            if request.tokens_left > 1:  # KV is only sent to reserved pages, so the choice can wait for them.
                return PlacementDecision(worker, local_prefill_up_to=short)

        pool = [each for each in self._fleet.ready["prefill"] if sends_to(each.member, worker.member)]
        if self._allows_local_prefill and (uncached <= short or request.failures >= MAX_HAND_OFF_FAILURES):
            return PlacementDecision(worker, local_prefill_up_to=uncached)
        if not pool:
            return (
                None if self._needs_prefill_pool else PlacementDecision(worker, local_prefill_up_to=uncached)
            )
        best = _least_loaded(pool, request, reserved)
        if self._allows_local_prefill and _local_is_quicker(request, worker, uncached, best):
            return PlacementDecision(worker, local_prefill_up_to=uncached, best_workers=(best,))
        # Only an answer of one token gets here with no reservation, and that needs no decode worker.
        return PlacementDecision(worker if reserved else None, prefill_worker=best, best_workers=(best,))


def _least_loaded(pool: list[Worker], request: RoutedRequest, reserved: Attempt | None = None) -> Worker:
    """Returns the first of the workers with room for the request that has the least backlog, counting the
    tokens that it lacks of this request. If none has room, returns the one that is the least short of KV.

    A cached prefix therefore attracts requests only until its worker is behind by more than the prefix saves.
    With `reserved`, a worker also pays for sending the KV if the reservation is on another node.
    """
    priority_class = request.spec.background
    destination = reserved.decode_worker if reserved else None
    transfer_cost = math.ceil(CROSS_NODE_COST * reserved.missing_tokens) if reserved else 0

    def rank(worker: Worker) -> tuple[bool, int, int]:
        room, load = worker.room[priority_class], request.load_on(worker)
        crosses_nodes = destination is not None and worker.member.node != destination.member.node
        cost = load.prompt_tokens + transfer_cost * crosses_nodes
        if worker.role == "prefill":  # Its pages come free as its backlog is computed.
            return False, 0, math.ceil(_slowdown(worker) * (room.prompt_tokens + cost))
        cost += room.backlog
        return not room.holds(load.kv_tokens), max(0, load.kv_tokens - room.free_kv_tokens), cost

    return min([worker for worker in pool if worker not in request.excluded] or pool, key=rank)


def _local_is_quicker(
    request: RoutedRequest, decode_worker: Worker, uncached: int, prefill_worker: Worker
) -> bool:
    """Whether `decode_worker`, which lacks `uncached` tokens, would beat `prefill_worker` to them."""
    priority_class = request.spec.background
    local_queue = decode_worker.room[priority_class].prompt_tokens
    if local_queue > MAX_LOCAL_PREFILL_STEPS * decode_worker.member.profile.local_prefill_tokens:
        return False
    # The prefill worker's first step of backlog is already running, so it does not count as a queue.
    step_tokens = prefill_worker.member.profile.max_step_tokens
    remote_queue = max(0, prefill_worker.room[priority_class].prompt_tokens - step_tokens)
    remote_cost = _slowdown(prefill_worker) * (remote_queue + request.uncached_tokens(prefill_worker))
    return remote_cost > _slowdown(decode_worker) * (local_queue + uncached)


def _slowdown(worker: Worker) -> float:
    """Prompts get only small chunks beside streams. A prefill worker has streams if it has just switched."""
    room = worker.room[-1]
    if not (room.streams or (worker.role == "decode" and room.prompt_tokens)):
        return 1
    return CPU_LOCAL_PREFILL_SLOWDOWN if worker.member.profile.device == "cpu" else LOCAL_PREFILL_SLOWDOWN
