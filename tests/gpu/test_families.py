"""Experts, latent attention and Gated DeltaNet against the reference kernels, at real models' shapes."""

from dataclasses import replace

import pytest
import torch

from tests.gpu.delta_errors import DeltaCase, delta_errors
from tests.gpu.devices import DEVICE, ON_GPU
from tests.gpu.emulation import emulated_card
from tests.gpu.expert_errors import Mixture, expert_error
from tests.gpu.kernel_errors import PADDING, TOLERANCE, Case, latent_errors

pytestmark = pytest.mark.gpu

DTYPE = torch.bfloat16
if ON_GPU:
    STEP = Case([(1, 1), (9001, 1), PADDING, (17, 2), (3000, 301)], bucket=(320, 8))
    LATENT, VALUE_DIM = replace(STEP, heads=128, kv_heads=1, head_dim=576), 512  # DeepSeek-V3
    DELTA = DeltaCase(STEP.sequences, STEP.bucket, key_heads=16, key_dim=128, value_dim=128)  # Qwen3-Next
    MIXTURES = {
        "Qwen3-Next's experts": Mixture(count=512, choices=10, hidden=2048, inner=512),
        "gpt-oss's experts": Mixture(32, 4, 2880, 2880, "mxfp4", bias=True, clamped=True),
    }
    BATCHES = (1, 200, 1000, 4000)  # These reach every tile of both.
else:  # Triton's interpreter is slow.
    STEP = Case([(90, 1), PADDING, (17, 2)], bucket=(6, 5))
    LATENT, VALUE_DIM = replace(STEP, kv_heads=1, head_dim=24), 16
    DELTA = DeltaCase(STEP.sequences, STEP.bucket)
    MIXTURES = {"experts": Mixture(hidden=32, form="mxfp4", bias=True, clamped=True)}
    BATCHES = (3,)


@pytest.fixture(autouse=True)
def card():
    with emulated_card(90):
        yield


def test_gated_delta_matches_the_reference(record_property):
    errors = delta_errors(DELTA, DTYPE, DEVICE)
    record_property("Gated DeltaNet", {"share_of_tolerance": max(errors.values())})
    assert max(errors.values()) <= 1, errors


def test_latent_attention_matches_the_reference(record_property):
    errors = latent_errors(LATENT, VALUE_DIM, DTYPE, DEVICE)
    record_property("latent attention", {"share_of_tolerance": max(errors.values()) / TOLERANCE[DTYPE]})
    assert max(errors.values()) <= TOLERANCE[DTYPE], errors


def replays_alike(layer, mixture):
    """The replay gets other tokens, which pick other experts."""
    captured, later = (mixture.batch(BATCHES[1], DTYPE, DEVICE) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*captured)
    for buffer, values in zip(captured, later, strict=True):
        buffer.copy_(values)
    graph.replay()
    return torch.equal(out, layer(*later))


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_match_the_reference(name, record_property):
    layer, error = expert_error(MIXTURES[name], BATCHES, DTYPE, DEVICE)
    values = {"share_of_tolerance": error}
    if ON_GPU:
        values["graph_replays_alike"] = replays_alike(layer, MIXTURES[name])
    record_property(name, values)
    assert error <= 1
    assert values.get("graph_replays_alike", True)
