"""Engines that stall while their processes answer, and a decode pool that is far too small."""

import pytest

from tests.support.bare import Bare
from tests.support.bare_rank import DEADLOCK, SPIN
from tests.support.live import SEEDED, concurrently, eventually, greedy, survivors, tokens_of


@pytest.fixture(scope="module")
def cluster(tiny_model):
    with Bare(tiny_model, decode=2, kv_tokens=1024, disaggregate="always") as bare:
        yield bare


def test_64_prompts_pass_through_room_for_four(cluster):
    prompts = [[index, 200] * 210 for index in range(64)]
    answers = concurrently(lambda ids: cluster.over_grpc(ids, 4), prompts)
    assert answers[::16] == [cluster.over_grpc(ids, 4) for ids in prompts[::16]]
    assert cluster.metric("baton_request_migrations_total") == 0
    cluster.assert_clean()


def test_a_stuck_engine_is_replaced_and_a_slow_one_is_kept_until_a_drain_has_moved_its_stream(cluster):
    expected, before = cluster.over_grpc([4, 5], 1000, **SEEDED), cluster.worker_ids()
    cluster.assert_clean()
    ranks = {worker["id"]: cluster.ranks_of(worker)[0] for worker in cluster.workers()}
    (stuck,) = cluster.workers("prefill")

    stream, begun, slow = cluster.begin_decoding(greedy([4, 5], 1000, **SEEDED))
    ranks[slow["id"]].send_signal(SPIN)
    ranks[stuck["id"]].send_signal(DEADLOCK)
    cluster.drain(slow["id"])
    assert len(cluster.over_grpc([7] * 40, 5)) == 5
    assert cluster.was_retried_from(stuck)
    assert any(f"{stuck['id']} ended: its engine was stuck" in line for line in cluster.output)

    # The first attempt wakes, with tokens that are stale by now, while the second runs.
    eventually(lambda: any(w["running"] for w in cluster.workers("decode") if w["id"] != slow["id"]))
    assert before - cluster.worker_ids() == {stuck["id"]}
    ranks[slow["id"]].send_signal(SPIN)
    assert begun + tokens_of(stream) == expected
    eventually(lambda: not survivors([ranks[slow["id"]], ranks[stuck["id"]]]))
    assert not any(f"{slow['id']} ended" in line for line in cluster.output)
    cluster.assert_clean()
