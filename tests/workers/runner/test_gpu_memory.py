"""How a GPU rank sizes its pool, on a card that only keeps an account of memory."""

from dataclasses import replace

import pytest

from cluster.errors import SetupError
from cluster.model.memory import GIB, MIB
from cluster.model.transfer_budget import CHANNEL_BYTES
from loadgen.bench.engine.shapes import TINY
from tests.support.fake_card import FakeCard
from workers.runner import model_runner, sizing

pytest.importorskip("triton")

SPEC = replace(TINY, layers=1, hidden=256, heads=16, kv_heads=16).spec
SETTINGS = {"kv_tokens": None, "max_model_len": 131_072, "max_batch_size": 16, "max_step_tokens": 16}
PEAK, HEADROOM = 300 * MIB, 0.02 * 2 * GIB


def start(card, **settings):
    with card.installed():
        return card.runner(SPEC, **SETTINGS | settings)


@pytest.mark.parametrize(
    ("others", "settings", "left_free"),
    [
        (0, {}, HEADROOM),
        (200 * MIB, {}, HEADROOM),
        (0, {"channel_count": 2}, HEADROOM + 2 * CHANNEL_BYTES),
        (0, {"gpu_memory_utilization": 0.75}, GIB / 2),
        (200 * MIB, {"gpu_memory_utilization": 0.75}, GIB / 2 - 200 * MIB),
        (0, {"gpu_memory_utilization": 1, "sharers": 2}, GIB),
    ],
)
def test_the_pool_takes_what_the_measured_peak_leaves_of_the_ranks_share(others, settings, left_free):
    card = FakeCard(others=others, step_peak=PEAK)
    runner = start(card, **settings)
    assert runner.footprint.weights + runner.footprint.activations == pytest.approx(PEAK, abs=MIB)
    assert card.free - runner.footprint.graphs == pytest.approx(left_free, abs=MIB)


def test_a_context_larger_than_its_estimate_comes_out_of_the_pool():
    card = FakeCard(step_peak=PEAK, context=GIB)
    runner = start(card)
    assert card.free - runner.footprint.graphs == pytest.approx(HEADROOM, abs=MIB)


def test_pinned_memory_is_reserved_after_the_capture_that_would_free_it():
    card, graphs_held = FakeCard(step_peak=PEAK), []
    with card.installed():
        model_runner.reserve_pinned_memory.side_effect = lambda: graphs_held.append(card.holds_graphs)
        card.runner(SPEC, **SETTINGS)
    assert graphs_held == [True]


def test_graphs_that_take_more_than_planned_shrink_the_pool(caplog):
    card = FakeCard(step_peak=PEAK, graphs=[200 * MIB])
    runner = start(card, channel_count=2)
    assert card.free == pytest.approx(HEADROOM + 2 * CHANNEL_BYTES + sizing.REBUILD_MARGIN, abs=MIB)
    assert runner.cache.tensors[0].shape[2] == runner.page_count
    assert "more GPU memory than planned" in caplog.text


@pytest.mark.parametrize(
    ("graphs", "settings", "message"),
    [
        ([200 * MIB, 400 * MIB], {}, "lacking after graph capture.*--gpu-memory-utilization"),
        ([200 * MIB], {"kv_tokens": 800_000}, "800,000 KV tokens take.*lower --kv-tokens"),
        ([0], {"gpu_memory_utilization": 0.3}, "1,024 KV tokens take .* room for 0"),
        ([GIB], {}, "lower --gpu-memory-utilization .*CUDA out of memory"),
    ],
)
def test_a_card_that_stays_short_is_one_clear_error(graphs, settings, message):
    with pytest.raises(SetupError, match=message):
        start(FakeCard(step_peak=PEAK, graphs=graphs), channel_count=2, **settings)
