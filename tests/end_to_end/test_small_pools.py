"""A tiny model in pools of 1,024 tokens, with a TP 2 decode worker: preemption, cancels and a death."""

import grpc
import pytest

from tests.support.bare import Bare
from tests.support.checkpoints import reference_tokens
from tests.support.live import (
    SEEDED,
    WAYS_TO_ASK,
    concurrently,
    eventually,
    fresh_salt,
    frozen,
    greedy,
    survivors,
    tokens_of,
)

KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4


@pytest.fixture(scope="module")
def started(tiny_model):
    # Some tests hold a rank frozen, so the watchdog must not be quick.
    with Bare(tiny_model, time_scale=1, kv_tokens=1024, decode_tp=2, disaggregate="always") as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    eventually(lambda: [worker["state"] for worker in started.workers()] == ["ready"] * 2)
    yield started
    started.assert_clean()


def test_a_request_larger_than_the_pool_is_refused(cluster):
    with pytest.raises(grpc.RpcError, match=r"1,?024") as raised:
        cluster.over_grpc([1] * 1000, 25)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert len(cluster.over_grpc([1] * 1000, 24)) == 24


def test_generations_that_fit_alone_but_not_together_all_finish_unchanged(cluster, tiny_model):
    asks = [([1] * 300, {}), ([2] * 300, {}), ([3] * 300, SEEDED)]
    expected = [reference_tokens(tiny_model, ids, 300) for ids, _ in asks[:2]]
    expected.append(cluster.over_grpc([3] * 300, 300, **SEEDED))
    assert concurrently(lambda ask: cluster.over_grpc(ask[0], 300, **ask[1]), asks) == expected
    assert cluster.metric("baton_preemptions_total", role="decode") == 0  # Their lengths were known.


def test_answers_that_outgrow_the_forecast_are_preempted_and_finish_unchanged(cluster, tiny_model):
    asks = [([1] * 9, {}), ([2] * 9, {}), ([3] * 9, dict(SEEDED))]
    expected = [reference_tokens(tiny_model, ids, 600) for ids, _ in asks[:2]]
    expected.append(cluster.over_grpc([3] * 9, 600, **SEEDED))
    for (_, sampling), tokens in zip(asks, expected, strict=True):
        sampling["stop_token_ids"] = [min(set(range(259)) - set(tokens))]  # The worker expects it to come.
    assert concurrently(lambda ask: cluster.over_grpc(ask[0], 600, **ask[1]), asks) == expected
    assert cluster.metric("baton_preemptions_total", role="decode") > 0


def test_cancels_between_steps_leave_the_ranks_in_agreement(cluster, tiny_model):
    kept = cluster.grpc.Generate(greedy([7, 8, 9], 200))
    for count in range(1, 20):
        doomed = cluster.grpc.Generate(
            greedy([count] * count, 300), timeout=count / 200 if count % 2 else None
        )
        if count % 2 == 0:
            next(doomed)
            doomed.cancel()
    assert tokens_of(kept) == reference_tokens(tiny_model, [7, 8, 9], 200)


def test_clients_that_leave_while_queued_are_never_served(cluster):
    computed, steps = (cluster.rise(f"baton_{name}_total") for name in ("prefill_tokens", "steps"))
    with frozen(cluster.workers("prefill")[0]["pids"][0]):  # The first request then keeps most of the pool.
        first = cluster.grpc.Complete.future(greedy([10] * 900, 2, fresh_salt()))
        eventually(lambda: cluster.workers("decode")[0]["running"] == 1)
        leavers = [cluster.begin(api, [11] * 200, 500) for api in WAYS_TO_ASK]
        eventually(lambda: cluster.workers("decode")[0]["waiting"] == len(leavers))
        for leave in leavers:
            leave()
        eventually(lambda: cluster.workers("decode")[0]["waiting"] == 0)
    assert len(first.result().token_ids) == 2
    cluster.assert_clean()
    assert (computed(awaiting=900), steps(awaiting=4 + 1)) == (900, 4 + 1)


def test_clients_that_leave_during_the_transfer_are_never_decoded(cluster):
    cluster.over_grpc([12], 2)  # This opens the KV channels.
    computed = cluster.rise("baton_prefill_tokens_total")
    decoded = cluster.rise("baton_steps_total", role="decode")
    closed = cluster.rise("baton_requests_total", outcome="closed")
    with frozen(cluster.workers("decode")[0]["pids"][1]):  # Rank 0 reserves, but half of the KV cannot land.
        leavers = [cluster.begin(api, [13] * 20, 200) for api in WAYS_TO_ASK]
        eventually(lambda: computed() == 20 * len(leavers) and cluster.metric("baton_open_transfers"))
        for leave in leavers:
            leave()
        eventually(lambda: closed() == len(leavers) and not cluster.workers("decode")[0]["running"])
    cluster.assert_clean()
    assert decoded() == 0


def test_a_scrape_does_not_wait_for_a_silent_worker_whose_counters_catch_up_later(cluster):
    moved, kv_bytes = cluster.rise("baton_kv_transfer_bytes_total"), 20 * KV_BYTES_PER_TOKEN
    (worker,) = cluster.workers("decode")
    cluster.over_grpc([14] * 20, 2, cache_salt=fresh_salt())
    with frozen(worker["pids"][0]):
        stale = moved()
    assert stale in (0, kv_bytes // 2, kv_bytes)  # A heartbeat may have come after either rank's share.
    assert moved(awaiting=kv_bytes) == kv_bytes
    assert cluster.workers("decode")[0]["id"] == worker["id"]


def test_one_rank_dies_and_the_stream_goes_on_in_a_whole_new_worker(cluster):
    expected = cluster.over_grpc([4, 5], 600, **SEEDED)
    (old,) = cluster.workers("decode")
    ranks = cluster.ranks_of(old)
    stream = cluster.grpc.Generate(greedy([4, 5], 600, **SEEDED))
    begun = [*next(stream).token_ids, *next(stream).token_ids]
    ranks[1].kill()
    assert begun + tokens_of(stream) == expected
    assert cluster.workers("decode")[0]["id"] != old["id"]
    assert survivors(ranks) == []
    assert cluster.metric("baton_request_migrations_total") > 0
