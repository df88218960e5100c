"""Seeded faults in a simulated cluster, whose model's answers depend on the KV in its pages."""

import random
from collections import Counter

import numpy as np
import pytest

from cluster.config.settings import PAGE_SIZE, Settings
from loadgen.simulation.cluster import SimulatedCluster
from loadgen.simulation.faults import Faults
from loadgen.simulation.worker import SimulatedWorker
from protos.rank_pb2 import TransferEvent
from tests.loadgen.simulation.costs import FlatCost
from tests.support.fake_model import UNWRITTEN, answer, next_token

FAULTS_A_RUN = 10
KINDS = ["kill", "freeze", "drain", "cut_streams", "fail_transfer", "restart_control_plane"]
SHAPES = [
    {"prefill": 2, "decode": 2, "disaggregate": "always", "routers": 2},
    {"prefill": 1, "decode": 1, "disaggregate": "always"},
    {"prefill": 1, "decode": 2},
    {"prefill": "1:2", "decode": "1:3", "scale_down_delay": 5},
    {"colocated": 2, "routers": 2},
    {"workers": 4, "disaggregate": "always", "routers": 2, "scale_up_delay": 0},
    {"workers": "1:3", "scale_down_delay": 5},
]


def checksum_workers():
    """A token's KV is its id, and the next token is a checksum of the KV that the page table points to."""
    wire = {}

    class Worker(SimulatedWorker):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.kv = np.full(self.scheduler.limits.page_count * PAGE_SIZE, UNWRITTEN)
            self.staged, self.sampled = {}, []

        def deliver(self, message):
            if isinstance(message, TransferEvent) and message.HasField("received"):
                chunk = message.received.chunk
                self.staged[message.received.buffer_id] = wire[chunk.attempt_id, chunk.start]
            super().deliver(message)

        def execute(self, stores, sends, batch, draws):
            for store in stores:
                self.kv[list(store.slots)] = self.staged.pop(store.buffer_id)[: len(store.slots)]
            for send in sends:
                wire[send.attempt_id, send.start] = self.kv[list(send.slots)]
            return super().execute(stores, sends, batch, draws)

        def sample(self, batch, draws):
            self.kv[batch.slots] = [id if id >= 0 else self.sampled[-1 - id] for id in batch.token_ids]
            pages = self.kv.reshape(-1, PAGE_SIZE)
            tables = batch.page_table[batch.query_starts.searchsorted(batch.sample_rows, side="right") - 1]
            self.sampled = [
                next_token(pages[table].reshape(-1)[: draw.position])
                for table, draw in zip(tables, draws, strict=True)
            ]
            return [[token] for token in self.sampled]

    return Worker


def cluster_of(shape, *, on_gpu=False):
    settings = Settings(
        kv_tokens=1024, max_batch_size=8, max_step_tokens=64, local_prefill_tokens=16, **shape
    )
    cost = FlatCost(step_s=0.05, on_gpu=on_gpu)
    return SimulatedCluster(settings, cost, startup_s=2, worker_type=checksum_workers())


def run_with_faults(seed):
    """Returns counts of what happened, having checked every answer."""
    chance, counts = random.Random(seed), Counter()
    cluster = cluster_of(SHAPES[seed % len(SHAPES)], on_gpu=bool(seed % 2))
    faults, stem = Faults(cluster), [chance.randrange(97) for _ in range(64)]

    def strike():
        if not cluster.workers:
            cluster.clock.after(1, strike)
            return
        counts["faults"] += 1
        getattr(faults, chance.choice(KINDS))(chance.choice(cluster.workers))

    requests, at = [], 0
    for _ in range(FAULTS_A_RUN):
        at += chance.uniform(3, 10)
        cluster.clock.at(at, strike)
        for _ in range(6):  # These are at every stage when the fault comes.
            prompt = stem[: chance.choice([0, 64])] + chance.choices(range(97), k=chance.randint(1, 150))
            requests.append(cluster.submit(prompt, chance.randint(1, 40), at=at + chance.uniform(-1.5, 0.3)))
    cluster.run(until=at)
    cluster.run()
    cluster.run(until=cluster.clock.now + 10)
    for request in requests:
        assert not request.record.error, f"seed {seed}: {request.record}"
        assert request.routed.tokens == answer(request.spec.prompt_ids, request.spec.max_tokens), seed
    for load in (worker.engine.load() for worker in cluster.workers):
        assert not (load.kv_pages_held or load.open_transfers or load.running or load.waiting), seed
    return counts + Counter(requests=len(requests), retried=sum(r.routed.attempts > 1 for r in requests))


@pytest.mark.parametrize("count", [70, pytest.param(1000, marks=pytest.mark.long)])
def test_seeded_faults_lose_no_request_and_change_no_answer(count):
    counts = sum(map(run_with_faults, range(count // FAULTS_A_RUN)), Counter())
    print(dict(counts))
    assert counts["faults"] == count
    assert counts["retried"] > count / 4, "the faults must hit requests"


def test_a_live_stream_outranks_a_restarted_control_planes_list():
    cluster = cluster_of({"colocated": 2})
    faults, request = Faults(cluster), cluster.submit([1, 2, 3], 100)
    cluster.run(until=1)
    (busy,) = [worker for worker in cluster.workers if worker.engine.load().running]
    faults.restart_control_plane(late=busy)
    cluster.run()
    assert (request.routed.attempts, request.routed.tokens) == (1, answer([1, 2, 3], 100))
