"""What a kernel back end provides.

A cache has `CacheSpec.pool_shape`, and KV in transfer has `CacheSpec.chunk_shape`. The order inside one
(page, head) tile is the back end's own, so only its kernels read or write it. Slots that no sequence has
written may hold anything, NaN included. Activations are contiguous, and a cache has their dtype or
float8_e4m3fn. Sums are taken in float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from workers.kernels.quantized import QuantizedWeight

Linear = Callable[[Tensor], Tensor]


class MixedPrecisionLinear:
    """A `Linear` that takes float32 at no cost, whatever its weight's type, and then gives float32."""


class FusingLinear(ABC):
    """A `Linear` that quantises its input, and can do so inside the kernel that makes that input."""

    @abstractmethod
    def __call__(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def after_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """`Kernels.add_rms_norm`, then this layer."""

    @abstractmethod
    def after_gate(self, gate_up: Tensor) -> Tensor:
        """`Kernels.silu_mul`, then this layer."""


@dataclass(frozen=True, slots=True)
class AttentionMetadata:
    """Where a ragged batch's tokens sit. Tensors are int32, on the model's device; see `ForwardBatch`.

    Sequences that bring one token come first. A launch depends only on the tensors' shapes and on
    `decode_count`, which a captured graph freezes. With a `decode_count` of None, one graph serves any mix.

    A graph pads its batch with sequences whose context length is 0, and whose tokens have slot -1 and
    position 0. Kernels store nothing for those and give them finite output. Such a sequence may bring any
    number of tokens. Those that bring none come last, and `query_starts` always ends at T.
    """

    positions: Tensor  # [T]
    slots: Tensor  # [T]
    query_starts: Tensor  # [S + 1]
    context_lens: Tensor  # [S]
    page_table: Tensor  # [S, pages], rows possibly strided
    decode_count: int | None  # the leading sequences that bring one token, or None to count on the device
    max_query_len: int  # an upper bound


@dataclass(frozen=True, slots=True)
class HeadNorm:
    """An RMSNorm of each query and key head, applied before the rotation."""

    query_weight: Tensor  # [head_dim]
    key_weight: Tensor  # [head_dim]
    eps: float


@dataclass(frozen=True, slots=True)
class KvScales:
    """A float8_e4m3fn cache holds keys and values divided by these, and clamped to its range.

    Any other cache is unscaled.
    """

    key: float = 1.0
    value: float = 1.0


UNSCALED = KvScales()

# A model's forward pass over a fixed cache: (token ids, metadata, wanted rows) -> hidden states.
Forward = Callable[[Tensor, AttentionMetadata, Tensor], Tensor]


class Kernels(Protocol):
    name: str  # shown to users, such as "cpu-avx2"

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """Prepares `x [T, in] -> [T, out]` from `weight [out, in]`. The result may keep a packed copy
        instead of `weight`."""

    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """`linear`, then `silu_mul`."""

    def quantized_linear(
        self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, *, gated: bool
    ) -> Linear:
        """`linear`, or `gated_linear`, for activations of `dtype`. The weight stays as narrow as it came.

        In float32 the product is that of the dequantised weight. In 16 bits a back end may quantise the
        activations as well, and return a `FusingLinear`.
        """

    def record(self, forward: Forward) -> Forward:
        """A function that computes the same as `forward`, by replaying it if that is quicker."""

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]` for int32 `rows`."""

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Adds `update` to `residual [T, hidden]` in place, and returns the sum's RMSNorm."""

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        """`[T, 2 * n] -> [T, n]`: SiLU of the first half times the second."""

    def rope_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norm: HeadNorm | None,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        scales: KvScales = UNSCALED,
    ) -> Tensor:
        """Rotates queries and keys, writes keys and values to their slots, and returns the queries.

        `qkv` is `[T, (heads + 2 * kv_heads) * head_dim]`, and the result `[T, heads, head_dim]`. `cos_sin` is
        float32 `[positions, head_dim]`, cosines then sines; element i turns with element i + head_dim / 2.
        """

    def attention(
        self,
        queries: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        window: int,
        scales: KvScales = UNSCALED,
    ) -> Tensor:
        """Causal attention over the pages, scaled by `head_dim ** -0.5`: `-> [T, heads * head_dim]`.

        `heads` is a multiple of `kv_heads`. A token sees the last `window` tokens, itself included; 0 is all.
        """

    def gather(self, cache: Tensor, slots: Tensor, out: Tensor) -> None:
        """Copies the KV of int32 `slots [n]` into the chunk `out`."""

    def scatter(self, cache: Tensor, slots: Tensor, first_head: int, kv: Tensor) -> None:
        """The reverse of `gather`, for the `len(kv)` heads from `first_head` on."""
