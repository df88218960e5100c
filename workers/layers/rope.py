"""The table of rotary position angles. transformers supplies the frequencies of each RoPE type."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from cluster.errors import SetupError
from cluster.model.spec import ModelSpec, unsupported
from workers.layers.context import BuildContext

# Other types change their frequencies as a sequence grows, which would make its cached keys wrong.
FIXED_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def rope_table(context: BuildContext) -> Tensor:
    """`[positions, head_dim]`, cosines then sines. It is float32 in every model, as in training."""
    frequencies, scale = frequencies_of(context.spec)
    angles = torch.outer(torch.arange(context.max_positions).float(), frequencies)
    if not angles.isfinite().all():
        raise SetupError(
            f"the RoPE settings in config.json are out of range: {context.spec.config.rope_parameters}"
        )
    return (scale * torch.cat([angles.cos(), angles.sin()], dim=1)).to(context.reader.device)


def frequencies_of(spec: ModelSpec) -> tuple[Tensor, float]:
    rope: dict = dict(spec.config.rope_parameters or {})
    if any(isinstance(value, dict) for value in rope.values()):
        raise unsupported("rope_parameters", rope, "one RoPE setting for all layers")
    if rope["rope_type"] not in FIXED_ROPE_TYPES:
        raise unsupported("rope_type", rope["rope_type"], ", ".join(FIXED_ROPE_TYPES))
    if rope.get("partial_rotary_factor") not in (None, 1):
        raise unsupported("partial_rotary_factor", rope["partial_rotary_factor"], "1.0")
    if spec.head_dim % 2:
        raise SetupError(f"head_dim ({spec.head_dim}) must be even for RoPE")
    try:
        if rope["rope_type"] == "default":  # transformers has this type only inside each model's class.
            return 1.0 / rope["rope_theta"] ** (
                torch.arange(0, spec.head_dim, 2).float() / spec.head_dim
            ), 1.0
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](spec.config)
    except (TypeError, ValueError, ArithmeticError) as error:  # transformers only warns of a bad value.
        raise SetupError(f"the RoPE settings in config.json, {rope}, cannot be used: {error}") from None
