"""transformers' side of every comparison."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from loadgen.bench.gpu.shapes import Shape


def random_model(shape: Shape, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    config = AutoConfig.for_model(**shape.config)  # type: ignore[arg-type]
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_checkpoint(shape: Shape, folder: Path) -> PreTrainedModel:
    """Returns the model, in float32 on the CPU. Its weights are exact in bfloat16 too.

    They are large enough for attention to be selective, so that wrong KV changes the answer.
    """
    model = random_model(shape, torch.device("cpu"), torch.float32).requires_grad_(False)
    for weight in model.parameters():
        mean, deviation = (1, 0.1) if weight.dim() == 1 else (0, 1.2 * weight.shape[1] ** -0.5)
        weight.copy_(weight.normal_(mean, deviation).bfloat16())
    model.save_pretrained(folder)
    return model


@torch.inference_mode()
def reference_logits(model: PreTrainedModel, token_ids: list[int]) -> Tensor:
    """`[tokens, vocabulary]`, in float32 on the CPU."""
    return model(torch.tensor([token_ids], device=model.device)).logits[0].float().cpu()
