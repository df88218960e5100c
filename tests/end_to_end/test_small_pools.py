"""A tiny model in pools of 1,024 tokens, with a TP 2 decode worker: preemption, drains and deaths."""

import os
import signal

import grpc
import pytest

from protos.admin_pb2 import DrainRequest
from protos.admin_pb2_grpc import AdminStub
from tests.support.checkpoints import reference_tokens
from tests.support.live import (
    WAYS_TO_ASK,
    Live,
    concurrently,
    eventually,
    fresh_salt,
    frozen,
    greedy,
    survivors,
)

SEEDED = {"temperature": 1.0, "top_p": 0.9, "seed": 11}


@pytest.fixture(scope="module")
def started(tiny_model):
    flags = ["--dtype", "float32", "--kv-tokens", 1024, "--decode-tp", 2, "--disaggregate", "always"]
    with Live(tiny_model, *flags) as cluster:
        yield cluster


@pytest.fixture
def cluster(started):
    eventually(lambda: [worker["state"] for worker in started.workers()] == ["ready"] * 2)
    yield started
    started.assert_clean()


def rest_of(stream):
    return [token for message in stream for token in message.token_ids]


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
    assert rest_of(kept) == reference_tokens(tiny_model, [7, 8, 9], 200)


def test_clients_that_leave_while_queued_are_never_served(cluster):
    computed, steps = (cluster.rise(f"baton_{name}_total") for name in ("prefill_tokens", "steps"))
    with frozen(cluster.workers("prefill")[0]["pids"][0]):  # so that the first keeps most of the pool
        first = cluster.grpc.Complete.future(greedy([10] * 900, 2, fresh_salt()))
        eventually(lambda: cluster.workers("decode")[0]["running"] == 1)
        leavers = [cluster.begin(api, [11] * 200, 500) for api in WAYS_TO_ASK]
        eventually(lambda: cluster.workers("decode")[0]["waiting"] == len(leavers))
        for leave in leavers:
            leave()
        eventually(lambda: cluster.workers("decode")[0]["waiting"] == 0)
    assert len(first.result().token_ids) == 2
    cluster.assert_clean()
    assert (computed(), steps()) == (900, 4 + 1)


def test_clients_that_leave_during_the_transfer_are_never_decoded(cluster):
    cluster.over_grpc([12], 2)  # The links are open now.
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


def test_one_rank_dies_and_the_stream_goes_on_in_a_whole_new_worker(cluster):
    expected = cluster.over_grpc([4, 5], 600, **SEEDED)
    (old,) = cluster.workers("decode")
    ranks = [process for process in cluster.processes() if process.pid in old["pids"]]
    stream = cluster.grpc.Generate(greedy([4, 5], 600, **SEEDED))
    begun = [*next(stream).token_ids, *next(stream).token_ids]
    os.kill(old["pids"][1], signal.SIGKILL)
    assert begun + rest_of(stream) == expected
    assert cluster.workers("decode")[0]["id"] != old["id"]
    assert survivors(ranks) == []
    assert cluster.metric("baton_request_migrations_total") > 0


def test_drained_workers_finish_their_work_and_are_replaced(cluster):
    expected, migrations = cluster.over_grpc([6], 600), cluster.metric("baton_request_migrations_total")
    old = {worker["id"] for worker in cluster.workers()}
    stream = cluster.grpc.Generate(greedy([6], 600))
    begun = list(next(stream).token_ids)
    with grpc.insecure_channel(cluster.grpc_url.removeprefix("grpc://")) as channel:
        for worker_id in old:
            AdminStub(channel).Drain(DrainRequest(worker_id=worker_id))
    assert begun + rest_of(stream) == expected
    eventually(lambda: old.isdisjoint(worker["id"] for worker in cluster.workers()))
    assert cluster.over_grpc([6], 20) == expected[:20]
    assert cluster.metric("baton_request_migrations_total") == migrations


def test_the_control_plane_restarts_without_stopping_requests(cluster):
    expected, before = cluster.over_grpc([9], 20), cluster.workers()
    (control_plane,) = [p for p in cluster.processes() if "control-plane" in " ".join(p.cmdline())]
    control_plane.kill()

    def rebuilt():
        assert cluster.over_grpc([9], 20) == expected
        return cluster.metric("baton_workers", state="ready") == 2

    eventually(rebuilt)
    assert [worker["id"] for worker in cluster.workers()] == [worker["id"] for worker in before]
