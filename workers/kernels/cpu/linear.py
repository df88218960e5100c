"""Linear layers on packed weights: Baton's own GEMM, and oneDNN's."""

from dataclasses import dataclass

import torch
from torch import Tensor, get_num_threads

from workers.kernels.cpu import jobs, library
from workers.kernels.cpu.arena import Arena
from workers.kernels.cpu.jobs import PackedMatrix
from workers.kernels.cpu.library import PAIRS, address, type_code
from workers.kernels.interface import Linear, MixedPrecisionLinear
from workers.kernels.recording import recordable

AMX_DEPTH = 32  # the inputs in one row of a tile
_NOT_QUANTIZED = (0,) * 5  # the last fields of the C struct `Matrix`


def pack(
    build: int, arena: Arena, weight: Tensor, bias: Tensor | None, *, gated: bool, pairs: bool, amx: bool
) -> PackedMatrix:
    """Copies a weight into the order that Baton's GEMM reads. See `Kernels.gated_linear` for `gated`.

    Float32 weights that bfloat16 holds exactly are packed as bfloat16, which halves the bytes read and gives
    the same results. With `pairs`, the processor's own instruction multiplies bfloat16 without widening it.
    """
    weight = weight.detach().contiguous()
    outputs, inputs = len(weight) // (1 + gated), weight.shape[1]

    def copy(source: Tensor, columns: int, stored: torch.dtype, code: int) -> Tensor:
        rows = outputs * (1 + gated)
        start = address("a weight or bias", source, source.dtype, (rows, columns))
        task_columns = library.builds()[build].task_columns
        packed = arena.empty((rows + -rows % task_columns) * columns, stored)
        matrix = packed.data_ptr(), 0, code, outputs, columns, gated, False, *_NOT_QUANTIZED
        library.native.pack(build, get_num_threads(), *matrix, start, type_code(source.dtype))
        return packed

    stored = torch.bfloat16 if _fits_bfloat16(weight) else weight.dtype
    code = PAIRS if pairs and weight.dtype == torch.bfloat16 and inputs % 2 == 0 else type_code(stored)
    packed = copy(weight, inputs, stored, code)
    if bias is not None:
        bias = copy(bias.detach()[:, None], 1, torch.float32, type_code(torch.float32))
    amx = amx and code == PAIRS and inputs % AMX_DEPTH == 0
    fields = packed.data_ptr(), 0 if bias is None else bias.data_ptr(), code, outputs, inputs, gated, amx
    tensors = (packed,) if bias is None else (packed, bias)
    return PackedMatrix(tensors, weight.dtype, outputs, inputs, fields + _NOT_QUANTIZED)


@dataclass(frozen=True, slots=True)
class PackedLinear(MixedPrecisionLinear):
    build: int
    matrix: PackedMatrix
    gelu: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return jobs.launch(self.build, jobs.linear, x, self.matrix, self.gelu)


def onednn_has_bfloat16() -> bool:
    """Asks torch, because it may lack oneDNN and ONEDNN_MAX_CPU_ISA may hide the processor's features."""
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """A linear layer on oneDNN's prepacked weights, which can use AMX."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 16)  # rows expected
    multiply = torch.ops.mkldnn._linear_pointwise.default
    outputs = len(weight)

    @recordable
    def linear(x: Tensor) -> Tensor:
        return multiply(x, packed, bias, "none", [], "") if x.shape[0] else x.new_empty(0, outputs)

    return linear


def _fits_bfloat16(weight: Tensor) -> bool:
    if weight.dtype != torch.float32:
        return False
    low_halves = weight.view(torch.int16).numpy()[:, ::2]
    return not low_halves.any()
