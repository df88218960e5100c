"""Two routers share one queue limit and one set of counters, whatever restarts."""

import os
import signal

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.bare import Bare
from tests.support.live import eventually, fresh_salt, greedy

MAX_QUEUE = 4
PROMPT, ANSWER = 20, 3


@pytest.fixture(scope="module")
def cluster(tiny_model):
    with Bare(tiny_model, time_scale=0.5, colocated=1, routers=2, max_queue=MAX_QUEUE) as bare:
        yield bare


def counters(router):
    families = text_string_to_metric_families(router.get("/metrics"))
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        if family.type in ("counter", "histogram")
        for sample in family.samples
    }


def test_counters_are_neither_doubled_nor_set_back_by_any_restart(cluster):
    first, second = cluster.routers
    highest = eventually(lambda: counters(first))
    each_request = {
        ("baton_requests_total", "finished"): 1,
        ("baton_time_to_first_token_seconds_count",): 1,
        ("baton_output_tokens_total",): ANSWER,
        ("baton_prefill_tokens_total", "colocated"): PROMPT,
    }
    expected = {key: highest[key] for key in each_request}

    def agrees(router):
        now = counters(router)
        assert {key: value for key, value in now.items() if value < highest[key]} == {}
        highest.update(now)
        return expected.items() <= now.items()

    def serve():
        for router in cluster.routers:
            router.over_grpc([1] * PROMPT, ANSWER, cache_salt=fresh_salt())
            expected.update({key: expected[key] + rise for key, rise in each_request.items()})

    def serve_and_compare():
        serve()
        eventually(lambda: all([agrees(first), agrees(second)]))

    serve_and_compare()
    os.kill(cluster.workers()[0]["pids"][0], signal.SIGKILL)
    serve_and_compare()
    cluster.restart_router(second)
    serve_and_compare()

    cluster.stop_control_plane()
    serve()
    assert [(counters(router), router.metric("baton_control_plane_up")) for router in cluster.routers] == [
        ({}, 0)
    ] * 2
    cluster.start_control_plane()
    serve_and_compare()

    for router in cluster.routers:  # After this, no process that counted the first requests is left.
        cluster.restart_router(router)
    serve_and_compare()
    eventually(lambda: first.metric("baton_routers") == 2)


def test_the_queue_limit_is_the_clusters_and_not_each_routers(cluster):
    first, second = cluster.routers
    refused = second.rise("baton_requests_total", outcome="refused")
    cluster.remove_worker(cluster.workers()[0]["id"])
    eventually(lambda: not first.healthy() and not second.healthy())
    queued = [router.grpc.Complete.future(greedy([1], 2)) for router in (first, first, first, second)]
    for router in cluster.routers:
        eventually(lambda router=router: router.metric("baton_unstarted_requests") == MAX_QUEUE)
        assert router.metric("baton_held_requests", role="colocated") == MAX_QUEUE
        assert (
            router.grpc.Complete.future(greedy([1], 2), timeout=30).code()
            == grpc.StatusCode.RESOURCE_EXHAUSTED
        )

    cluster.add_worker("colocated")
    assert [len(request.result().token_ids) for request in queued] == [2] * MAX_QUEUE
    eventually(lambda: refused() == 2 and second.metric("baton_unstarted_requests") == 0)
    assert len(second.over_grpc([1], 2)) == 2
    cluster.assert_clean()
