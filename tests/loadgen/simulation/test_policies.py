"""The scheduling and placement policies at the shape of Llama-70B on H100s at TP 2, where KV is scarce."""

import random
from dataclasses import dataclass

import pytest

from cluster.config.settings import PAGE_SIZE, Settings
from loadgen.simulation.cluster import SimulatedCluster
from tests.loadgen.simulation.costs import llama_70b

SAMPLE_S = 0.1
# Moving a request takes a step of each of two workers.
MOVE_S = 1.0
MAX_TOKENS = 8192  # of an answer that ends on a stop id
LAYOUTS = {
    "2+2": {"prefill": 2, "decode": 2},
    "1+3, two routers": {"prefill": 1, "decode": 3, "routers": 2},
    "4 colocated": {"colocated": 4},
}


@dataclass(frozen=True)
class Traffic:
    """Log-normal lengths, with a sigma of 1."""

    median_prompt: int
    median_answer: int
    capacity: float  # about the most requests a second that the best of the layouts finishes


TRAFFIC = {
    "chat": Traffic(1000, 120, 12),
    "documents": Traffic(4000, 60, 3.4),
    "long answers": Traffic(300, 400, 9),
}


def cluster_of(**layout):
    """The queue holds all of an overload, so that no request escapes the bounds by being refused."""
    return SimulatedCluster(Settings(tp=2, max_model_len=60_000, max_queue=10_000, **layout), llama_70b())


def offer(cluster, traffic, load, seed, seconds, stops):
    """With `stops`, every answer ends on a stop id, far below its `max_tokens`."""
    chance, requests, at = random.Random(seed), [], 0
    longest = min(50_000, *(PAGE_SIZE * each.scheduler.pool.total - MAX_TOKENS for each in cluster.workers))
    while (at := at + chance.expovariate(load * traffic.capacity)) < seconds:
        prompt = min(longest, 1 + int(traffic.median_prompt * chance.lognormvariate(0, 1)))
        answer = min(2000, 2 + int(traffic.median_answer * chance.lognormvariate(0, 1)))
        limit, stop_after = (MAX_TOKENS, answer) if stops else (answer, None)
        requests.append(cluster.submit(prompt, limit, at=at, stop_after=stop_after))
    return requests


def could_start(worker, sequence):
    """Whether a worker with no queue has room, even if every answer runs to its `max_tokens`."""
    sequences = list(worker.scheduler.sequences.values())
    pages = sum(-(-each.last_step_len // PAGE_SIZE) for each in [*sequences, sequence])
    is_behind = worker.member.role != "decode" and any(each.computed < each.prompt_len for each in sequences)
    return not is_behind and pages <= worker.scheduler.pool.total


def longest_needless_wait(cluster):
    """Runs the cluster. Returns how long any request waited on one worker while one other could start it."""
    since, longest = {}, 0

    def sample():
        nonlocal since, longest
        unqueued = [w for w in cluster.workers if all(each.pages for each in w.scheduler.sequences.values())]
        waits = [
            (sequence, other)
            for other in unqueued
            for worker in cluster.workers
            if worker.member.role == other.member.role
            for sequence in worker.scheduler.sequences.values()
            if not sequence.pages
            and len(sequence.tokens) == sequence.prompt_len
            and could_start(other, sequence)
        ]
        since = {wait: since.get(wait, cluster.clock.now) for wait in waits}
        longest = max([longest, *(cluster.clock.now - began for began in since.values())])

    cluster.clock.every(SAMPLE_S, sample)
    cluster.run()
    return longest


def check(layout, traffic, load, seed, seconds, stops):
    cluster = cluster_of(**LAYOUTS[layout])
    requests = offer(cluster, TRAFFIC[traffic], load, seed, seconds, stops)
    needless_wait = longest_needless_wait(cluster)
    assert not any(request.record.error for request in requests)
    assert max(request.worst_itl for request in requests) <= 1
    assert needless_wait <= MOVE_S


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "traffic", "load", "stops"),
    [
        ("2+2", "chat", 3, False),
        ("2+2", "documents", 1, True),
        ("2+2", "long answers", 3, False),
        ("1+3, two routers", "documents", 3, False),
        ("4 colocated", "chat", 3, True),
    ],
)
def test_no_stream_stalls_and_no_request_waits_beside_room(layout, traffic, load, stops):
    check(layout, traffic, load, 0, 20, stops)


@pytest.mark.long
@pytest.mark.parametrize("stops", [False, True], ids=["max_tokens", "stop ids"])
@pytest.mark.parametrize(("load", "seed"), [(0.7, 1), (1.5, 2), (3, 3)])
@pytest.mark.parametrize("traffic", TRAFFIC)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_same_for_a_minute_of_every_mix(layout, traffic, load, seed, stops):
    check(layout, traffic, load, seed, 60, stops)


def test_kv_lands_soon_after_the_first_token_on_a_busy_prefill_worker():
    cluster = cluster_of(prefill=1, decode=1, disaggregate="always")
    requests = [cluster.submit(6000, 8, at=0.8 * number) for number in range(12)]
    cluster.run()
    assert max(request.record.chunks[1] - request.record.chunks[0] for request in requests) < 0.15
