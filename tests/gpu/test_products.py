"""Each quantised format's product against the dequantised weight, eagerly and in a CUDA graph."""

import pytest
import torch

from tests.gpu.devices import DEVICE, ON_GPU
from tests.gpu.emulation import emulated_card
from tests.gpu.product_errors import FORMATS, intended_product, product_errors, random_weight

pytestmark = pytest.mark.gpu

# On a card, the queries, keys and values of Llama 70B at TP 2.
SHAPE, BATCHES = ((5120, 8192), (1, 16, 17, 100, 2047)) if ON_GPU else ((128, 512), (3, 34))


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
    if ON_GPU:
        values["graph_replays_alike"] = replays_alike(linear, 1) and replays_alike(linear, 100)
    record_property(name, values)
    assert max(errors.values()) <= 1, errors
    assert values.get("graph_replays_alike", True)
