"""The fused sampler against the reference, and its cost."""

import pytest
import torch

from loadgen.bench.engine.timing import median_seconds
from tests.gpu.devices import DEVICE, ON_GPU
from tests.gpu.sampler_draws import differing_draws
from tests.support.launches import Launches, triton_recorded
from tests.support.traffic import draws_of, random_submit, sequence_of
from workers.sampling.fused import FusedSampler

pytestmark = pytest.mark.gpu

VOCAB, ROWS, STEPS = (128_256, 64, 4) if ON_GPU else (333, 6, 2)
MOST_LAUNCHES = 10


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["with ties", "distinct"])
def test_it_draws_what_the_reference_draws(dtype, record_property):
    differing = differing_draws(ROWS, VOCAB, dtype, DEVICE, STEPS, longest=5000)
    record_property(f"draws from {dtype}", {"draws": ROWS * STEPS, "differing": len(differing)})
    assert differing == []


@pytest.mark.skipif(not ON_GPU, reason="the interpreter's launches and times mean nothing")
@pytest.mark.parametrize("size", [1, 256])
def test_a_step_takes_a_few_launches(size, record_property):
    """The time includes the host's work, and counting every penalised sequence afresh."""
    sampler = FusedSampler(size, VOCAB, DEVICE)
    draws = draws_of([sequence_of(random_submit(row, VOCAB), VOCAB) for row in range(size)])
    logits = 3 * torch.randn(size, VOCAB, dtype=torch.bfloat16, device=DEVICE)
    out = torch.zeros(size, dtype=torch.int32, device=DEVICE)
    with triton_recorded(run=True), Launches() as launches:
        sampler.sample(logits, draws, out)
    seconds = median_seconds(lambda: sampler.sample(logits, draws, out), DEVICE, 10)
    values = {"launches": len(launches.seen), "ms": 1e3 * seconds}
    record_property(f"batch {size}, every kind of sampling", values)
    assert len(launches.seen) <= MOST_LAUNCHES, launches.seen
