"""The linear method of every quantised format."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from cluster.errors import SetupError
from cluster.model.quantization import WeightScheme
from workers.kernels.interface import Kernels, Linear, LinearWeight
from workers.kernels.quantized import QuantizedWeight
from workers.layers.linear import Projection, bias_bytes, read_bias
from workers.layers.quantization.on_load import read_and_quantize
from workers.layers.quantization.readers import READERS
from workers.layers.quantization.stored import StoredModule
from workers.layers.weights import RandomWeights, WeightReader


@dataclass(frozen=True, slots=True)
class QuantizedLinearMethod:
    scheme: WeightScheme

    def weight_bytes(self, projections: Sequence[Projection], dtype: torch.dtype) -> int:
        name, inputs = projections[0].name, projections[0].inputs
        if self.scheme.bits == 4 and (inputs.keep.start % 2 or inputs.keep.stop % 2):
            remedy = "use 8 bits" if inputs.size % 2 else "lower --tp"
            raise SetupError(f"a rank's inputs of {name} do not fill whole bytes in 4 bits: {remedy}")
        weights = sum(self.scheme.weight_bytes(len(p.outputs.keep), p.inputs.keep) for p in projections)
        return weights + bias_bytes(projections, dtype)

    def read(self, projections: Sequence[Projection], reader: WeightReader) -> LinearWeight:
        weight = _stacked([self._read(each, reader) for each in projections])
        return LinearWeight(weight, read_bias(projections, reader))

    def load(
        self, projections: Sequence[Projection], reader: WeightReader, kernels: Kernels, *, gated: bool
    ) -> Linear:
        if reader.device.type == "meta":  # The model is only being measured.
            return lambda x: x
        weight, bias = self.read(projections, reader)
        assert isinstance(weight, QuantizedWeight)
        return kernels.quantized_linear(weight, bias, reader.dtype, gated=gated)

    def _read(self, projection: Projection, reader: WeightReader) -> QuantizedWeight:
        scheme = self.scheme
        if scheme.layout == "unquantized":
            return read_and_quantize(scheme, projection, reader)
        if isinstance(reader.weights, RandomWeights):  # A benchmark needs only codes of the right size.
            group = scheme.group_within(range(projection.inputs.size))
            scheme = replace(scheme, code="int4" if scheme.bits == 4 else scheme.code, group_size=group)
            return read_and_quantize(scheme, projection, reader)
        return READERS[scheme.layout](StoredModule(scheme, projection, reader))


def _stacked(weights: Sequence[QuantizedWeight]) -> QuantizedWeight:
    """Each projection keeps its own scales. They have one input, whose scale must suit them all."""
    zeros = [each.zeros for each in weights if each.zeros is not None]
    return replace(
        weights[0],
        codes=torch.cat([each.codes for each in weights]),
        scales=torch.cat([each.scales for each in weights]),
        zeros=torch.cat(zeros) if zeros else None,
        input_scale=max((each.input_scale for each in weights if each.input_scale), default=None),
    )
