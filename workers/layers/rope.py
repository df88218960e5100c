"""The table of rotary position angles."""

import math

import torch
from torch import Tensor

from cluster.model.spec import Rope


def rope_table(rope: Rope, head_dim: int, positions: int) -> Tensor:
    """`[positions, head_dim]`, cosines then sines. In float32 throughout, as the models were trained."""
    frequencies = 1.0 / rope.theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if rope.kind == "linear":
        frequencies = frequencies / rope.factor
    elif rope.kind == "llama3":
        # Slow waves are stretched, fast ones kept, and those between are blended.
        turns = rope.original_positions / (2 * math.pi / frequencies)
        kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
        frequencies = (1 - kept) * frequencies / rope.factor + kept * frequencies
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
