"""A random checkpoint, and the logits that transformers computes from it."""

import torch

from loadgen.bench.engine.shapes import TINY, Shape
from loadgen.bench.engine.timing import random_model
from tests.gpu.devices import ON_GPU

# The GPU's shape loads in a moment, but has the real models' head size, so it runs their attention kernels.
SHAPE = Shape(layers=3, hidden=1024, heads=8, kv_heads=2, mlp=2048, vocab=4001) if ON_GPU else TINY


def save_checkpoint(folder):
    """Returns the model, in float32 on the CPU. Its weights are exact in bfloat16 too.

    The weights are large enough for attention to be selective, so that wrong KV changes the answer.
    """
    torch.manual_seed(0)
    model = random_model(SHAPE, torch.device("cpu"), torch.float32).requires_grad_(False)
    for weight in model.parameters():
        mean, deviation = (1, 0.1) if weight.dim() == 1 else (0, 1.2 * weight.shape[1] ** -0.5)
        weight.copy_(weight.normal_(mean, deviation).bfloat16())
    model.save_pretrained(folder)
    return model


@torch.inference_mode()
def reference_logits(model, token_ids):
    """Returns `[tokens, vocabulary]`, in float32 on the CPU."""
    return model(torch.tensor([token_ids], device=model.device)).logits[0].float().cpu()
