"""Quantising a weight as it loads, for `--quantization`."""

from dataclasses import replace

import torch
from torch import Tensor

from cluster.model.quantization import WeightScheme
from workers.kernels.quantized import INT4_MIDDLE, QuantizedWeight
from workers.layers.linear import Projection
from workers.layers.quantization.slicing import covering, cut, pack_nibbles, stored_groups
from workers.layers.weights import WeightReader

# This many weights are widened at a time. A CPU's run stays in its cache. A GPU's is smaller than a large
# model's weights, or torch would place those in the run's freed block and could never give back the rest.
CPU_RUN, GPU_RUN = 1 << 19, 1 << 23
LARGEST_CODES = {"fp8": 448, "int8": 127}
# The search for an int4 scale tries putting a group's largest weight at each of these distances from zero.
INT4_REACHES = (7.0, 7.4, 7.7, 8.0, 8.3, 8.6, 9.0)
TINY = 1e-30


def read_and_quantize(scheme: WeightScheme, projection: Projection, reader: WeightReader) -> QuantizedWeight:
    """Whole groups are quantised before the rank's slice is cut, so every TP gives the same weights."""
    inputs, outputs = projection.inputs, projection.outputs
    group = scheme.group_size or inputs.size
    groups = covering(inputs.keep, group)
    columns = range(groups.start * group, groups.stop * group)
    run = max(1, (CPU_RUN if reader.device.type == "cpu" else GPU_RUN) // len(columns))
    codes, scales = [], []
    for first in range(0, len(outputs.keep), run):
        rows = outputs.keep[first : first + run]
        wanted = replace(projection.weight, rows=rows, columns=columns)
        run_codes, run_scales = quantize(reader.read(wanted, dtype=torch.float32).view(-1, group), scheme)
        kept = cut(run_codes.view(len(rows), -1), inputs.keep, group)
        codes.append(pack_nibbles(kept) if scheme.bits == 4 else kept.contiguous())
        scales.append(run_scales.view(len(rows), -1))
    return QuantizedWeight(
        code=scheme.code,
        codes=torch.cat(codes),
        scales=torch.cat(scales)[:, stored_groups(scheme, inputs.keep) - groups.start],
        group_size=scheme.group_within(inputs.keep),
        quantize_inputs=scheme.quantized_inputs,
    )


def quantize(groups: Tensor, scheme: WeightScheme) -> tuple[Tensor, Tensor]:
    """`[G, group size]` of float32 gives as many codes, one to a byte, and `[G, 1]` scales."""
    if scheme.code == "int4":
        scales = _int4_scales(groups)
    else:
        scales = groups.abs().amax(1, keepdim=True) / LARGEST_CODES[scheme.code]
    scales = scales.to(getattr(torch, scheme.scale_dtype))
    codes = groups / scales.where(scales != 0, 1)
    if scheme.code == "fp8":
        return codes.clamp_(-448, 448).to(torch.float8_e4m3fn), scales
    if scheme.code == "int8":
        return codes.round_().clamp_(-127, 127).to(torch.int8), scales
    return codes.round_().clamp_(-8, 7).add_(INT4_MIDDLE).to(torch.uint8), scales


def _int4_scales(groups: Tensor) -> Tensor:
    """The scale of least squared error, among a few roundings of each group.

    Codes run from -8 to 7, so a scale takes the sign that gives the largest weight the longer side.
    """
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    peaks = torch.where(high > -low, high, low)
    unit = groups / -peaks.where(peaks != 0, 1)
    best, best_fit = torch.zeros_like(peaks), torch.zeros_like(peaks)
    for reach in INT4_REACHES:
        codes = (unit * reach).round_().clamp_(-8, 7)
        dot = (codes * unit).sum(1, keepdim=True)
        scales = dot / codes.square_().sum(1, keepdim=True).clamp_(min=TINY)
        fit = dot * scales  # The squared error is the group's own square less this.
        best, best_fit = torch.where(fit > best_fit, scales, best), torch.maximum(fit, best_fit)
    return best * -peaks
