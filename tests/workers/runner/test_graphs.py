"""Steps in the static buffers of CUDA graphs. A CPU runs them uncaptured."""

from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from cluster.config.settings import Settings
from cluster.model import memory
from cluster.requests import Sampling
from loadgen.bench.engine.shapes import SHAPES, TINY
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fake_card import FakeCard
from tests.support.launches import Launches
from tests.support.runner_driver import generate, make_batch, poisoned_runner, random_prompts
from tests.support.traffic import draws_of, random_submit, sequence_of, serve


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"))


def test_mixed_traffic_stays_in_graphs_and_gets_the_same_tokens(folder):
    submits = [random_submit(seed, 259) for seed in range(30)]
    eager, graphed = (poisoned_runner(folder, graphs=graphs, max_step_tokens=37) for graphs in (False, True))
    graphed.forward.recorded = Mock(side_effect=AssertionError("a step ran eagerly"))
    assert serve(graphed, submits, overlap=False) == serve(eager, submits, overlap=False)


def test_a_step_beyond_the_largest_bucket_runs_eagerly_between_graphs(folder):
    runner, prompts = poisoned_runner(folder, graphs=True, graph_tokens=16), random_prompts(5, 20, 30)
    runner.forward.recorded = eager = Mock(wraps=runner.forward.recorded)
    assert generate(runner, prompts, 4) == generate(poisoned_runner(folder), prompts, 4)
    assert eager.call_count == 2


def test_static_buffers_never_move(folder, monkeypatch):
    """A captured graph would go on reading the addresses and integers of its first run."""
    runner, seen = poisoned_runner(folder, graphs=True), {}
    forward = runner.model.forward

    def spy(token_ids, metadata, cache, rows=None):
        fields = [*(getattr(metadata, name) for name in metadata.__slots__), *cache]
        frozen = tuple((x.data_ptr(), x.shape, x.stride()) if torch.is_tensor(x) else x for x in fields)
        seen.setdefault((len(token_ids), metadata.decode_count), set()).add(frozen)
        return forward(token_ids, metadata, cache, rows)

    monkeypatch.setattr(runner.model, "forward", spy)
    for count in (2, 3, 5, 8):
        generate(runner, random_prompts(*range(1, 4 * count, 4)), 20, samplings=[Sampling(1.0)] * count)
    assert set(seen) >= {(1, 1), (2, 2), (4, 4), (8, 8), (16, None), (64, None), (96, None)}
    assert all(len(variants) == 1 for variants in seen.values())


@pytest.mark.parametrize("layers", [1, 4])
def test_a_mixed_step_on_a_gpu_takes_a_dozen_launches_however_deep_the_model(layers):
    pytest.importorskip("triton")
    sequences = [sequence_of(random_submit(seed, TINY.vocab), TINY.vocab) for seed in range(8)]
    batch = make_batch([(row, 9, [-1 - row]) for row in range(7)] + [(7, 0, [1] * 20)])
    with FakeCard().installed() as card:
        runner, replay = card.runner(replace(TINY, layers=layers).spec, max_step_tokens=32), Mock()
        runner.forward.graphs._replays = dict.fromkeys(runner.forward.graphs._replays, replay)
        with Launches() as launches:
            runner.launch(batch, draws_of(sequences))
    assert replay.call_count == 1 and len(launches.seen) <= 11, launches.seen


def test_a_decode_workers_graphs_hold_a_full_batch_beside_its_own_prompts():
    settings = Settings()
    limits = memory.limits_of(settings, "decode", SHAPES["70b-tp2"].spec, gpu=True)
    buckets = memory.token_buckets(limits.graph_tokens)
    assert buckets[-1] == limits.max_batch_size + settings.local_prefill_budget(True) > limits.max_batch_size
