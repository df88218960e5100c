"""One rank's model on the Triton kernels: graphs against eager steps, and logits against transformers."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from cluster.requests import Sampling
from loadgen.bench.gpu.checks.kernels import row_error
from loadgen.bench.gpu.shapes import CHECKED_ON_CPU, CHECKED_ON_GPU, SHAPES
from loadgen.bench.gpu.steps import make_batch, next_decode, runner_options
from loadgen.bench.gpu.suite import Finding
from workers.kernels.cuda import CudaKernels
from workers.runner.batch import Draw
from workers.runner.model_runner import ModelRunner

FLOAT32_TOLERANCE = 2e-4
# Padding changes the matrix products' order of summing, and so their rounding.
GRAPH_TOLERANCE = {"float32": FLOAT32_TOLERANCE, "bfloat16": 3e-2}
ROUNDING_ALLOWANCE = 2  # times transformers' own error in the same half-width dtype


def check_graphs(device: torch.device) -> Iterator[Finding]:
    on_gpu = device.type == "cuda"
    spec = (replace(SHAPES["8b"], layers=2) if on_gpu else CHECKED_ON_CPU).spec
    dtype, length, sizes = ("bfloat16", 2200, [33, 1, 8, 3, 40]) if on_gpu else ("float32", 80, [3, 1])
    options = runner_options(device, dtype, sequences=max(4, *sizes), length=length, step_tokens=64)
    eager, graphed = (
        ModelRunner(replace(options, graphs=graphs), random_spec=spec, kernels=CudaKernels())
        for graphs in (False, True)
    )
    graphed.cache.copy_(eager.cache.normal_())
    for size in sizes:
        contexts, ids = torch.randint(length, (size,)).tolist(), torch.randint(spec.vocab_size, (size, 1))
        batch = make_batch(list(zip(contexts, ids.tolist(), strict=True)), length)
        error = row_error(graphed.logits(batch), eager.logits(batch))
        errors = {"logits_error": error, "kv_error": row_error(graphed.cache, eager.cache)}
        yield Finding(f"batch {size}", {**errors}, max(errors.values()) <= GRAPH_TOLERANCE[dtype])

    # A prefill and then decodes, queued all at once, must give what they give when each is waited for.
    prompts = torch.randint(spec.vocab_size, (2, 15)).tolist()
    first = make_batch([(0, prompt) for prompt in prompts], length)
    samplings = [Sampling(), Sampling(temperature=1, top_p=0.9, seed=7)]
    draws = [[Draw(sampling, 15 + step) for sampling in samplings] for step in range(8 if on_gpu else 3)]
    waited = [graphed.launch(first, draws[0]).result()]
    for step in range(1, len(draws)):
        batch = make_batch([(14 + step, [token]) for token in waited[-1]], length)
        waited.append(graphed.launch(batch, draws[step]).result())
    with _waiting_forbidden(device):
        queued = [graphed.launch(first, draws[0])]
        queued += [graphed.launch(next_decode([14 + n] * 2, length), draws[n]) for n in range(1, len(draws))]
    same = [pending.result() for pending in queued] == waited
    yield Finding("steps queued without waiting", {"same_tokens": same}, same)


@contextmanager
def _waiting_forbidden(device: torch.device) -> Iterator[None]:
    """Makes torch raise if the host waits for the GPU."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def check_logits(device: torch.device) -> Iterator[Finding]:
    # Importing transformers takes seconds, which `check_graphs` can do without.
    from loadgen.bench.gpu.reference import reference_logits, save_checkpoint

    on_gpu = device.type == "cuda"
    shape, half, chunk = (CHECKED_ON_GPU, "bfloat16", 300) if on_gpu else (CHECKED_ON_CPU, "float16", 9)
    # The new tokens of two sequences in each step: prefill, a chunk beside a decode, and decodes.
    steps = [(2 * chunk, chunk // 3), (chunk, 1), (1, 1), (1, 1)]
    ends = torch.tensor(steps).cumsum(0)
    length = int(ends.max())
    sequences = torch.randint(shape.vocab, (2, length)).tolist()

    with tempfile.TemporaryDirectory() as folder:
        model = save_checkpoint(shape, Path(folder))

        def expected() -> torch.Tensor:
            return torch.stack([reference_logits(model, sequences[i])[ends[:, i] - 1] for i in (0, 1)], dim=1)

        exact = expected()
        model = type(model).from_pretrained(folder, dtype=half).to(device)
        allowed = {half: ROUNDING_ALLOWANCE * row_error(expected(), exact), "float32": FLOAT32_TOLERANCE}
        for dtype, tolerance in allowed.items():
            options = runner_options(
                device, dtype, sequences=2, length=length, step_tokens=3 * chunk, folder=Path(folder)
            )
            runner = ModelRunner(options, kernels=CudaKernels())
            runner.cache.fill_(torch.nan)
            logits = []
            for counts, stops in zip(steps, ends.tolist(), strict=True):
                spans = zip(sequences, counts, stops, strict=True)
                batch = make_batch([(stop - n, ids[stop - n : stop]) for ids, n, stop in spans], length)
                logits.append(runner.logits(batch).float().cpu())
            error = row_error(torch.stack(logits), exact)
            yield Finding(dtype, {"logits_error": error, "allowed": tolerance}, error <= tolerance)
