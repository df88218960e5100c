"""Serving launches no torch operator, and no binary of a Triton kernel, that start-up did not."""

from dataclasses import replace

import numpy as np
import pytest

from loadgen.bench.engine.shapes import TINY
from tests.support.fake_card import FakeCard
from tests.support.launches import Launches
from tests.support.proposers import Oracle
from tests.support.runner_driver import options
from tests.support.traffic import random_submit, serve
from workers.process.lone_rank import LoneRank
from workers.runner.model_runner import ModelRunner

SPEC = replace(TINY, layers=1, hidden=256, mlp=256, vocab=320).spec
SETTINGS = {"max_step_tokens": 72, "graph_tokens": 40, "speculates": True}
long = pytest.mark.long


def first_used_under_traffic(start):
    submits = [random_submit(seed, SPEC.vocab_size, 100) for seed in range(40)]
    with Launches() as starting:
        runner = start()
    with Launches() as serving:
        serve(runner, submits, overlap=runner.overlaps)
        proposer = Oracle("right", lambda stream, count: [stream.tokens[-1]] * count)
        serve(runner, submits[:8], overlap=runner.overlaps, proposer=proposer, at_once=2)
        slots = np.arange(3, 40, dtype=np.int32)
        runner.cache.scatter(slots, 0, runner.cache.gather(slots))
    assert any("topk" in launch[0] for launch in serving.seen)
    return set(serving.seen) - set(starting.seen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tp", "settings"),
    [
        (1, {}),
        (2, {"graphs": False}),
        (1, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
        pytest.param(2, {"quantization": "int8"}, marks=long),
        pytest.param(1, {"quantization": "int4"}, marks=long),
        pytest.param(1, {"quantization": "int4", "dtype": "float16", "graphs": False}, marks=long),
    ],
)
def test_on_a_gpu(tp, settings, monkeypatch):
    pytest.importorskip("triton")
    from tests.gpu.emulation import emulated_card

    # The kernels do not run, so no product could pass its trial.
    monkeypatch.setattr("workers.kernels.cuda.linear._passes_trial", lambda *arguments: True)
    with FakeCard().installed() as card, emulated_card(90):
        assert not first_used_under_traffic(lambda: card.runner(SPEC, LoneRank(0, tp), **SETTINGS | settings))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_a_cpu(dtype):
    settings = options(None, dtype=dtype, **SETTINGS)
    assert not first_used_under_traffic(lambda: ModelRunner(settings, random_spec=SPEC))
