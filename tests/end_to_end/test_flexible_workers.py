"""`--workers` on real workers, whose roles follow the load."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.end_to_end.cases import STORY
from tests.support.bare import Bare
from tests.support.checkpoints import is_reference_answer, reference_tokens
from tests.support.live import Live, eventually, fresh_salt


def roles(cluster):
    return "".join(worker["role"][0] for worker in sorted(cluster.workers(), key=lambda worker: worker["id"]))


@contextmanager
def load(cluster, clients, prompt, expected):
    """Every answer must be right. Each has a salt of its own, so that its prompt is computed."""
    done = threading.Event()

    def client(_):
        count = 0
        while not done.is_set():
            count += 1
            assert cluster.over_grpc(prompt, len(expected), cache_salt=fresh_salt()) == expected
        return count

    with ThreadPoolExecutor(clients) as threads:
        counts = threads.map(client, range(clients))
        try:
            yield
        finally:
            done.set()
        assert sum(counts) >= clients


def swing(cluster, prompt_heavy, answer_heavy, between=lambda: None):
    eventually(lambda: roles(cluster) == "pdd")
    pids = [worker["pids"] for worker in cluster.workers()]
    migrated = cluster.rise("baton_request_migrations_total")
    assert cluster.metric("baton_role_switches_total") == 0
    with load(cluster, 12, *prompt_heavy):
        eventually(lambda: roles(cluster) == "ppd")
    between()
    with load(cluster, 12, *answer_heavy):
        eventually(lambda: roles(cluster) == "pdd")
    eventually(lambda: cluster.metric("baton_role_switches_total") == 2)
    assert sorted(worker["pids"] for worker in cluster.workers()) == sorted(pids) and not migrated()
    cluster.assert_clean()


def test_roles_follow_a_swing_and_outlast_the_control_plane_and_a_death(long_context_model):
    text = random.Random(0).choices(range(256), k=1500)
    long, short = (
        (text[:n], reference_tokens(long_context_model, text[:n], m)) for n, m in ((1500, 2), (40, 150))
    )
    with Bare(long_context_model, places=4, workers=3, disaggregate="always", scale_up_delay=0.5) as bare:

        def restart():
            eventually(lambda: bare.metric("baton_role_switches_total") == 1)
            bare.stop_control_plane()
            bare.start_control_plane()
            eventually(lambda: bare.metric("baton_workers", state="ready") == 3)
            assert roles(bare) == "ppd"

        swing(bare, long, short, restart)
        assert [len(worker["kv_channels"]) for worker in bare.workers()] == [2, 2, 2]
        assert "worker" in bare.baton("status") and bare.metric("baton_pool_target", role="workers") == 3

        with load(bare, 2, *short):
            (victim,) = bare.workers("prefill")
            bare.ranks_of(victim)[0].kill()
            eventually(lambda: victim["id"] not in bare.worker_ids() and len(bare.ready_ids("decode")) == 2)
        assert roles(bare) == "pdd"
        bare.assert_clean()


@pytest.mark.long
def test_a_lone_worker_serves_and_more_join_it_at_tp_2(tiny_model):
    prompt = random.Random(0).choices(range(256), k=200)
    with Bare(tiny_model, places=6, workers=1, tp=2, disaggregate="always") as bare:
        assert is_reference_answer(tiny_model, prompt, expected := bare.over_grpc(prompt, 20))
        bare.baton("scale", "workers", "2")
        eventually(lambda: roles(bare) == "pd")
        moved = bare.rise("baton_kv_transfer_bytes_total")
        assert bare.over_grpc(prompt, 20, cache_salt="again") == expected and moved(awaiting=1)
        bare.assert_clean()


@pytest.mark.long
def test_roles_follow_a_swing_with_the_real_model_on_ray(real_tokenizer):
    story = real_tokenizer.encode(STORY * 4)
    with Live("--dtype", "float32", "--workers", 3) as cluster:
        long, short = ((story[:n], cluster.over_grpc(story[:n], m)) for n, m in ((300, 2), (20, 60)))
        swing(cluster, long, short)
        print(cluster.baton("status"))
