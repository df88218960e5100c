"""Steps that are replayed from CUDA graphs, against eager steps."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from cluster.requests import Sampling
from loadgen.bench.engine.shapes import SHAPES, TINY
from loadgen.bench.engine.steps import make_batch, next_decode, runner_options
from protos.worker_pb2 import Submit
from tests.gpu.devices import DEVICE, ON_GPU
from tests.gpu.kernel_errors import row_error
from workers.kernels.cuda import CudaKernels
from workers.runner.model_runner import ModelRunner
from workers.sampling.draw import Draw
from workers.sampling.processors import LogitsProcessor

pytestmark = pytest.mark.gpu

SHAPE = replace(SHAPES["8b"], layers=2) if ON_GPU else TINY
DTYPE, LENGTH, BATCH_SIZES = ("bfloat16", 2200, [33, 1, 8, 3, 40]) if ON_GPU else ("float32", 80, [3, 1])
# A mixed step's decodes, and the lengths of its prompt chunks.
MIXES = [(38, [200, 2]), (0, [5]), (1, [255]), (7, [30, 30, 30])] if ON_GPU else [(2, [9, 2]), (0, [5])]
# A graph pads its batch, which changes the order in which the matrix products sum, and so their rounding.
TOLERANCE = {"float32": 2e-4, "bfloat16": 3e-2}[DTYPE]


def make_runner(graphs):
    sequences, tokens = (40, 256) if ON_GPU else (4, 16)
    options = runner_options(
        DEVICE, DTYPE, sequences=sequences, length=LENGTH, step_tokens=tokens, graphs=graphs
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


@pytest.mark.parametrize(("decodes", "chunks"), [*((size, []) for size in BATCH_SIZES), *MIXES])
def test_a_replayed_step_matches_an_eager_one(eager, graphed, decodes, chunks, record_property):
    graphed.cache.tensors[0].copy_(eager.cache.tensors[0].normal_())
    ids = [torch.randint(SHAPE.vocab, (count,)).tolist() for count in [1] * decodes + chunks]
    batch = make_batch([(int(torch.randint(LENGTH - len(new) + 1, ())), new) for new in ids], LENGTH)
    assert graphed.forward.graphs.bucket_for(batch)
    logits_error = row_error(graphed.logits(batch), eager.logits(batch))
    kv_error = row_error(graphed.cache.tensors[0], eager.cache.tensors[0])
    name = f"{decodes} decodes and {sum(chunks)} prompt tokens" if chunks else f"batch {decodes}"
    record_property(name, {"logits_error": logits_error, "kv_error": kv_error})
    assert logits_error <= TOLERANCE
    assert kv_error <= TOLERANCE


def test_steps_queued_without_a_host_sync_give_the_same_tokens(graphed, record_property):
    prompts = torch.randint(SHAPE.vocab, (2, 7)).tolist()
    prefill = make_batch([(0, prompt) for prompt in prompts], LENGTH)
    samplings = [Sampling(), Sampling(temperature=1, top_p=0.9, seed=7)]
    processing = {"repetition_penalty": 1.3, "frequency_penalty": -2}
    submits = [Submit(token_ids=prompt, answer_start=7, logits_processing=processing) for prompt in prompts]
    processors = [LogitsProcessor(submit, None) for submit in submits]
    # No draw is told of an answer's tokens, so the penalties rest on the counts that the device keeps.
    draws = [
        [Draw(how, 7 + step, 5, *rest) for how, *rest in zip(samplings, processors, prompts, strict=True)]
        for step in range(8 if ON_GPU else 3)
    ]
    waited = [graphed.launch(prefill, draws[0]).result().token_ids]
    for step in range(1, len(draws)):
        batch = make_batch([(6 + step, tokens) for tokens in waited[-1]], LENGTH)
        waited.append(graphed.launch(batch, draws[step]).result().token_ids)
    with host_syncs_forbidden():
        pending = [graphed.launch(prefill, draws[0])]
        pending += [graphed.launch(next_decode([6 + n] * 2, LENGTH), draws[n]) for n in range(1, len(draws))]
    queued = [step.result().token_ids for step in pending]
    record_property("penalised steps queued without waiting", {"same_tokens": queued == waited})
    assert queued == waited
