import random

import pytest

from cluster.config.settings import Settings
from cluster.errors import SetupError
from loadgen.simulation.cluster import SimulatedCluster
from tests.loadgen.simulation.costs import FlatCost, llama_70b

HOP = 0.001


def flat_cluster(cost=None, timeout_s=600, **settings):
    return SimulatedCluster(
        Settings(**settings), cost or FlatCost(), latency_s=HOP, startup_s=5, timeout_s=timeout_s
    )


def token_times(cluster, prompt, max_tokens):
    request = cluster.submit(prompt, max_tokens)
    cluster.run()
    return list(request.record.chunks)


def submit_many(cluster, count=60):
    draw = random.Random(0)
    return [
        cluster.submit(
            cluster.passage(64, "shared") + cluster.passage(draw.randint(1, 600)),
            64,
            at=draw.uniform(0, 10),
            stop_after=draw.choice([None, draw.randint(1, 64)]),
        )
        for _ in range(count)
    ]


def test_without_overlap_a_step_takes_the_host_time_and_the_device_time():
    times = token_times(flat_cluster(FlatCost(host_s=0.01), colocated=1), 300, 3)  # two chunks
    assert times == pytest.approx([2 * HOP + steps * 0.11 for steps in (2, 3, 4)])


def test_on_a_gpu_only_the_first_host_time_shows():
    times = token_times(flat_cluster(FlatCost(host_s=0.01, on_gpu=True), colocated=1), 300, 3)
    assert times == pytest.approx([2 * HOP + 0.01 + steps * 0.1 for steps in (1, 2, 3)])


@pytest.mark.parametrize(("gpus_per_node", "wire_s"), [(2, 0.02), (1, 0.05)])
def test_a_hand_off_takes_a_reservation_a_step_and_the_wire(gpus_per_node, wire_s):
    times = token_times(flat_cluster(FlatCost(on_gpu=True, gpus_per_node=gpus_per_node)), 1000, 3)
    first = 4 * HOP + 0.1
    assert times == pytest.approx([first, first + wire_s + 0.1, first + wire_s + 0.2])


def test_chunks_for_one_worker_take_turns_on_its_link():
    cluster = flat_cluster(FlatCost(near_s=1), prefill=2, disaggregate="always")
    requests = [cluster.submit(100, 2) for _ in range(2)]
    cluster.run()
    assert [request.worst_itl for request in requests] == pytest.approx([1.1, 2.1])


def test_a_static_batch_starts_when_its_wait_is_over():
    times = token_times(flat_cluster(colocated=1, batching="static", batch_wait=0.3), 10, 1)
    assert times == pytest.approx([2 * HOP + 0.3 + 0.1])


def test_workers_never_span_nodes():
    cluster = flat_cluster(FlatCost(on_gpu=True), prefill=3, prefill_tp=2, decode=2, decode_tp=3)
    assert {worker.member.id: worker.member.node[-1] for worker in cluster.workers} == {
        "decode-1": "1",
        "decode-2": "1",
        "prefill-1": "1",
        "prefill-2": "2",
        "prefill-3": "2",
    }


@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"prefill": 2, "decode": 2, "routers": 2, "kv_tokens": 2048},
        {"colocated": 2, "kv_tokens": 1024},
        {"colocated": 1, "batching": "bucketed"},
        {"prefill": "0:2", "decode": "0:3", "max_batch_size": 4, "scale_down_delay": 1},
    ],
)
def test_every_token_arrives_no_page_stays_held_and_a_rerun_is_the_same(settings, on_gpu):
    def run():
        cluster = flat_cluster(FlatCost(step_s=0.02, on_gpu=on_gpu), **settings)
        requests = submit_many(cluster)
        cluster.run()
        cluster.run(until=cluster.clock.now + 1)
        return cluster, requests

    cluster, requests = run()
    for request in requests:
        spec, record = request.spec, request.record
        wanted = spec.sampling.seed - len(spec.prompt_ids) + 1 if spec.stop_ids else 64
        assert (record.error, record.output_tokens, len(record.chunks)) == (None, wanted, wanted)
        assert record.finish_reason == ("stop" if spec.stop_ids else "length")
    sampled = sum(worker.scheduler.counters.useful_slot_steps for worker in cluster.pools.workers.values())
    delivered = sum(request.record.output_tokens for request in requests)
    assert (
        sampled == delivered if len(cluster.pools.workers) == len(cluster.workers) else sampled >= delivered
    )
    for worker in cluster.workers:
        load = worker.engine.load()
        assert (load.kv_pages_held, load.running, load.waiting, load.open_transfers) == (0, 0, 0, 0)
    assert [request.record for request in run()[1]] == [request.record for request in requests]


def test_requests_are_refused_as_the_router_refuses_them():
    cluster = flat_cluster(kv_tokens=1024, max_queue=2)
    requests = [cluster.submit(*lengths) for lengths in [(1024, 1), (1000, 25), (100, 2), (100, 2), (100, 2)]]
    cluster.run()
    assert [request.record.error for request in requests] == ["http_400", "http_400", None, None, "http_429"]
    assert "--kv-tokens" in requests[1].record.detail


def test_routers_share_the_queue_limit():
    cluster = flat_cluster(colocated=1, routers=2, max_queue=2, max_batch_size=1)
    for at in (0, 0.3, 0.3):
        cluster.submit(10, 50, at=at, router=0)
    late = cluster.submit(10, 1, at=1, router=1)
    cluster.run()
    assert late.record.error == "http_429"


def test_a_client_gives_up_on_a_cluster_that_makes_no_progress():
    cluster = flat_cluster(FlatCost(step_s=1e6), colocated=1, timeout_s=10)
    request = cluster.submit(100, 5)
    cluster.run()
    assert (request.record.error, cluster.clock.now) == ("timeout", 10)


@pytest.mark.parametrize(("prompt", "answer", "grown"), [(2000, 2, "prefill"), (40, 200, "decode")])
def test_the_pool_that_is_short_grows_after_the_start_up_time_and_shrinks_again(prompt, answer, grown):
    cluster = flat_cluster(
        prefill="1:2", decode="1:2", max_batch_size=16, disaggregate="always", scale_down_delay=5
    )
    for number in range(40):
        cluster.submit(prompt, answer, at=number / 2)
    cluster.run(until=120)
    [added] = list(cluster.pools.workers.values())[2:]
    assert added.member.role == grown
    assert 5 + 2 <= added.started_at < added.left_at
    assert added.scheduler.counters.steps
    assert not cluster.in_flight


def test_an_observer_sees_the_cluster_after_every_event():
    cluster, held = flat_cluster(colocated=1), set()
    cluster.submit(20, 20)
    cluster.run(after_event=lambda: held.add(cluster.workers[0].scheduler.pool.held))
    assert held == {0, 2, 3}


@pytest.mark.parametrize(("tp", "words"), [(1, "do not fit a prefill worker at TP 1"), (16, "spans nodes")])
def test_a_layout_that_cannot_run_is_an_error(tp, words):
    with pytest.raises(SetupError, match=words):
        SimulatedCluster(Settings(tp=tp), llama_70b())
