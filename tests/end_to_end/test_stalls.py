"""Engines that stop turning while their processes answer, and a decode pool that is far too small."""

import signal

import grpc
import pytest

from protos.admin_pb2 import DrainRequest
from protos.admin_pb2_grpc import AdminStub
from tests.end_to_end.test_failures import SEEDED, begin, ids_of, ranks_of, tokens_of, was_retried_from
from tests.support.bare import Bare
from tests.support.live import concurrently, eventually, greedy, survivors

DEADLOCK, TOIL = signal.SIGUSR1, signal.SIGUSR2
# Python runs a signal's handler on the main thread, which in a rank is the engine's.
STALLS = """
import signal, threading
toiling = False

def toil(*_):
    global toiling
    toiling = not toiling
    while toiling:
        pass

signal.signal(signal.SIGUSR1, lambda *_: threading.Event().wait())
signal.signal(signal.SIGUSR2, toil)
"""


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stalls")
    (folder / "sitecustomize.py").write_text(STALLS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(folder), prepend=":")
        bare = Bare(tiny_model, decode=2, kv_tokens=1024, disaggregate="always")
    with bare:
        yield bare


def test_64_prompts_pass_through_room_for_four(cluster):
    prompts = [[index, 200] * 210 for index in range(64)]
    answers = concurrently(lambda ids: cluster.over_grpc(ids, 4), prompts)
    assert answers[::16] == [cluster.over_grpc(ids, 4) for ids in prompts[::16]]
    assert cluster.metric("baton_request_migrations_total") == 0
    cluster.assert_clean()


def test_a_stuck_engine_is_replaced_and_a_slow_one_is_kept_until_a_drain_has_moved_its_stream(cluster):
    expected, before = cluster.over_grpc([4, 5], 1000, **SEEDED), ids_of(cluster)
    cluster.assert_clean()
    ranks = {worker["id"]: ranks_of(cluster, worker)[0] for worker in cluster.workers()}
    (stuck,) = cluster.workers("prefill")

    stream, begun, slow = begin(cluster, greedy([4, 5], 1000, **SEEDED))
    ranks[slow["id"]].send_signal(TOIL)
    ranks[stuck["id"]].send_signal(DEADLOCK)
    with grpc.insecure_channel(cluster.grpc_url.removeprefix("grpc://")) as channel:
        AdminStub(channel).Drain(DrainRequest(worker_id=slow["id"]))
    assert len(cluster.over_grpc([7] * 40, 5)) == 5
    assert was_retried_from(cluster, stuck)
    assert any(f"{stuck['id']} ended: its engine was stuck" in line for line in cluster.output)

    # The first attempt wakes, with tokens that are stale by now, while the second runs.
    eventually(lambda: any(w["running"] for w in cluster.workers("decode") if w["id"] != slow["id"]))
    assert before - ids_of(cluster) == {stuck["id"]}
    ranks[slow["id"]].send_signal(TOIL)
    assert begun + tokens_of(stream) == expected
    eventually(lambda: not survivors([ranks[slow["id"]], ranks[stuck["id"]]]))
    assert not any(f"{slow['id']} ended" in line for line in cluster.output)
    cluster.assert_clean()
