"""A tiny model in pools of 1,024 tokens, with a TP 2 decode worker: preemption, drains and deaths."""

import os
import signal

import grpc
import pytest

from protos.admin_pb2 import DrainRequest
from protos.admin_pb2_grpc import AdminStub
from tests.checkpoints import reference_tokens
from tests.end_to_end.live import Live, concurrently, eventually, greedy, survivors

SEEDED = {"temperature": 1.0, "top_p": 0.9, "seed": 11}


@pytest.fixture(scope="module")
def started(tiny_model):
    with Live(tiny_model, "--dtype", "float32", "--kv-tokens", 1024, "--decode-tp", 2) as cluster:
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


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_drained_worker_finishes_its_work_and_is_replaced(cluster, role):
    expected, migrations = cluster.over_grpc([6], 600), cluster.metric("baton_request_migrations_total")
    (old,) = cluster.workers(role)
    stream = cluster.grpc.Generate(greedy([6], 600))
    begun = list(next(stream).token_ids)
    with grpc.insecure_channel(cluster.grpc_url.removeprefix("grpc://")) as channel:
        AdminStub(channel).Drain(DrainRequest(worker_id=old["id"]))
    assert begun + rest_of(stream) == expected
    eventually(lambda: old["id"] not in [worker["id"] for worker in cluster.workers()])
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
