"""transformers' own model for a config, with no weights. No code from a model's repository is ever run."""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any, TypeAlias

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D

from cluster.errors import SetupError

# One of transformers' objects. Each family gives them attributes of its own, so no type describes them.
Foreign: TypeAlias = Any
# These change their frequencies only beyond `ModelSpec.max_positions`, but look for that in each step.
GROWING_ROPE_TYPES = ("dynamic", "longrope")
LINEAR_TYPES = (nn.Linear, Conv1D)


def refusal(model_type: object, reason: str) -> SetupError:
    return SetupError(
        f"Baton cannot serve this {model_type} model: {reason}. Choose a model that docs/models.md lists"
    )


def class_name(model_type: str, architectures: object, *, multimodal: bool) -> str:
    """A classifier, or a model with code of its own, may have the `model_type` of a language model."""
    tables = [MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES] * multimodal + [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
    known = [table[model_type] for table in tables if model_type in table]
    if not known:
        raise refusal(model_type, "it is not a causal language model")
    named = [_plain(str(name)) for name in architectures] if isinstance(architectures, list) else []
    if found := next((name for name in known if not architectures or _plain(name) in named), None):
        return found
    raise refusal(model_type, f"its architectures are {architectures!r}, not {' or '.join(known)}")


def build(
    config: PreTrainedConfig, dtype: torch.dtype, device: torch.device, name: str = ""
) -> PreTrainedModel:
    """Its weights are on the meta device. The buffers that no checkpoint holds are computed, on `device`.

    `name` is its class, if that is not the causal language model.
    """
    multimodal = hasattr(config, "text_config")
    name = name or class_name(config.model_type, config.architectures, multimodal=multimodal)
    kind = getattr(transformers, name)
    config = deepcopy(config)
    config.return_dict = config.get_text_config().return_dict = True
    with torch.device("meta"):
        model: PreTrainedModel = kind._from_config(config, dtype=dtype, attn_implementation="eager")
    _compute_buffers(model, model, device)
    return model.eval().requires_grad_(False)


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The part that turns token ids into hidden states."""
    while (inner := model.get_decoder()) is not model and isinstance(inner, PreTrainedModel):
        model = inner
    base: Foreign = model.base_model
    return model if base is model else decoder_of(base)


def freeze_rope(model: nn.Module) -> None:
    for module in model.modules():
        match rope_type := getattr(module, "rope_type", None):
            case dict():
                rope_type.update(
                    {key: "default" for key, kind in rope_type.items() if kind in GROWING_ROPE_TYPES}
                )
            case str() if rope_type in GROWING_ROPE_TYPES:
                module.rope_type = "default"  # type: ignore[assignment]


def use_attention(model: nn.Module, implementation: str) -> None:
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = implementation


def stored_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The module's own tensors that a checkpoint holds."""
    yield from module.named_parameters(recurse=False)
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set:
            yield name, buffer


def set_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    setattr(module, name, nn.Parameter(tensor, requires_grad=False) if name in module._parameters else tensor)


def widths(linear: nn.Linear | Conv1D) -> tuple[int, int]:
    """Its inputs and its outputs. GPT-2's layers store their weight the other way round."""
    return (linear.nx, linear.nf) if isinstance(linear, Conv1D) else (linear.in_features, linear.out_features)


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts."""
    return hasattr(module, "is_concatenated")


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def _compute_buffers(module: nn.Module, owner: PreTrainedModel, device: torch.device) -> None:
    owner = module if isinstance(module, PreTrainedModel) else owner
    if names := [name for name in module._non_persistent_buffers_set if getattr(module, name) is not None]:
        for name in names:
            setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
        owner._init_weights(module)
        for name in names:
            setattr(module, name, getattr(module, name).to(device))
    for child in module.children():
        _compute_buffers(child, owner, device)
