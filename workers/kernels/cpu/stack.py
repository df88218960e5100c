"""All of a decoder's layers in one native call: the Python side of `native/stack.h`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import cast

import torch
from torch import Tensor, get_num_threads

from workers.kernels.cpu import library
from workers.kernels.cpu.arena import Arena
from workers.kernels.cpu.library import address, cache_fields, sequences_fields
from workers.kernels.cpu.linear import PackedLinear
from workers.kernels.interface import AttentionMetadata, Layer

FLOATS_IN_A_LINE = 16


def can_fuse(layers: Sequence[Layer]) -> bool:
    return all(isinstance(linear, PackedLinear) for layer in layers for linear in _linears(layer))


class FusedStack:
    """See `Stack`. It keeps one workspace, as large as the largest step so far, so calls must not overlap."""

    def __init__(
        self, build: int, layers: Sequence[Layer], final_norm: Tensor, cos_sin: Tensor, eps: float
    ) -> None:
        qkv, output, gate_up, _ = _linears(layers[0])
        self._build, self._layers, self._cos_sin = build, list(layers), cos_sin
        self._hidden, self._dim = qkv.inputs, cos_sin.shape[1]
        self._qkv, self._attended, self._inner = qkv.outputs, output.inputs, gate_up.outputs
        self._vectors: list[Tensor] = []
        self._table = torch.tensor([self._layer_fields(layer) for layer in layers], dtype=torch.int64)
        self._model_fields = (
            self._table.data_ptr(),
            len(layers),
            self._keep_as_float32(final_norm, self._hidden),
            address("cos_sin", cos_sin, torch.float32, (len(cos_sin), self._dim)),
            len(cos_sin),
            float(eps),
            float(next((layer.head_norm.eps for layer in layers if layer.head_norm), 0)),
        )
        self._make_room(1)

    def __call__(
        self, embedded: Tensor, metadata: AttentionMetadata, cache: Tensor, rows: Tensor | None
    ) -> Tensor:
        *_, kv_heads, dim = fields = cache_fields(cache, (len(self._layers),))
        group_width = kv_heads * dim
        if dim != self._dim or self._qkv != self._attended + 2 * group_width or self._attended % group_width:
            raise ValueError(f"a cache of {kv_heads} heads of {dim} does not fit these layers")
        tokens = embedded.shape[0]
        count = tokens if rows is None else rows.shape[0]
        if max(tokens, count) > self._residual.shape[0]:
            self._make_room(max(tokens, count))
        self._residual[:tokens] = embedded
        out = self._residual.new_empty(count, self._hidden)
        library.native.stack(
            self._build,
            get_num_threads(),
            *fields,
            *sequences_fields(metadata),
            address("positions", metadata.positions, torch.int32, (tokens,)),
            address("slots", metadata.slots, torch.int32, (tokens,)),
            0 if rows is None else address("rows", rows, torch.int32, (count,)),
            tokens,
            -1 if rows is None else count,
            *self._model_fields,
            *self._buffers,
            out.data_ptr(),
        )
        return out.to(embedded.dtype)

    def _layer_fields(self, layer: Layer) -> list[int]:
        hidden, norm = self._hidden, layer.head_norm
        shapes = [(linear.inputs, linear.outputs, linear.gated) for linear in _linears(layer)]
        expected = [(hidden, self._qkv, False), (self._attended, hidden, False)]
        expected += [(hidden, self._inner, True), (self._inner, hidden, False)]
        if shapes != expected:
            raise ValueError(f"a layer's matrices are {shapes} as (inputs, outputs, gated), not {expected}")
        return [
            self._keep_as_float32(layer.attention_norm, hidden),
            0 if norm is None else self._keep_as_float32(norm.query_weight, self._dim),
            0 if norm is None else self._keep_as_float32(norm.key_weight, self._dim),
            self._keep_as_float32(layer.mlp_norm, hidden),
            layer.window,
            *(field for linear in _linears(layer) for field in linear.matrix_fields),
        ]

    def _keep_as_float32(self, vector: Tensor, length: int) -> int:
        self._vectors.append(vector.float())
        return address("a norm's weight", self._vectors[-1], torch.float32, (length,))

    def _make_room(self, tokens: int) -> None:
        tokens += -tokens % FLOATS_IN_A_LINE  # Every buffer then starts on a cache line.
        staged = [w + -w % library.native.DEPTH for w in (max(self._hidden, self._attended), self._inner)]
        widths = [self._hidden, self._hidden, self._qkv, self._attended, *staged]
        *starts, size = accumulate((tokens * width for width in widths), initial=0)
        workspace = Arena().empty(size, torch.float32)
        self._residual = workspace[: starts[1]].view(tokens, self._hidden)
        self._buffers = [workspace[start:].data_ptr() for start in starts]


def _linears(layer: Layer) -> list[PackedLinear]:
    return cast(list[PackedLinear], [layer.qkv, layer.output, layer.gate_up, layer.down])
