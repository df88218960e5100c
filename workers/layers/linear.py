"""Linear layers. A model says which projections it has, and a linear method knows their weight format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from workers.kernels.interface import Kernels, Linear, LinearWeight
from workers.layers.weights import WeightReader, WeightSlice


@dataclass(frozen=True, slots=True)
class Axis:
    """The inputs or the outputs of a projection: how many the model has, and which this rank holds."""

    size: int
    keep: range

    @classmethod
    def whole(cls, size: int) -> "Axis":
        return cls(size, range(size))

    @classmethod
    def of_heads(cls, heads: int, keep: range, head_dim: int) -> "Axis":
        return cls(heads * head_dim, range(keep.start * head_dim, keep.stop * head_dim))


@dataclass(frozen=True, slots=True)
class Projection:
    """One linear module of the checkpoint. Tensor parallelism splits its inputs or its outputs."""

    name: str  # such as "model.layers.0.mlp.up_proj"
    inputs: Axis
    outputs: Axis
    bias: bool = False
    tied_to: str | None = None  # the module that stores its weight, if another does
    plain: bool = False  # It is left unquantised, whatever the rules say.

    def named(self, name: str) -> "Projection":
        return replace(self, name=name)

    @property
    def adds_bias(self) -> bool:
        """Ranks that split the inputs sum their results, so only the first of them adds the bias."""
        return self.bias and self.inputs.keep.start == 0

    @property
    def weight(self) -> WeightSlice:
        """The rank's part of `weight [outputs, inputs]`."""
        shape = self.outputs.size, self.inputs.size
        return WeightSlice(f"{self.tied_to or self.name}.weight", shape, self.outputs.keep, self.inputs.keep)


class LinearMethod(Protocol):
    """A weight format: its tensor names, how a rank slices them, their bytes, and the product."""

    def weight_bytes(self, projections: Sequence[Projection], dtype: torch.dtype) -> int:
        """The memory that `load` keeps for these projections."""

    def read(self, projections: Sequence[Projection], reader: WeightReader) -> LinearWeight:
        """The projections' weights, one below the other."""

    def load(
        self, projections: Sequence[Projection], reader: WeightReader, kernels: Kernels, *, gated: bool
    ) -> Linear:
        """One layer that computes the projections' outputs side by side.

        If `gated`, there are two projections, and the result is SiLU of the first times the second.
        """


class UnquantizedLinearMethod:
    """A floating-point `weight [outputs, inputs]` and `bias [outputs]`, converted to the model's dtype."""

    def weight_bytes(self, projections: Sequence[Projection], dtype: torch.dtype) -> int:
        weights = sum(len(p.outputs.keep) * len(p.inputs.keep) for p in projections)
        return dtype.itemsize * weights + bias_bytes(projections, dtype)

    def read(self, projections: Sequence[Projection], reader: WeightReader) -> LinearWeight:
        return LinearWeight(reader.read(*(p.weight for p in projections)), read_bias(projections, reader))

    def load(
        self, projections: Sequence[Projection], reader: WeightReader, kernels: Kernels, *, gated: bool
    ) -> Linear:
        weight, bias = self.read(projections, reader)
        assert isinstance(weight, Tensor)
        return kernels.gated_linear(weight, bias) if gated else kernels.linear(weight, bias)


def bias_bytes(projections: Sequence[Projection], dtype: torch.dtype) -> int:
    return dtype.itemsize * sum(len(p.outputs.keep) for p in projections if p.adds_bias)


def read_bias(projections: Sequence[Projection], reader: WeightReader) -> Tensor | None:
    biases = [
        WeightSlice(f"{p.name}.bias", (p.outputs.size,), p.outputs.keep) for p in projections if p.adds_bias
    ]
    return reader.read(*biases) if biases else None
