"""Pools growing and shrinking on a real Ray."""

import json
import random
import subprocess
import sys
import threading
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import grpc
import psutil
import pytest

from tests.end_to_end.conftest import tiny_cases
from tests.end_to_end.declared import GPUS, Declared
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.live import Live, concurrently, eventually, greedy, survivors

ENDLESS = 200_000
PATIENCE_S = 180


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("roomy"), max_position_embeddings=ENDLESS + 1000)


@pytest.fixture(scope="module")
def cluster(model):
    with Declared(
        model=str(model),
        dtype="float32",
        prefill="0:1",
        decode=f"0:{GPUS}",
        disaggregate="always",
        prefix_cache=False,
        max_batch_size=2,
        max_step_tokens=64,
        kv_tokens=2 * ENDLESS,
        max_queue=8,
        worker_wait=PATIENCE_S,
        scale_up_delay=1,
        scale_down_delay=3,
    ) as declared:
        until(declared.healthy)
        yield declared


def until(condition):
    def quietly():
        time.sleep(0.2)  # Each look at the status costs the cluster CPU.
        with suppress(urllib.error.HTTPError):  # Status is away while the control plane is.
            return condition()

    return eventually(quietly, PATIENCE_S)


def status(cluster):
    return json.loads(cluster.get("/v1/cluster"))


def pool(cluster, role):
    return next(pool for pool in status(cluster)["pools"] if pool["role"] == role)


def ready(cluster, role):
    return {worker["id"] for worker in cluster.workers(role) if worker["state"] == "ready"}


def baton(cluster, *arguments):
    command = [sys.executable, "-m", "deploy.cli.main", *arguments, "--url", cluster.grpc_url]
    return " ".join(subprocess.check_output(command, text=True).split())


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


def test_pools_wake_grow_until_gpus_run_out_and_go_back_to_nothing(cluster, model):
    assert cluster.workers() == []
    first = Stream(cluster)
    first.assert_flows()
    assert first.tokens[:10] == reference_tokens(model, [1, 2, 3], 10)
    assert [(d["role"], d["to_workers"], d["reason"]) for d in status(cluster)["decisions"][:2]] == [
        (role, 1, "a request needs it") for role in ("prefill", "decode")
    ]

    cluster.deploy(prefill=1)  # Idle, it would give up its GPU.
    until(lambda: pool(cluster, "prefill")["min_workers"] == 1 and ready(cluster, "prefill"))
    burst = [Stream(cluster) for _ in range(30)]
    until(lambda: any(stream.refused for stream in burst))
    until(
        lambda: len(ready(cluster, "decode")) == GPUS - 1 and pool(cluster, "decode")["unplaced_workers"] == 1
    )
    shown = baton(cluster, "status")
    assert "1 cannot be placed: a worker needs 1 GPU on one node, and the most free on any node is 0" in shown
    assert "waiting, and a worker seats 2" in shown

    placed = ready(cluster, "decode")
    for stream in [stream for stream in burst if not stream.call.done()][3:]:
        stream.call.cancel()
    until(lambda: pool(cluster, "decode")["target_workers"] == GPUS - 1)
    until(lambda: not pool(cluster, "decode")["unplaced_workers"])
    with pytest.raises(AssertionError):
        eventually(lambda: ready(cluster, "decode") != placed, seconds=3)
    first.assert_flows()

    cluster.deploy(prefill="0:1")
    for stream in [first, *burst]:
        stream.call.cancel()
    cluster.assert_clean()
    until(lambda: not cluster.workers())
    assert [(p["target_workers"], p["demand"]) for p in status(cluster)["pools"]] == [(0, 0), (0, 0)]


@pytest.mark.long
def test_lowering_the_bounds_cuts_nothing_and_outlives_the_control_plane(cluster, model):
    cases = [case for case in tiny_cases(model) if len(case[0]) > 128][:3]
    cluster.deploy(prefill=2, decode=2)
    until(lambda: len(ready(cluster, "prefill")) == len(ready(cluster, "decode")) == 2)
    before = {worker["id"] for worker in cluster.workers()}
    streams = []
    while not all(worker["running"] for worker in cluster.workers("decode")):
        streams.append(Stream(cluster))
        streams[-1].assert_flows()

    with steady_traffic(cluster, cases):
        cluster.deploy(prefill=1, decode=2)
        until(lambda: len(cluster.workers("prefill")) == 1)
    assert cluster.metric("baton_request_migrations_total") == 0, "the leaving worker finished its transfers"
    assert "decode: fixed at 1" in baton(cluster, "scale", "decode", "1")
    until(lambda: len(cluster.workers("decode")) == 1)
    for stream in streams:
        stream.assert_flows()
    after = {worker["id"] for worker in cluster.workers()}
    assert after < before

    decisions = status(cluster)["decisions"]
    control_plane = next(p for p in cluster.processes() if "control-plane" in _title(p))
    control_plane.kill()
    until(lambda: not survivors([control_plane]))
    until(lambda: {worker["id"] for worker in cluster.workers()} == after)
    assert status(cluster)["decisions"] == decisions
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
            earlier = len(status(live)["decisions"])
            prompts = [[chance.randrange(1000, 40_000) for _ in range(prompt_tokens)] for _ in range(count)]
            with ThreadPoolExecutor(1) as thread:
                burst = thread.submit(
                    concurrently, lambda ids, n=answer_tokens: live.over_grpc(ids, n), prompts
                )
                until(lambda role=role: len(ready(live, role)) == 2)
            assert [len(answer) for answer in burst.result()] == [answer_tokens] * count
            until(lambda: len(live.workers()) == 2)
            changes = [(d["role"], d["to_workers"]) for d in status(live)["decisions"][earlier:]]
            assert changes == [(role, 2), (role, 1)]
            assert any(f"{role} grows from 1 to 2: " in line for line in live.output)
            live.assert_clean()
