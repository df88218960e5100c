"""A mixture of experts on packed weights: the Python side of `native/experts.h`."""

from array import array
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, get_num_threads

from workers.kernels.cpu import library
from workers.kernels.cpu.jobs import PackedMatrix, activation_type
from workers.kernels.cpu.library import address, type_code


class Matrices:
    """One matrix of each expert, as an array of the C struct `Matrix`."""

    def __init__(self, count: int, matrices: Iterable[PackedMatrix]) -> None:
        self._matrices = list(matrices)  # The table holds only their addresses.
        kinds = {(matrix.outputs, matrix.inputs, matrix.dtype) for matrix in self._matrices}
        if len(self._matrices) != count or len(kinds) != 1:
            raise ValueError(
                f"expected {count} experts of one shape and type, not {len(self._matrices)} of {kinds}"
            )
        [(self.outputs, self.inputs, self.dtype)] = kinds
        self._table = array("q", [field for matrix in self._matrices for field in matrix.fields])
        self.address, self.count = self._table.buffer_info()[0], count


class PackedExperts:
    """See `Kernels.experts`. Without an `activation`, `up` is gated."""

    def __init__(
        self, build: int, up: Matrices, down: Matrices, activation: Callable[[Tensor], Tensor] | None
    ) -> None:
        if down.outputs != up.inputs or (activation is None and down.inputs != up.outputs):
            raise ValueError(
                f"weights of {up.inputs} -> {up.outputs} and {down.inputs} -> {down.outputs} do not chain"
            )
        self._build, self._up, self._down, self._activation = build, up, down, activation

    def mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        up, down, (tokens, choices) = self._up, self._down, ids.shape
        dtype, ids, weights = activation_type(x, up.dtype), ids.contiguous(), weights.float().contiguous()
        source = address("x", x, dtype, (tokens, up.inputs))
        chosen = address("ids", ids, torch.int64, (tokens, choices))
        shares = address("weights", weights, torch.float32, (tokens, choices))
        fields = up.count, chosen, shares, type_code(dtype), tokens, choices
        run = partial(library.native.experts, self._build, get_num_threads(), *fields)
        out = torch.zeros_like(x, dtype=torch.float32)
        if self._activation is None:
            run(up.address, down.address, source, out.data_ptr())
        else:
            inner = x.new_empty(tokens * choices, up.outputs)
            run(up.address, 0, source, inner.data_ptr())
            inner = self._activation(inner).contiguous()
            source = address("the activation's result", inner, dtype, (tokens * choices, down.inputs))
            run(0, down.address, source, out.data_ptr())
        return out.to(dtype)
