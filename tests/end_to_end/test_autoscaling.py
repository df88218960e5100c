"""Pools growing and shrinking on a real Ray."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import psutil
import pytest

from tests.end_to_end.cases import tiny_cases
from tests.end_to_end.declared import ENDLESS, GPUS, until
from tests.support.checkpoints import reference_tokens
from tests.support.live import Live, concurrently, eventually, greedy, survivors


@pytest.fixture
def cluster(declared_cluster):
    return declared_cluster


def pool(cluster, role):
    return next(pool for pool in cluster.status()["pools"] if pool["role"] == role)


class Stream:
    """An answer that goes on until it is cancelled."""

    def __init__(self, cluster):
        self.tokens = []
        self.call = cluster.grpc.Generate(greedy([1, 2, 3], ENDLESS))
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with suppress(grpc.RpcError):
            for message in self.call:
                self.tokens += message.token_ids

    @property
    def refused(self):
        return self.call.done() and self.call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED

    def assert_flows(self):
        so_far = len(self.tokens)
        until(lambda: len(self.tokens) > so_far + 10 or self.call.done())
        assert not self.call.done(), self.call.details()


@contextmanager
def steady_traffic(cluster, cases):
    """Prompts of several chunks each, so that KV is always on its way. Every answer is checked."""
    over = threading.Event()

    def repeat(prompt, expected):
        while not over.is_set():
            assert cluster.over_grpc(prompt, len(expected)) == expected

    with ThreadPoolExecutor(len(cases)) as threads:
        clients = [threads.submit(repeat, *case) for case in cases]
        try:
            yield
        finally:
            over.set()
    for client in clients:
        client.result()


def test_pools_wake_grow_until_gpus_run_out_and_go_back_to_nothing(cluster, long_context_model):
    """This needs the shared cluster as it starts, so no test that uses it may come earlier."""
    assert cluster.workers() == []
    first = Stream(cluster)
    first.assert_flows()
    assert first.tokens[:10] == reference_tokens(long_context_model, [1, 2, 3], 10)
    assert [(d["role"], d["to_workers"], d["reason"]) for d in cluster.status()["decisions"][:2]] == [
        (role, 1, "a request needs it") for role in ("prefill", "decode")
    ]

    cluster.deploy(prefill=1)  # An idle prefill worker would give up its GPU.
    until(lambda: pool(cluster, "prefill")["min_workers"] == 1 and cluster.ready_ids("prefill"))
    burst = [Stream(cluster) for _ in range(30)]
    until(lambda: any(stream.refused for stream in burst))
    until(
        lambda: (
            len(cluster.ready_ids("decode")) == GPUS - 1 and pool(cluster, "decode")["unplaced_workers"] == 1
        )
    )
    shown = " ".join(cluster.baton("status").split())
    assert "1 cannot be placed: a worker needs 1 GPU on one node, and the most free on any node is 0" in shown
    assert "waiting, and a worker has 2 batch slots" in shown

    placed = cluster.ready_ids("decode")
    for stream in [stream for stream in burst if not stream.call.done()][3:]:
        stream.call.cancel()
    until(lambda: pool(cluster, "decode")["target_workers"] == GPUS - 1)
    until(lambda: not pool(cluster, "decode")["unplaced_workers"])
    with pytest.raises(AssertionError):
        eventually(lambda: cluster.ready_ids("decode") != placed, seconds=3)
    first.assert_flows()

    cluster.deploy(prefill="0:1")
    for stream in [first, *burst]:
        stream.call.cancel()
    cluster.assert_clean()
    until(lambda: not cluster.workers())
    assert [(p["target_workers"], p["demand"]) for p in cluster.status()["pools"]] == [(0, 0), (0, 0)]


@pytest.mark.long
def test_lowering_the_bounds_cuts_nothing_and_outlives_the_control_plane(cluster, long_context_model):
    cases = [case for case in tiny_cases(long_context_model) if len(case[0]) > 128][:3]
    cluster.fix_sizes(prefill=2, decode=2)
    before = cluster.worker_ids()
    streams = []
    while not all(worker["running"] for worker in cluster.workers("decode")):
        streams.append(Stream(cluster))
        streams[-1].assert_flows()

    with steady_traffic(cluster, cases):
        cluster.deploy(prefill=1, decode=2)
        until(lambda: len(cluster.workers("prefill")) == 1)
    assert cluster.metric("baton_request_migrations_total") == 0, "the leaving worker finished its transfers"
    assert "decode: fixed at 1" in cluster.baton("scale", "decode", "1")
    until(lambda: len(cluster.workers("decode")) == 1)
    for stream in streams:
        stream.assert_flows()
    after = cluster.worker_ids()
    assert after < before

    decisions = cluster.status()["decisions"]
    control_plane = next(p for p in cluster.processes() if "control-plane" in _title(p))
    control_plane.kill()
    until(lambda: not survivors([control_plane]))
    until(lambda: cluster.worker_ids() == after)
    assert cluster.status()["decisions"] == decisions
    assert pool(cluster, "decode")["max_workers"] == 1, "the config's 2 is older than `baton scale`"
    for stream in streams:
        stream.assert_flows()
        stream.call.cancel()
    cluster.assert_clean()


def _title(process):
    with suppress(psutil.Error, IndexError):
        return process.cmdline()[0]
    return ""


@pytest.mark.long
def test_on_the_real_model_each_kind_of_burst_grows_only_its_own_pool():
    chance = random.Random(0)
    bursts = {"prefill": (24, 800, 2), "decode": (24, 12, 200)}  # requests, prompt and answer tokens
    flags = ["--prefill", "1:2", "--decode", "1:2", "--max-batch-size", 4, "--scale-down-delay", 5]
    with Live(*flags) as live:
        for role, (count, prompt_tokens, answer_tokens) in bursts.items():
            earlier = len(live.status()["decisions"])
            prompts = [[chance.randrange(1000, 40_000) for _ in range(prompt_tokens)] for _ in range(count)]
            with ThreadPoolExecutor(1) as thread:
                burst = thread.submit(
                    concurrently, lambda ids, n=answer_tokens: live.over_grpc(ids, n), prompts
                )
                until(lambda role=role: len(live.ready_ids(role)) == 2)
            assert [len(answer) for answer in burst.result()] == [answer_tokens] * count
            until(lambda: len(live.workers()) == 2)
            changes = [(d["role"], d["to_workers"]) for d in live.status()["decisions"][earlier:]]
            assert changes == [(role, 2), (role, 1)]
            assert any(f"{role} grows from 1 to 2: " in line for line in live.output)
            live.assert_clean()
