"""What a kernel back end provides.

A cache has `CacheGroup.pool_shape`, and KV in transfer has `CacheGroup.chunk_shape`. The order inside one
(page, head) tile of keys or values is the back end's own, so only its kernels read or write it. Latents and
recurrent states have one order everywhere. Slots that no sequence has written may hold anything, NaN
included. Activations are contiguous, and a cache has their dtype or float8_e4m3fn. Sums are taken in float32.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from workers.kernels.quantized import QuantizedWeight

Linear = Callable[[Tensor], Tensor]
# (x [T, hidden], int64 expert ids [T, k], their float weights [T, k]) -> the weighted sum [T, hidden]
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


class LinearWeight(NamedTuple):
    weight: Tensor | QuantizedWeight  # [out, in]
    bias: Tensor | None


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
    # The same batch in each sparse pool: only `slots` and `page_table` differ. There, page 0 stands for a
    # page that the sequence does not hold, such as one that has left its window.
    sparse: tuple["AttentionMetadata", ...] = ()
    token_types: Tensor | None = None  # [T] 1 in the second text of a pair. Only an encoder reads it.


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


@dataclass(frozen=True, slots=True)
class Scoring:
    """How a query and its keys become weights."""

    scale: float | None = None  # None is `head_dim ** -0.5`.
    soft_cap: float = 0.0  # If set, a scaled score s becomes `soft_cap * tanh(s / soft_cap)`.
    sinks: Tensor | None = None  # float32 [heads]: one more score in each softmax, whose value is zero


PLAIN_SCORING = Scoring()


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaRule:
    """The float32 parameters of a Gated DeltaNet layer. Each key head serves a run of `ratio` value heads.

    A key head's state is its value heads' matrices `[ratio, key_dim, value_dim]`, and then the convolution's
    latest inputs `[taps - 1, 2 * key_dim + ratio * value_dim]`, oldest first: query, key and values.
    """

    key_heads: int
    ratio: int
    key_dim: int
    value_dim: int
    conv_weight: Tensor  # [channels, taps], where the last tap takes the token itself
    decay_rate: Tensor  # [value heads], negative
    dt_bias: Tensor  # [value heads]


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

    def with_gelu(self, linear: Linear) -> Linear:
        """One of this back end's layers, followed by the exact GELU."""

    def experts(
        self,
        count: int,
        up: Iterable[LinearWeight],
        down: Iterable[LinearWeight],
        activation: Callable[[Tensor], Tensor] | None,
        dtype: torch.dtype,
    ) -> Experts:
        """Prepares `count` experts of one shape and format, each `down(activation(up(x)))`.

        `activation` works row by row, and None is `silu_mul`. The weights come one at a time, so that only
        the back end's own copy stays. A call loops over no experts in Python and never waits for the device.
        """

    def record(self, forward: Forward) -> Forward:
        """A function that computes the same as `forward`, by replaying it if that is quicker."""

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows]` for int32 `rows`."""

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        """Adds `update` to `residual [T, hidden]` in place, and returns the sum's RMSNorm."""

    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        """Replaces `residual [T, hidden]` with the LayerNorm of `residual + update`, and returns a copy."""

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

    def store(
        self,
        keys: Tensor,
        values: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        scales: KvScales = UNSCALED,
    ) -> None:
        """Writes `keys` and `values`, each `[T, kv_heads, head_dim]`, to their slots as they are."""

    def attention(
        self,
        queries: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        window: int,
        scales: KvScales = UNSCALED,
        scoring: Scoring = PLAIN_SCORING,
    ) -> Tensor:
        """Causal attention of `queries [T, heads, head_dim]` over the pages: `-> [T, heads * head_dim]`.

        `heads` is a multiple of `kv_heads`. A token sees the last `window` tokens, itself included; 0 is all.
        """

    def encoder_attention(self, qkv: Tensor, heads: int, metadata: AttentionMetadata) -> Tensor:
        """Each token attends to all of its sequence, which is whole in this batch. Nothing is cached.

        `[T, 3 * heads * head_dim] -> [T, heads * head_dim]`.
        """

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        value_dim: int,
        scale: float,
    ) -> Tensor:
        """Stores `latents [T, width]` in `layer_cache [pages, page_size, width]`, and attends causally.

        A latent is the key of every head of `queries [T, heads, width]`, and its first `value_dim` elements
        are the value: `-> [T, heads, value_dim]`. A float8_e4m3fn cache is clamped but not scaled.
        """

    def gated_delta(
        self, qkv: Tensor, b: Tensor, a: Tensor, rule: DeltaRule, states: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        """A causal convolution with SiLU, then the gated delta rule: `-> [T, value heads * value_dim]`.

        `qkv [T, channels]` has all queries, then all keys, then all values. `b` and `a [T, value heads]` give
        the step size and the decay. `states` is float32 `[slots, key_heads, floats]`, and the page table
        names a slot for each page of `PAGE_SIZE` tokens. A sequence starts from the slot of its last cached
        token's page, or from zeros if it has none. After its last new token in each page, its state is
        written to that page's slot, unless that is 0.
        """

    def gather(self, cache: Tensor, slots: Tensor, out: Tensor) -> None:
        """Copies the KV of int32 `slots [n]` into the chunk `out`."""

    def scatter(self, cache: Tensor, slots: Tensor, first_head: int, kv: Tensor) -> None:
        """The reverse of `gather`, for the `len(kv)` heads from `first_head` on."""
