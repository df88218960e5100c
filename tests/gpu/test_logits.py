"""One rank's logits on the Triton kernels, against transformers."""

import pytest
import torch

from loadgen.bench.engine.steps import make_batch, runner_options
from tests.gpu.checkpoint import SHAPE, reference_logits, save_checkpoint
from tests.gpu.devices import DEVICE, ON_GPU
from tests.gpu.kernel_errors import row_error
from workers.kernels.cuda import CudaKernels
from workers.runner.model_runner import ModelRunner

pytestmark = pytest.mark.gpu

FLOAT32_TOLERANCE = 2e-4
ROUNDING_ALLOWANCE = 2  # A 16-bit dtype may have this many times the error that transformers has in it.
HALF, CHUNK = ("bfloat16", 300) if ON_GPU else ("float16", 9)
# The new tokens of two sequences in each step: two prefills, a prefill chunk beside a decode, and decodes.
STEPS = [(2 * CHUNK, CHUNK // 3), (CHUNK, 1), (1, 1), (1, 1)]
ENDS = torch.tensor(STEPS).cumsum(0)
LENGTH = int(ENDS.max())


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, save_checkpoint(folder)


def transformers_logits(model, sequences):
    return torch.stack([reference_logits(model, sequences[i])[ENDS[:, i] - 1] for i in (0, 1)], dim=1)


def baton_logits(folder, dtype, sequences):
    options = runner_options(DEVICE, dtype, sequences=2, length=LENGTH, step_tokens=3 * CHUNK, folder=folder)
    runner = ModelRunner(options, kernels=CudaKernels())
    runner.cache.tensors[0].fill_(torch.nan)  # A read of an unwritten slot then spoils the logits.
    logits = []
    for counts, ends in zip(STEPS, ENDS.tolist(), strict=True):
        spans = zip(sequences, counts, ends, strict=True)
        batch = make_batch([(end - count, ids[end - count : end]) for ids, count, end in spans], LENGTH)
        logits.append(runner.logits(batch).float().cpu())
    return torch.stack(logits)


@pytest.mark.parametrize("dtype", [HALF, "float32"])
def test_logits_match_transformers(checkpoint, dtype, record_property):
    folder, model = checkpoint
    sequences = torch.randint(SHAPE.vocab, (2, LENGTH)).tolist()
    exact, allowed = transformers_logits(model, sequences), FLOAT32_TOLERANCE
    if dtype == HALF:
        rounded = type(model).from_pretrained(folder, dtype=dtype).to(DEVICE)
        allowed = ROUNDING_ALLOWANCE * row_error(transformers_logits(rounded, sequences), exact)
    error = row_error(baton_logits(folder, dtype, sequences), exact)
    record_property(dtype, {"logits_error": error, "allowed": allowed})
    assert error <= allowed
