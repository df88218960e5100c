"""Steps that are replayed from CUDA graphs, against eager steps."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from cluster.requests import Sampling
from loadgen.bench.engine.shapes import SHAPES, TINY
from loadgen.bench.engine.steps import make_batch, next_decode, runner_options
from tests.gpu.devices import DEVICE, ON_GPU
from tests.gpu.kernel_errors import row_error
from workers.kernels.cuda import CudaKernels
from workers.runner.model_runner import ModelRunner
from workers.sampling.draw import Draw

pytestmark = pytest.mark.gpu

SHAPE = replace(SHAPES["8b"], layers=2) if ON_GPU else TINY
DTYPE, LENGTH, BATCH_SIZES = ("bfloat16", 2200, [33, 1, 8, 3, 40]) if ON_GPU else ("float32", 80, [3, 1])
# A graph pads its batch, which changes the order in which the matrix products sum, and so their rounding.
TOLERANCE = {"float32": 2e-4, "bfloat16": 3e-2}[DTYPE]


def make_runner(graphs):
    options = runner_options(
        DEVICE, DTYPE, sequences=max(4, *BATCH_SIZES), length=LENGTH, step_tokens=64, graphs=graphs
    )
    return ModelRunner(options, random_spec=SHAPE.spec, kernels=CudaKernels())


@pytest.fixture(scope="module")
def eager():
    return make_runner(graphs=False)


@pytest.fixture(scope="module")
def graphed():
    return make_runner(graphs=True)


@contextmanager
def host_syncs_forbidden():
    """Makes torch raise if the host waits for the GPU."""
    if ON_GPU:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if ON_GPU:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("size", BATCH_SIZES)
def test_a_replayed_decode_step_matches_an_eager_one(eager, graphed, size, record_property):
    graphed.cache.tensor.copy_(eager.cache.tensor.normal_())
    contexts, ids = torch.randint(LENGTH, (size,)).tolist(), torch.randint(SHAPE.vocab, (size, 1)).tolist()
    batch = make_batch(list(zip(contexts, ids, strict=True)), LENGTH)
    logits_error = row_error(graphed.logits(batch), eager.logits(batch))
    kv_error = row_error(graphed.cache.tensor, eager.cache.tensor)
    record_property(f"batch {size}", {"logits_error": logits_error, "kv_error": kv_error})
    assert logits_error <= TOLERANCE
    assert kv_error <= TOLERANCE


def test_steps_queued_without_a_host_sync_give_the_same_tokens(graphed, record_property):
    prompts = torch.randint(SHAPE.vocab, (2, 15)).tolist()
    prefill = make_batch([(0, prompt) for prompt in prompts], LENGTH)
    samplings = [Sampling(), Sampling(temperature=1, top_p=0.9, seed=7)]
    draws = [[Draw(sampling, 15 + step) for sampling in samplings] for step in range(8 if ON_GPU else 3)]
    waited = [graphed.launch(prefill, draws[0]).result().token_ids]
    for step in range(1, len(draws)):
        batch = make_batch([(14 + step, tokens) for tokens in waited[-1]], LENGTH)
        waited.append(graphed.launch(batch, draws[step]).result().token_ids)
    with host_syncs_forbidden():
        pending = [graphed.launch(prefill, draws[0])]
        pending += [graphed.launch(next_decode([14 + n] * 2, LENGTH), draws[n]) for n in range(1, len(draws))]
    queued = [step.result().token_ids for step in pending]
    record_property("steps queued without waiting", {"same_tokens": queued == waited})
    assert queued == waited
