"""The policy alone: what counts as each pool's demand, and how a target follows it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.autoscaling.policy import (
    ANY_POOL,
    IDLE,
    SCALE_DOWN_UTILISATION,
    SCALE_UP_UTILISATION,
    Delays,
    Demand,
    Observation,
    PoolTarget,
    WorkerLoad,
    demand,
    next_target,
)
from cluster.config.settings import Bounds
from protos.control_pb2 import Profile
from protos.routers_pb2 import PendingRequests
from protos.worker_pb2 import Load

BATCH_SLOTS, PAGES, SPEED = 10, 1000, 400
DELAYS = Delays(up_s=2, down_s=10)
seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def worker(role, **load):
    profile = Profile(
        max_batch_size=BATCH_SLOTS, max_step_tokens=256, local_prefill_tokens=32, kv_pages_total=PAGES
    )
    return WorkerLoad(role, profile, Load(**load))


def demands(*workers, pending=None, speed=SPEED, **more):
    """Prefill's and decode's."""
    observed = Observation(workers, pending or {}, BATCH_SLOTS, speed, **more)
    return demand("prefill", observed), demand("decode", observed)


def follow(needs, start, bounds, delays=DELAYS):
    """The target after each second, given the demand in it."""
    target, targets = PoolTarget.at(start, 0), []
    for now, need in enumerate(needs):
        target = next_target(target, Demand(need, "") if need else IDLE, bounds, delays, now)
        targets.append(target.size)
    return targets


def test_a_queue_behind_answers_that_will_fill_the_pool_is_decode_load():
    load = {"running": 3, "generating": 3, "kv_pages_held": 100, "waiting": 2, "kv_pages_lacking": 700}
    assert demands(worker("decode", reserving=2, reserving_tokens=32, **load))[1].workers == 1.7
    assert (
        demand("colocated", Observation([worker("colocated", **load)], {}, BATCH_SLOTS, SPEED)).workers == 1.7
    )


def test_requests_that_wait_for_their_turn_are_the_load_of_the_pool_that_holds_them_up():
    pending = {ANY_POOL: PendingRequests(requests=30, prompt_tokens=3200)}
    full = worker("decode", running=BATCH_SLOTS, generating=BATCH_SLOTS)
    assert [each.workers for each in demands(full, pending=pending)] == [0, 4]
    awaiting_prompts = worker("decode", running=2, reserved=2)
    assert [each.workers for each in demands(awaiting_prompts, pending=pending)] == [2, 0]
    assert demand("colocated", Observation([worker("colocated")], pending, BATCH_SLOTS, SPEED)).workers == 3
    assert demand("prefill", Observation([worker("prefill")], pending, BATCH_SLOTS, SPEED)).workers == 2


def test_an_idle_cluster_asks_for_nothing_whatever_it_caches():
    assert demands(worker("prefill", kv_pages_cached=PAGES), worker("decode", kv_pages_cached=9)) == (
        IDLE,
        IDLE,
    )


def test_a_backlog_is_measured_in_seconds_at_the_workers_own_speed():
    queue = worker("prefill", waiting=8, queued_prompt_tokens=8000)
    laptop, _ = demands(queue, speed=400)
    gpu, _ = demands(queue, speed=40_000)
    assert (laptop.workers, gpu.workers) == (5, 0.05)
    assert laptop.reason == "8,000 prompt tokens queued, 20.0 s for one worker"


def test_prompts_that_never_queue_still_count():
    prefill, _ = demands(worker("prefill"), prompt_throughput={"prefill": 560}, prefilling_roles={"prefill"})
    assert prefill.workers == 1.4


def test_reservations_and_the_queue_behind_them_are_prefill_load():
    decode_worker = worker(
        "decode",
        running=20,
        generating=1,
        reserved=19,
        kv_pages_held=1000,
        kv_pages_reserved=950,
        waiting=30,
        reserving=30,
        reserving_tokens=24_000,
    )
    prefill, decode = demands(worker("prefill", waiting=18, queued_prompt_tokens=16_000), decode_worker)
    assert (prefill.workers, decode.workers) == (25, 0.1)


def test_a_queue_behind_a_full_batch_is_decode_load():
    decode_worker = worker(
        "decode", running=20, generating=19, reserved=1, waiting=31, reserving=31, reserving_tokens=24_000
    )
    prefill, decode = demands(worker("prefill", running=1, queued_prompt_tokens=160), decode_worker)
    assert (prefill.workers, decode.workers) == (0.1, 5)
    assert decode.reason == "19 running and 31 waiting, and a worker has 10 batch slots"


def test_a_queue_behind_full_pages_is_decode_load():
    decode_worker = worker(
        "decode", running=2, generating=2, kv_pages_held=900, waiting=2, reserving=2, reserving_tokens=16_000
    )
    prefill, decode = demands(worker("prefill"), decode_worker)
    assert prefill == IDLE
    assert decode == Demand(1.9, "requests need 190% of one worker's KV")


def test_preempted_answers_are_decode_load_though_they_must_be_computed_again():
    decode_worker = worker(
        "decode", running=3, generating=3, kv_pages_held=990, waiting=4, queued_prompt_tokens=9000
    )
    prefill, decode = demands(worker("prefill"), decode_worker, local_prefill=True)
    assert (prefill, decode.workers) == (IDLE, 0.99)


def test_prompts_that_a_decode_worker_takes_on_are_prefill_load():
    decode_worker = worker(
        "decode", running=10, generating=1, kv_pages_held=1000, waiting=9, queued_prompt_tokens=8000
    )
    prefill, decode = demands(decode_worker, local_prefill=True)
    assert (prefill.workers, decode.workers) == (5, 0.1)
    assert demands(worker("decode"), prefilling_roles={"decode"}, local_prefill=True)[0].in_use
    assert demands(worker("decode"), prefilling_roles={"decode"}, local_prefill=False)[0] == IDLE


def test_prompts_too_short_to_hand_off_are_decode_load():
    queue = {"waiting": 180, "reserving": 180, "reserving_tokens": 3600}
    decode_worker = worker("decode", running=20, generating=2, queued_prompt_tokens=360, **queue)
    prefill, decode = demands(
        decode_worker, local_prefill=True, prefilling_roles={"decode"}, prompt_throughput={"decode": 900}
    )
    assert (prefill.workers, decode.workers) == (0, 20)


def test_pending_requests_count_against_the_pool_that_they_wait_for():
    many = PendingRequests(requests=30, prompt_tokens=16_000)
    prefill, decode = demands(worker("decode"), pending={"prefill": many})
    assert (prefill.workers, decode) == (10, IDLE)
    prefill, decode = demands(pending={"decode": many})
    assert (prefill.workers, prefill.in_use, decode.workers) == (0, True, 3)


def test_a_transfer_or_a_request_between_two_readings_keeps_a_pool_in_use():
    assert demands(worker("prefill", open_transfers=1))[0].in_use
    assert demands(worker("decode"), active_roles={"decode"})[1].in_use


@pytest.mark.parametrize(
    ("load", "expected"),
    [
        ({}, 0),
        ({"running": 10, "waiting": 15}, 2.5),
        ({"running": 2, "kv_pages_held": 950}, 0.95),
        ({"running": 1, "waiting": 2, "queued_prompt_tokens": 4800}, 3),
    ],
)
def test_a_colocated_pool_answers_to_batch_slots_pages_and_prompts(load, expected):
    observed = Observation([worker("colocated", **load)], {}, BATCH_SLOTS, SPEED)
    assert demand("colocated", observed).workers == expected


def test_steady_70_percent_on_two_decode_workers_stays_at_two():
    busy = worker("decode", running=7, generating=7, kv_pages_held=700)
    _, decode = demands(busy, busy)
    assert set(follow([decode.workers] * 100, 2, Bounds(1, 8))) == {2}


def test_growth_waits_out_its_delay_and_then_goes_all_the_way():
    assert follow([4.5] * 4, 1, Bounds(1, 8)) == [1, 1, 5, 5]
    assert follow([4.5] * 4, 1, Bounds(1, 3)) == [1, 1, 3, 3]
    assert set(follow([4.5, 4.5, 0.5] * 5, 1, Bounds(1, 8))) == {1}


def test_workers_that_are_still_starting_count():
    assert set(follow([2.5] * 100, 1, Bounds(1, 8))[2:]) == {3}


def test_a_pool_wakes_at_once_and_sleeps_only_after_a_whole_delay_of_silence():
    assert follow([0, 0.01, 0, 0, 0.01] + [0] * 11, 0, Bounds(0, 4)) == [0] + [1] * 13 + [0, 0]
    assert follow([3.5] * 3, 0, Bounds(0, 8)) == [1, 1, 4]


def test_a_pool_shrinks_to_what_its_recent_peak_needed():
    assert follow([2] + [0.5] * 9 + [2] + [0.5] * 11, 6, Bounds(1, 8)) == [6] * 10 + [3] * 10 + [1] * 2


bounds = st.tuples(st.integers(0, 3), st.integers(1, 6)).map(lambda b: Bounds(b[0], max(b)))
stretches = st.lists(st.tuples(st.just(0) | st.floats(0.01, 9), st.integers(1, 15)), max_size=12)
histories = stretches.map(lambda parts: [need for need, seconds in parts for _ in range(seconds)])
delays = st.builds(Delays, st.integers(0, 4), st.integers(0, 12))


@seeded
@given(histories, bounds, delays)
def test_every_change_follows_a_whole_delay_of_demand_for_it(needs, bounds, delays):
    targets = follow(needs, bounds.least, bounds, delays)
    for now, (before, after) in enumerate(zip([bounds.least, *targets], targets, strict=False)):
        assert bounds.least <= after <= bounds.most
        assert after or not needs[now]
        if after > max(before, 1):
            assert now >= delays.up_s
            assert min(needs[now - delays.up_s : now + 1]) > SCALE_UP_UTILISATION * before
        if after < before:
            recent = needs[max(0, now - max(delays.down_s - 1, 0)) : now + 1]
            assert max(recent) <= SCALE_DOWN_UTILISATION * after + 1e-5


@seeded
@given(histories, bounds, delays)
def test_silence_returns_a_pool_to_its_minimum_within_one_delay(needs, bounds, delays):
    assert follow(needs + [0] * (delays.down_s + 1), bounds.least, bounds, delays)[-1] == bounds.least


@seeded
@given(histories, st.floats(0.01, 9), bounds, delays)
def test_a_steady_load_is_met_and_then_nothing_moves(needs, steady, bounds, delays):
    settled = follow(needs + [steady] * 60, bounds.least, bounds, delays)[-40:]
    assert len(set(settled)) == 1
    assert settled[0] == bounds.most or steady <= SCALE_UP_UTILISATION * settled[0] + 1e-5


@seeded
@given(st.integers(0, 40), st.integers(0, 900), st.integers(0, 500), st.booleans())
def test_no_amount_of_prompts_is_decode_load_while_nothing_generates(reserved, pages, queued, local_prefill):
    decode_worker = worker(
        "decode",
        running=reserved,
        reserved=reserved,
        kv_pages_held=pages,
        kv_pages_reserved=pages,
        waiting=queued,
        reserving=queued,
        reserving_tokens=800 * queued,
    )
    prefill, decode = demands(decode_worker, local_prefill=local_prefill)
    assert (decode.workers, prefill.workers) == (0, queued / 2)
