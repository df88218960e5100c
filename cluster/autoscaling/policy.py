"""The scaling policy: how much each pool is asked to do, and how many workers it should therefore have.

It does no I/O and takes the time as an argument. Demand is counted in workers: 1 is as much as one can take.
Prompts are measured in seconds at a worker's own speed and answers in seats and pages, so the same
thresholds serve a laptop and an H100.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cluster.config.settings import PAGE_SIZE, Bounds
from protos.control_pb2 import Profile
from protos.routers_pb2 import Held
from protos.worker_pb2 import Load

# The gap between these two keeps a steady load from making a pool grow and shrink by turns.
GROW_ABOVE = 0.9
COPES_UP_TO = 0.7
# Queued prompts that fill one worker. A shorter queue is gone long before a new worker could start.
FULL_BACKLOG_S = 4.0


class Reading(NamedTuple):
    """A worker that has loaded. A draining one counts too, since its work will fall to the others."""

    role: str
    profile: Profile
    load: Load


@dataclass(frozen=True)
class Observation:
    workers: Sequence[Reading]
    held: Mapping[str, Held]  # at the routers, by the pool that they wait for
    seats: int  # in a worker's batch
    prompt_speed: float  # tokens a second that a worker computes in full steps
    prompt_flow: Mapping[str, float] = field(default_factory=dict)  # by role: tokens a second of late
    stepped: frozenset[str] = frozenset()  # roles that ran a step since the last observation
    prompted: frozenset[str] = frozenset()  # those whose steps had prompt tokens
    local_prefill: bool = False  # whether decode workers take prompts that the prefill pool cannot


class Demand(NamedTuple):
    workers: float
    reason: str
    in_use: bool = True  # then the pool needs a worker, however little it has to do


IDLE = Demand(0.0, "idle", in_use=False)


def demand(role: str, seen: Observation) -> Demand:
    measures = {
        "prefill": _prefill_demands,
        "decode": _decode_demands,
        "colocated": _colocated_demands,
    }[role](seen)
    return max(measures, key=lambda measure: measure.workers, default=IDLE)


def _prefill_demands(seen: Observation) -> list[Demand]:
    pool, decoders = _pool(seen, "prefill"), _pool(seen, "decode")
    held = seen.held.get("prefill", Held())
    tokens = held.prompt_tokens + sum(worker.load.queued_prompt_tokens for worker in pool)
    for worker in decoders:
        if not _is_bottleneck(worker, seen):
            tokens += worker.load.reserving_tokens
            tokens += worker.load.queued_prompt_tokens if seen.local_prefill else 0
    roles = {"prefill", "decode"} if seen.local_prefill else {"prefill"}
    # Requests that wait for a decode worker come here next, so the two pools wake together.
    expected = seen.held.get("decode", Held()).requests or any(worker.load.reserved for worker in decoders)
    if not (tokens or held.requests or expected or roles & seen.prompted or _has_work(pool)):
        return []
    return _prompt_demands(seen, tokens, seen.prompt_flow.get("prefill", 0))


def _decode_demands(seen: Observation) -> list[Demand]:
    pool, held = _pool(seen, "decode"), seen.held.get("decode", Held())
    if not (held.requests or "decode" in seen.stepped or _has_work(pool)):
        return []
    waiting, kv = held.requests, 0.0
    for worker in pool:
        pages = _generating_pages(worker.load)
        if _is_bottleneck(worker, seen):
            waiting += worker.load.waiting + _own_prompts(worker.load)
            pages += worker.load.reserving_tokens / PAGE_SIZE
        kv += pages / worker.profile.kv_pages_total
    return _answer_demands(seen, sum(worker.load.generating for worker in pool), waiting, kv)


def _colocated_demands(seen: Observation) -> list[Demand]:
    pool, held = _pool(seen, "colocated"), seen.held.get("colocated", Held())
    if not (held.requests or "colocated" in seen.stepped or _has_work(pool)):
        return []
    tokens = held.prompt_tokens + sum(worker.load.queued_prompt_tokens for worker in pool)
    running = sum(worker.load.running for worker in pool)
    waiting = held.requests + sum(worker.load.waiting for worker in pool)
    kv = sum(worker.load.kv_pages_held / worker.profile.kv_pages_total for worker in pool)
    return [
        *_answer_demands(seen, running, waiting, kv),
        *_prompt_demands(seen, tokens, seen.prompt_flow.get("colocated", 0)),
    ]


def _prompt_demands(seen: Observation, tokens: int, flow: float) -> list[Demand]:
    speed, backlog_s = seen.prompt_speed, tokens / seen.prompt_speed
    return [
        Demand(
            backlog_s / FULL_BACKLOG_S, f"{tokens:,} prompt tokens queued, {backlog_s:.1f} s for one worker"
        ),
        Demand(flow / speed, f"{flow:,.0f} prompt tokens a second, and a worker computes {speed:,.0f}"),
    ]


def _answer_demands(seen: Observation, running: int, waiting: int, kv: float) -> list[Demand]:
    return [
        Demand(
            (running + waiting) / seen.seats,
            f"{running:,} running and {waiting:,} waiting, and a worker seats {seen.seats:,}",
        ),
        Demand(kv, f"requests need {kv:.0%} of one worker's KV"),
    ]


def _is_bottleneck(decoder: Reading, seen: Observation) -> bool:
    """Whether a decode worker's queue waits for that worker, rather than for want of prefill workers.

    It takes on only so many requests, so a slow prefill pool also backs up into that queue.
    """
    load, profile = decoder.load, decoder.profile
    never_handed_off = 0 < load.queued_prompt_tokens <= _own_prompts(load) * profile.local_prefill_tokens
    if seen.local_prefill and never_handed_off and not load.reserved:
        return True
    in_prompt = load.running - load.generating
    if load.generating <= in_prompt:
        return False
    out_of_seats = load.generating >= profile.max_batch_size
    return out_of_seats or not in_prompt or _generating_pages(load) > profile.kv_pages_total / 2


def _own_prompts(load: Load) -> int:
    return max(load.running - load.reserved - load.generating, 0)


def _generating_pages(load: Load) -> float:
    """Prompts that the worker computes itself are taken to be of the average size."""
    unreserved = max(load.running - load.reserved, load.generating, 1)
    return max(load.kv_pages_held - load.kv_pages_reserved, 0) * load.generating / unreserved


def _pool(seen: Observation, role: str) -> list[Reading]:
    return [worker for worker in seen.workers if worker.role == role]


def _has_work(pool: Sequence[Reading]) -> bool:
    return any(w.load.waiting or w.load.running or w.load.open_transfers for w in pool)


class Delays(NamedTuple):
    up_s: float
    down_s: float


@dataclass(frozen=True)
class Course:
    """A pool's target, and what the policy remembers of it. The target counts workers that are still
    starting, so demand that they will meet asks for no more."""

    target: int
    needed_at: Mapping[int, float]  # for each size, when it last took that many workers to cope
    short_since: float | None = None

    @classmethod
    def at(cls, target: int, now: float) -> "Course":
        return cls(target, {target: now})


def steer(course: Course, wanted: Demand, bounds: Bounds, delays: Delays, now: float) -> Course:
    """Grows once the pool has been short for the whole of one delay, or at once from nothing. Shrinks to the
    size that would have coped for the whole of the other."""
    if not bounds.least <= course.target <= bounds.most:
        return Course.at(_within(bounds, course.target), now)
    at_least = _within(bounds, _workers_for(wanted, GROW_ABOVE))
    if at_least > course.target:
        short_since = now if course.short_since is None else course.short_since
        if now - short_since >= delays.up_s:
            return Course.at(at_least, now)
        return replace(Course.at(max(course.target, 1), now), short_since=short_since)
    needed_at = {size: at for size, at in course.needed_at.items() if now - at < delays.down_s}
    needed_at[_within(bounds, _workers_for(wanted, COPES_UP_TO))] = now
    return Course(min(course.target, max(needed_at)), needed_at)


def _workers_for(wanted: Demand, use: float) -> int:
    return max(math.ceil(round(wanted.workers / use, 6)), int(wanted.in_use))


def _within(bounds: Bounds, size: int) -> int:
    return min(max(size, bounds.least), bounds.most)
