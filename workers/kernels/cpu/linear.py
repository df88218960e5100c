"""Linear layers on packed weights: Baton's own GEMM, and oneDNN's."""

import torch
from torch import Tensor, get_num_threads

from workers.kernels.cpu import library
from workers.kernels.cpu.arena import Arena
from workers.kernels.cpu.library import PAIRS, address, type_code
from workers.kernels.interface import Linear


class PackedLinear:
    """A linear layer that owns a packed copy of its weight. See `Kernels.gated_linear` for `gated`.

    Float32 weights that bfloat16 holds exactly are packed as bfloat16: half the traffic, the same results.
    With `pairs`, bfloat16 is multiplied by the processor's own instruction instead of being widened.
    """

    def __init__(
        self, build: int, arena: Arena, weight: Tensor, bias: Tensor | None, *, gated: bool, pairs: bool
    ) -> None:
        self._build, self._dtype, self._type = build, weight.dtype, type_code(weight.dtype)
        self.gated, self.outputs, self.inputs = gated, len(weight) // (1 + gated), weight.shape[1]
        weight = weight.detach().contiguous()
        stored = torch.bfloat16 if _fits_bfloat16(weight) else weight.dtype
        paired = pairs and weight.dtype == torch.bfloat16 and self.inputs % 2 == 0
        packed_type = PAIRS if paired else type_code(stored)
        self.packed = self._pack(arena, weight, self.inputs, stored, packed_type)
        self._bias = None
        if bias is not None:
            self._bias = self._pack(arena, bias.detach()[:, None], 1, torch.float32, type_code(torch.float32))
        self.matrix_fields = (
            self.packed.data_ptr(),
            0 if self._bias is None else self._bias.data_ptr(),
            packed_type,
            self.outputs,
            self.inputs,
            int(gated),
        )

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        source = address("x", x, self._dtype, (rows, self.inputs))
        out = x.new_empty(rows, self.outputs)
        library.native.linear(
            self._build, get_num_threads(), *self.matrix_fields, source, out.data_ptr(), self._type, rows
        )
        return out

    def _pack(self, arena: Arena, weight: Tensor, inputs: int, stored: torch.dtype, code: int) -> Tensor:
        rows = self.outputs * (1 + self.gated)
        source = address("a weight or bias", weight, weight.dtype, (rows, inputs))
        _, task_columns, _ = library.native.BUILDS[self._build]
        packed = arena.empty((rows + -rows % task_columns) * inputs, stored)
        matrix = packed.data_ptr(), 0, code, self.outputs, inputs, self.gated
        library.native.pack(self._build, get_num_threads(), *matrix, source, type_code(weight.dtype))
        return packed


def onednn_has_bfloat16() -> bool:
    """The processor's flags do not settle it: torch may lack oneDNN, and ONEDNN_MAX_CPU_ISA may limit it."""
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def onednn_linear(weight: Tensor, bias: Tensor | None) -> Linear:
    """A linear layer on oneDNN's prepacked weights, which can use AMX."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 16)  # rows expected
    multiply = torch.ops.mkldnn._linear_pointwise.default
    outputs = len(weight)
    return lambda x: multiply(x, packed, bias, "none", [], "") if x.shape[0] else x.new_empty(0, outputs)


def _fits_bfloat16(weight: Tensor) -> bool:
    if weight.dtype != torch.float32:
        return False
    low_halves = weight.view(torch.int16).numpy()[:, ::2]
    return not low_halves.any()
