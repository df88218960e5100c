"""Models, and the clusters that tests share.

Two shared clusters run on Ray: `real_cluster` and `declared_cluster`. Any other test starts Ray only if its
subject is how a command starts or ends Ray. The rest use `Bare` clusters, which start in about a second.

A test gets a shared cluster whole and must leave it clean. Its counters and its prefix cache carry over, so
compare counters before and after, and give a prompt that must be computed a `cache_salt` of its own.
"""

import os
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from cluster.config.settings import DEFAULT_MODEL
from cluster.model.hub import fetch_model
from tests.end_to_end.cases import story_cases
from tests.end_to_end.declared import ENDLESS, GPUS, PATIENCE_S, Declared
from tests.support.bare import Bare
from tests.support.checkpoints import tiny_checkpoint
from tests.support.live import Live, eventually, survivors

# The modules that use one of these fixtures run together on one pytest worker, in this order and before all
# other tests. Each costly fixture is then built once, and no Ray idles beside tests that do not need it.
GROUP_OF_FIXTURE = {
    "real_cluster": "real-model",
    "real_cases": "real-model",
    "tiny_cluster": "tiny-cluster",
    "declared_cluster": "declared-cluster",
}


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    ours = [test for test in items if Path(__file__).parent in test.path.parents]
    place = {test.path: len(GROUP_OF_FIXTURE) for test in ours}
    for index, fixture in reversed(list(enumerate(GROUP_OF_FIXTURE))):
        place |= {test.path: index for test in ours if fixture in test.fixturenames}
    items.sort(key=lambda test: place.get(test.path, len(GROUP_OF_FIXTURE) + 1))
    groups = dict(enumerate(GROUP_OF_FIXTURE.values()))
    for test in ours:
        test.add_marker(pytest.mark.slow)
        if place[test.path] in groups and config.pluginmanager.hasplugin("xdist"):
            test.add_marker(pytest.mark.xdist_group(groups[place[test.path]]))
    return (yield)


@pytest.fixture(scope="session")
def real_tokenizer():
    return AutoTokenizer.from_pretrained(fetch_model(DEFAULT_MODEL, weights=False))


@pytest.fixture(scope="session")
def real_cases(real_tokenizer):
    return story_cases(real_tokenizer)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def long_context_model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("long"), max_position_embeddings=ENDLESS + 1000)


class SharedClusters:
    """Each cluster starts for the first test that asks for it, and stops after the last."""

    def __init__(self, tests):
        self._last_user = {name: test for test in tests for name in test.fixturenames}
        self._running = {}

    def lend(self, request, start, workers=None):
        """Waits until `workers` are ready, since an earlier test may have killed some."""
        name = request.fixturename
        if name not in self._running:
            stack = ExitStack()
            self._running[name] = stack, stack.enter_context(start())
        _, cluster = self._running[name]
        try:
            eventually(lambda: cluster.healthy() and workers in (None, _ready_workers(cluster)))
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
        stack, _ = self._running.pop(name)
        stack.close()


def _ready_workers(cluster):
    return cluster.metric("baton_workers", state="ready")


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
        os.killpg(cluster.process.pid, signal.SIGINT)  # A terminal signals the whole group too.
        assert cluster.wait() == 0
        assert survivors(processes) == []
        assert not any("Traceback" in line for line in cluster.output)


@pytest.fixture
def real_cluster(request, shared_clusters):
    """`baton serve --dtype float32`: the real model on Ray, with every other setting at its default."""
    yield from shared_clusters.lend(request, _served_until_ctrl_c, workers=2)


@pytest.fixture
def declared_cluster(request, shared_clusters, long_context_model):
    """A tiny model, deployed on Ray from a Serve config. Its pools start empty and autoscale."""
    arguments = {
        "model": str(long_context_model),
        "dtype": "float32",
        "prefill": "0:1",
        "decode": f"0:{GPUS}",
        "disaggregate": "always",
        "prefix_cache": False,
        "max_batch_size": 2,
        "max_step_tokens": 64,
        "kv_tokens": 2 * ENDLESS,
        "max_queue": 8,
        "worker_wait": PATIENCE_S,
        "scale_up_delay": 1,
        "scale_down_delay": 3,
    }
    yield from shared_clusters.lend(request, lambda: Declared(**arguments))


@pytest.fixture
def tiny_cluster(request, shared_clusters, tiny_model):
    """Two prefill workers, two decode workers at TP 2 and two routers. Every prompt's KV is transferred."""
    shape = {"prefill": 2, "decode": 2, "decode_tp": 2, "routers": 2, "disaggregate": "always"}

    def start():
        # Tests place prompts on a frozen worker, so the watchdog must leave them time to.
        return Bare(tiny_model, time_scale=0.5, kv_tokens=32_768, **shape)

    yield from shared_clusters.lend(request, start, workers=4)
