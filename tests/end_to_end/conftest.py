"""Models, reference answers, and the clusters that tests share.

A test gets a shared cluster whole and must leave it clean. Its counters and its prefix cache carry over, so
compare counters before and after, and give a prompt that must be computed a `cache_salt` of its own.
"""

import os
import random
import signal
from contextlib import ExitStack, contextmanager

import pytest
from transformers import AutoTokenizer

from cluster.config.settings import DEFAULT_MODEL
from cluster.model.hub import fetch_model
from tests.support.bare import Bare
from tests.support.checkpoints import reference_tokens, tiny_checkpoint
from tests.support.live import Live, eventually, survivors

STORY = (
    "The night ferry left the harbour at ten, carrying four lorries, a brass band and a crate of bees. "
    "Its captain had crossed this water 3,112 times and still checked every chart. "
    "def knots(metres, seconds): return metres / seconds * 1.944\n"
    "At the café on deck, a child asked why the moon followed the boat, and her father began to explain. "
)


@pytest.fixture(scope="session")
def real_tokenizer():
    return AutoTokenizer.from_pretrained(fetch_model(DEFAULT_MODEL, weights=False))


@pytest.fixture(scope="session")
def real_cases(real_tokenizer):
    """Twenty prompts for the real model, around the edges of pages and chunks, and transformers' answers."""
    folder, story = fetch_model(DEFAULT_MODEL, weights=True), real_tokenizer.encode(STORY * 9)
    lengths = [1, 2, 5, 9, 15, 16, 17, 24, 31, 32, 33, 47, 64, 70, 90, 128, 150, 256, 257, 530]
    prompts = [story[3 * index :][:length] for index, length in enumerate(lengths)]
    return [(ids, reference_tokens(folder, ids, 1 + 7 * index % 24)) for index, ids in enumerate(prompts)]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


def tiny_cases(folder, count=20, longest=300):
    chance = random.Random(0)
    prompts = [[chance.randrange(256) for _ in range(chance.randint(1, longest))] for _ in range(count)]
    return [(ids, reference_tokens(folder, ids, chance.randint(1, 40))) for ids in prompts]


def pytest_collection_modifyitems(items):
    """Ray is never quite idle, so the modules that share it run together, and first."""
    on_ray = {test.path for test in items if "real_cluster" in test.fixturenames}
    items.sort(key=lambda test: test.path not in on_ray)


class SharedClusters:
    """Each starts for the first test that asks for it, and stops after the last."""

    def __init__(self, tests):
        self._last_user = {name: test for test in tests for name in test.fixturenames}
        self._running = {}

    def lend(self, request, start):
        name = request.fixturename
        if name not in self._running:
            stack = ExitStack()
            cluster = stack.enter_context(start())
            self._running[name] = stack, cluster, len(cluster.workers())
        _, cluster, size = self._running[name]
        try:
            eventually(lambda: _is_whole(cluster, size))
            yield cluster
            cluster.assert_clean()
        except Exception:
            self._stop(name)  # The next test gets a new one.
            raise
        if self._last_user.get(name) is request.node:
            self._stop(name)

    def stop(self):
        for name in list(self._running):
            self._stop(name)

    def _stop(self, name):
        stack, _, _ = self._running.pop(name)
        stack.close()


def _is_whole(cluster, size):
    return cluster.healthy() and cluster.metric("baton_workers", state="ready") == size


@pytest.fixture(scope="session")
def shared_clusters(request):
    clusters = SharedClusters(request.session.items)
    yield clusters
    clusters.stop()


@contextmanager
def _served_until_ctrl_c():
    with Live("--dtype", "float32") as cluster:
        yield cluster
        processes = cluster.processes()
        os.killpg(cluster.process.pid, signal.SIGINT)  # as a terminal sends it
        assert cluster.wait() == 0
        assert survivors(processes) == []
        assert not any("Traceback" in line for line in cluster.output)


@pytest.fixture
def real_cluster(request, shared_clusters):
    """`baton serve --dtype float32`: the real model on Ray, with every other setting at its default."""
    yield from shared_clusters.lend(request, _served_until_ctrl_c)


@pytest.fixture
def tiny_cluster(request, shared_clusters, tiny_model):
    """Two prefill workers, two decode workers at TP 2 and two routers. Every prompt's KV crosses a link."""
    shape = {"prefill": 2, "decode": 2, "decode_tp": 2, "routers": 2, "disaggregate": "always"}
    yield from shared_clusters.lend(request, lambda: Bare(tiny_model, kv_tokens=32_768, **shape))
