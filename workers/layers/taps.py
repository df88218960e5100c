"""Keeping the hidden states that enter some of a model's layers, for an EAGLE-3 head to read."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.kernels.recording import recordable


@dataclass(frozen=True, slots=True)
class Taps:
    layers: tuple[int, ...]
    states: Tensor  # [the most tokens in a step, layers, hidden]. It never moves, so a graph may write it.

    def keep(self, layer: int, residual: Tensor, update: Tensor | None = None) -> None:
        if layer in self.layers:
            _keep(residual, update, self.states[:, self.layers.index(layer)])


NO_TAPS = Taps((), torch.zeros(0))


@recordable
def _keep(residual: Tensor, update: Tensor | None, out: Tensor) -> None:
    out[: len(residual)] = residual if update is None else residual + update
