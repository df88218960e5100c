"""Quantised products against the dequantised weight: alone and in a model, eagerly and in a CUDA graph."""

from dataclasses import replace

import pytest
import torch

from loadgen.bench.engine.steps import make_batch, runner_options
from tests.gpu.checkpoint import save_checkpoint
from tests.gpu.devices import DEVICE, ON_GPU
from tests.gpu.emulation import emulated_card
from tests.gpu.product_errors import FORMATS, intended_product, product_errors, random_weight
from workers.kernels.cuda import CudaKernels
from workers.kernels.reference import ReferenceKernels
from workers.runner.model_runner import ModelRunner

pytestmark = pytest.mark.gpu

# On a card, the down projection of Llama 70B at TP 2. Long rows are what cuBLAS is reported to refuse.
SHAPE, BATCHES = ((8192, 14336), (1, 16, 17, 100, 2047)) if ON_GPU else ((128, 512), (3, 34))
# The reference does not round activations, which in FP8 costs a few percent in each product.
MODEL_TOLERANCE = 0.25


def replays_alike(linear, tokens):
    x = torch.zeros(tokens, SHAPE[1], dtype=torch.bfloat16, device=DEVICE)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        linear(x)  # cuBLAS makes a workspace for each stream.
    with torch.cuda.graph(graph, stream=stream):
        out = linear(x)
    x.normal_()
    graph.replay()
    return torch.equal(out, linear(x))


@pytest.mark.parametrize("name", FORMATS)
def test_a_product_matches_the_dequantised_weight(name, record_property):
    weight = random_weight(FORMATS[name], *SHAPE, DEVICE)
    with emulated_card(90):
        linear, errors = product_errors(weight, torch.bfloat16, BATCHES)
        product, intended = type(linear).__name__, intended_product(weight, torch.bfloat16)
    values = {"product": product, "share_of_tolerance": max(errors.values())}
    if product != intended:
        values["fallback"] = f"{product}, because {intended} failed its trial"
    if refused := getattr(linear, "refused_rows", None):
        values["batches_scaled_afterwards"] = sorted(refused)
    if ON_GPU:
        values["graph_replays_alike"] = replays_alike(linear, 1) and replays_alike(linear, 100)
    record_property(name, values)
    assert max(errors.values()) <= 1, errors
    assert values.get("graph_replays_alike", True)


@pytest.mark.parametrize("quantization", ["fp8", "int8", "int4"] if ON_GPU else ["fp8"])
def test_a_quantised_model_with_fp8_kv_matches_the_reference(quantization, tmp_path, record_property):
    save_checkpoint(tmp_path)
    options = runner_options(DEVICE, "bfloat16", sequences=2, length=16, step_tokens=16, folder=tmp_path)
    options = replace(options, quantization=quantization, kv_cache_dtype="fp8", graphs=ON_GPU)
    steps = [[(0, [5, 9, 2]), (0, [7, 200])], [(3, [4]), (2, [31, 8])], [(4, [11]), (4, [60])]]
    with emulated_card(90):
        runners = [
            ModelRunner(options, kernels=CudaKernels()),
            ModelRunner(replace(options, graphs=False), kernels=ReferenceKernels()),
        ]
        logits, expected = (
            torch.cat([runner.logits(make_batch(step, 16)).float() for step in steps]) for runner in runners
        )
    error = ((logits - expected).norm() / expected.norm()).item()
    record_property(f"a model in {quantization}", {"logits_error": error, "allowed": MODEL_TOLERANCE})
    assert error <= MODEL_TOLERANCE
