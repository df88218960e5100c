"""The scaling policy: how much each pool is asked to do, and how many workers it should therefore have.

It does no I/O and takes the time as an argument. Demand is counted in workers: 1 is as much as one can take.
Prompts are measured in seconds at a worker's own speed, and answers in batch slots and pages, so the same
thresholds serve a laptop and an H100.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cluster.config.settings import FLEXIBLE, PAGE_SIZE, Bounds
from protos.control_pb2 import Profile
from protos.routers_pb2 import PendingRequests
from protos.worker_pb2 import Load

# A pool grows when it is busier than the first share, and shrinks to a size that stays within the second.
# The gap between them keeps a steady load from making the pool grow and shrink by turns.
SCALE_UP_UTILISATION = 0.9
SCALE_DOWN_UTILISATION = 0.7
# This many seconds of queued prompts count as one worker. A shorter queue is gone before another could start.
FULL_BACKLOG_S = 4.0
# Routers report under this name the requests that wait for their turn, rather than for a pool to start.
ANY_POOL = "any"


class WorkerLoad(NamedTuple):
    """The load of one worker. A draining worker counts too, since its work will fall to the others."""

    role: str
    profile: Profile
    load: Load


@dataclass(frozen=True)
class Observation:
    workers: Sequence[WorkerLoad]
    pending: Mapping[str, PendingRequests]  # requests at the routers, by the pool that they wait for
    batch_slots: int  # of one worker
    prompt_speed: float  # tokens a second that a worker computes in full steps
    prompt_throughput: Mapping[str, float] = field(default_factory=dict)  # recent tokens a second, by role
    active_roles: frozenset[str] = frozenset()  # roles that ran a step since the last observation
    prefilling_roles: frozenset[str] = frozenset()  # roles whose steps had prompt tokens
    local_prefill: bool = False  # whether decode workers take prompts that the prefill pool cannot


class Demand(NamedTuple):
    workers: float
    reason: str
    in_use: bool = True  # a pool that is in use needs a worker, however little it has to do


IDLE = Demand(0.0, "idle", in_use=False)


def demand(role: str, observed: Observation) -> Demand:
    measures = {
        "prefill": _prefill_demands,
        "decode": _decode_demands,
        "colocated": _colocated_demands,
        FLEXIBLE: _flexible_demands,
    }[role](_with_any_pool_assigned(observed, role))
    return max(measures, key=lambda measure: measure.workers, default=IDLE)


def role_demands(observed: Observation) -> tuple[float, float]:
    """What prefill and decode need of flexible workers. These react sooner than `demand`.

    Decode's measure is also stricter. Its queue is often only the other end of prefill's, and would keep from
    prefill the very workers that could shorten it.
    """
    prefill_pool, decode_pool = _pool(observed, "prefill"), _pool(observed, "decode")
    busy = sum(bool(worker.load.queued_prompt_tokens) for worker in prefill_pool)
    if busy == len(prefill_pool):  # What decode workers prefill is then overflow.
        observed = replace(observed, prompt_throughput={"prefill": sum(observed.prompt_throughput.values())})
    # The prompts that are being computed hold pages on decode workers, unlike those that only wait.
    under_way = min(1, busy / max(1, sum(worker.load.reserved for worker in decode_pool)))
    requests, kv = 0, 0.0
    for _, profile, load in decode_pool:
        pages = _generating_pages(load) + under_way * load.kv_pages_reserved
        requests += load.generating
        if load.generating >= min(load.running, profile.max_batch_size):
            requests, pages = requests + load.waiting, pages + load.reserving_tokens / PAGE_SIZE
        kv += pages / profile.kv_pages_total
    return max(busy, demand("prefill", observed).workers), max(requests / observed.batch_slots, kv)


def _with_any_pool_assigned(observed: Observation, role: str) -> Observation:
    """Counts the requests that wait for their turn as the queue of the pool that holds them up.

    Without decode workers there is only one pool, which is that of `role`.
    """
    if not (waiting := observed.pending.get(ANY_POOL)):
        return observed
    if decode_pool := _pool(observed, "decode"):
        role = "decode" if any(_is_bottleneck(worker, observed) for worker in decode_pool) else "prefill"
    own = observed.pending.get(role, PendingRequests())
    total = PendingRequests(
        requests=own.requests + waiting.requests, prompt_tokens=own.prompt_tokens + waiting.prompt_tokens
    )
    return replace(observed, pending={**observed.pending, role: total})


def _prefill_demands(observed: Observation) -> list[Demand]:
    pool, decode_pool = _pool(observed, "prefill"), _pool(observed, "decode")
    pending = observed.pending.get("prefill", PendingRequests())
    tokens = pending.prompt_tokens + sum(worker.load.queued_prompt_tokens for worker in pool)
    for worker in decode_pool:
        if not _is_bottleneck(worker, observed):
            tokens += worker.load.reserving_tokens
            tokens += worker.load.queued_prompt_tokens if observed.local_prefill else 0
    roles = {"prefill", "decode"} if observed.local_prefill else {"prefill"}
    # A request that waits for a decode worker will need prefill next, so the two pools wake together.
    pending_decode = observed.pending.get("decode", PendingRequests())
    expected = pending_decode.requests or any(worker.load.reserved for worker in decode_pool)
    if not (tokens or pending.requests or expected or roles & observed.prefilling_roles or _has_work(pool)):
        return []
    return _prompt_demands(observed, tokens, observed.prompt_throughput.get("prefill", 0))


def _decode_demands(observed: Observation) -> list[Demand]:
    pool, pending = _pool(observed, "decode"), observed.pending.get("decode", PendingRequests())
    if not (pending.requests or "decode" in observed.active_roles or _has_work(pool)):
        return []
    waiting, kv = pending.requests, 0.0
    for worker in pool:
        pages = _generating_pages(worker.load)
        if _is_bottleneck(worker, observed):
            waiting += worker.load.waiting + _local_prefills(worker.load)
            pages = max(pages + worker.load.reserving_tokens / PAGE_SIZE, _expected_pages(worker))
        kv += pages / worker.profile.kv_pages_total
    return _answer_demands(observed, sum(worker.load.generating for worker in pool), waiting, kv)


def _colocated_demands(observed: Observation) -> list[Demand]:
    pool, pending = _pool(observed, "colocated"), observed.pending.get("colocated", PendingRequests())
    if not (pending.requests or "colocated" in observed.active_roles or _has_work(pool)):
        return []
    tokens = pending.prompt_tokens + sum(worker.load.queued_prompt_tokens for worker in pool)
    running = sum(worker.load.running for worker in pool)
    waiting = pending.requests + sum(worker.load.waiting for worker in pool)
    kv = sum(
        max(worker.load.kv_pages_held, _expected_pages(worker)) / worker.profile.kv_pages_total
        for worker in pool
    )
    return [
        *_answer_demands(observed, running, waiting, kv),
        *_prompt_demands(observed, tokens, observed.prompt_throughput.get("colocated", 0)),
    ]


def _flexible_demands(observed: Observation) -> list[Demand]:
    prefill, decode = (
        max(demands(observed), key=lambda each: each.workers, default=IDLE)
        for demands in (_prefill_demands, _decode_demands)
    )
    if not (prefill.in_use or decode.in_use):
        return []
    local_prefill = observed.prompt_throughput.get("decode", 0) / observed.prompt_speed
    total = prefill.workers + decode.workers + local_prefill
    return [Demand(total, f"for prefill, {prefill.reason}; for decode, {decode.reason}")]


def _prompt_demands(observed: Observation, tokens: int, throughput: float) -> list[Demand]:
    speed, backlog_s = observed.prompt_speed, tokens / observed.prompt_speed
    return [
        Demand(
            backlog_s / FULL_BACKLOG_S, f"{tokens:,} prompt tokens queued, {backlog_s:.1f} s for one worker"
        ),
        Demand(
            throughput / speed,
            f"{throughput:,.0f} prompt tokens a second, and a worker computes {speed:,.0f}",
        ),
    ]


def _answer_demands(observed: Observation, running: int, waiting: int, kv: float) -> list[Demand]:
    return [
        Demand(
            (running + waiting) / observed.batch_slots,
            f"{running:,} running and {waiting:,} waiting, "
            f"and a worker has {observed.batch_slots:,} batch slots",
        ),
        Demand(kv, f"requests need {kv:.0%} of one worker's KV"),
    ]


def _is_bottleneck(decode_worker: WorkerLoad, observed: Observation) -> bool:
    """Whether a decode worker's queue waits for that worker, rather than for want of prefill workers.

    A decode worker limits its reservations, so a slow prefill pool also makes its queue grow.
    """
    load, profile = decode_worker.load, decode_worker.profile
    only_short_prompts = 0 < load.queued_prompt_tokens <= _local_prefills(load) * profile.local_prefill_tokens
    if observed.local_prefill and only_short_prompts and not load.reserved:
        return True
    in_prompt = load.running - load.generating
    if load.generating <= in_prompt:
        return False
    batch_is_full = load.running >= profile.max_batch_size
    return batch_is_full or not in_prompt or _generating_pages(load) > profile.kv_pages_total / 2


def _expected_pages(worker: WorkerLoad) -> int:
    """Requests may wait for pages that are free now, but that running answers will grow into."""
    lacking = worker.load.kv_pages_lacking
    return worker.profile.kv_pages_total + lacking if lacking and worker.load.waiting else 0


def _local_prefills(load: Load) -> int:
    return max(load.running - load.reserved - load.generating, 0)


def _generating_pages(load: Load) -> float:
    """Estimates the pages of generating requests, taking every unreserved request to be of the same size."""
    unreserved = max(load.running - load.reserved, load.generating, 1)
    return max(load.kv_pages_held - load.kv_pages_reserved, 0) * load.generating / unreserved


def _pool(observed: Observation, role: str) -> list[WorkerLoad]:
    return [worker for worker in observed.workers if worker.role == role]


def _has_work(pool: Sequence[WorkerLoad]) -> bool:
    return any(w.load.waiting or w.load.running or w.load.open_transfers for w in pool)


class Delays(NamedTuple):
    up_s: float
    down_s: float


@dataclass(frozen=True)
class PoolTarget:
    """The size that a pool should have, and the history that the next decision needs.

    The size includes workers that are still starting, so one burst of demand adds workers only once.
    """

    size: int
    needed_at: Mapping[int, float]  # for each size, when the demand last needed that many workers
    short_since: float | None = None  # since when the demand has needed more than `size`

    @classmethod
    def at(cls, size: int, now: float) -> "PoolTarget":
        return cls(size, {size: now})


def next_target(target: PoolTarget, wanted: Demand, bounds: Bounds, delays: Delays, now: float) -> PoolTarget:
    """A pool grows once it has been too small for all of `delays.up_s`, but gets its first worker at once.
    It shrinks to the smallest size that would have been enough for all of `delays.down_s`."""
    if not bounds.least <= target.size <= bounds.most:
        return PoolTarget.at(_clamp(bounds, target.size), now)
    at_least = _clamp(bounds, _workers_for(wanted, SCALE_UP_UTILISATION))
    if at_least > target.size:
        short_since = now if target.short_since is None else target.short_since
        if now - short_since >= delays.up_s:
            return PoolTarget.at(at_least, now)
        return replace(PoolTarget.at(max(target.size, 1), now), short_since=short_since)
    needed_at = {size: at for size, at in target.needed_at.items() if now - at < delays.down_s}
    needed_at[_clamp(bounds, _workers_for(wanted, SCALE_DOWN_UTILISATION))] = now
    return PoolTarget(min(target.size, max(needed_at)), needed_at)


def _workers_for(wanted: Demand, utilisation: float) -> int:
    return max(math.ceil(round(wanted.workers / utilisation, 6)), int(wanted.in_use))


def _clamp(bounds: Bounds, size: int) -> int:
    return min(max(size, bounds.least), bounds.most)
