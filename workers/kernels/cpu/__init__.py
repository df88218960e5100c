"""The CPU back end: checks tensors, then hands their addresses to the compiled kernels in `native/`.

Importing this package raises ImportError where the extension was not built.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.errors import SetupError
from workers.kernels.cpu import jobs, library
from workers.kernels.cpu.arena import Arena
from workers.kernels.cpu.experts import Matrices, PackedExperts
from workers.kernels.cpu.jobs import PackedMatrix, launch
from workers.kernels.cpu.library import address, cache_fields
from workers.kernels.cpu.linear import PackedLinear, onednn_has_bfloat16, onednn_linear, pack
from workers.kernels.cpu.quantized import Product, choose_product, pack_quantized
from workers.kernels.cpu.replay import replay_of
from workers.kernels.interface import (
    PLAIN_SCORING,
    UNSCALED,
    AttentionMetadata,
    DeltaRule,
    Experts,
    Forward,
    HeadNorm,
    KvScales,
    Linear,
    LinearWeight,
    Scoring,
)
from workers.kernels.quantized import QuantizedWeight
from workers.kernels.recording import recordable

DOT_FEATURES = {"portable": "dot", "avx2": "avx_vnni", "avx512": "avx512_vnni"}  # by torch's names


def runnable_isas() -> list[str]:
    """The builds that this processor can run, slowest first."""
    return [build.name for build in library.builds()]


class CpuKernels:
    """See `Kernels`. `isa` defaults to BATON_CPU_ISA, and then to the best that the processor has."""

    def __init__(self, isa: str | None = None) -> None:
        isas = runnable_isas()
        isa = isa or os.environ.get("BATON_CPU_ISA") or isas[-1]
        if isa not in isas:
            raise SetupError(f"BATON_CPU_ISA is {isa!r}, but this processor runs only {', '.join(isas)}")
        self.name = f"cpu-{isa}"
        self._build = isas.index(isa)
        self._arena = Arena()
        has_threads = library.share_torch_threads()
        _, _, takes_pairs, takes_amx, self._products = library.builds()[self._build]
        features = torch.cpu.get_capabilities()
        if not features.get(DOT_FEATURES[isa], False):
            self._products &= ~(1 << Product.DOTS)
        has_bfloat16 = isa == "avx512" and features.get("avx512_bf16", False)
        self._pairs = bool(has_bfloat16 and takes_pairs)
        self._prefers_blas = isa == "portable" or not has_threads
        has_amx = self._pairs and features.get("amx_bf16", False)
        self._amx = bool(has_amx and takes_amx and library.native.request_amx())
        onednn_is_faster = (has_amx and not takes_amx) or not takes_pairs or not has_threads
        self._prefers_onednn = has_bfloat16 and onednn_is_faster and onednn_has_bfloat16()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self._torch_linear(weight, bias) or self.packed_linear(weight, bias)

    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if linear := self._torch_linear(weight, bias):
            return lambda x: self.silu_mul(linear(x))
        return self.packed_linear(weight, bias, gated=True)

    def packed_linear(self, weight: Tensor, bias: Tensor | None, *, gated: bool = False) -> PackedLinear:
        return PackedLinear(self._build, self._pack(weight, bias, weight.dtype, gated=gated))

    def quantized_linear(
        self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, *, gated: bool
    ) -> Linear:
        return PackedLinear(self._build, self._pack(weight, bias, dtype, gated=gated))

    def with_gelu(self, linear: Linear) -> Linear:
        if isinstance(linear, PackedLinear):
            return replace(linear, gelu=True)
        return lambda x: F.gelu(linear(x))

    def experts(
        self,
        count: int,
        up: Iterable[LinearWeight],
        down: Iterable[LinearWeight],
        activation: Callable[[Tensor], Tensor] | None,
        dtype: torch.dtype,
    ) -> Experts:
        def packed(weights: Iterable[LinearWeight], *, gated: bool) -> Matrices:
            return Matrices(count, (self._pack(weight, bias, dtype, gated=gated) for weight, bias in weights))

        ups, downs = packed(up, gated=activation is None), packed(down, gated=False)
        return recordable(PackedExperts(self._build, ups, downs, activation).mix)

    def record(self, forward: Forward) -> Forward:
        return replay_of(forward, self._build)

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return launch(self._build, jobs.select_rows, x, rows)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        return launch(self._build, jobs.add_rms_norm, residual, update, weight, eps)

    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        return launch(self._build, jobs.add_layer_norm, residual, update, weight, bias, eps)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        return launch(self._build, jobs.silu_mul, gate_up)

    def rope_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norm: HeadNorm | None,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        scales: KvScales = UNSCALED,
    ) -> Tensor:
        weights = (norm.query_weight, norm.key_weight, norm.eps) if norm else (None, None, 0.0)
        return launch(self._build, jobs.rope_and_store, qkv, cos_sin, *weights, layer_cache, metadata, scales)

    def store(
        self,
        keys: Tensor,
        values: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        scales: KvScales = UNSCALED,
    ) -> None:
        launch(self._build, jobs.store, keys, values, layer_cache, metadata, scales)

    def attention(
        self,
        queries: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        window: int,
        scales: KvScales = UNSCALED,
        scoring: Scoring = PLAIN_SCORING,
    ) -> Tensor:
        return launch(self._build, jobs.attention, queries, layer_cache, metadata, window, scales, scoring)

    def encoder_attention(self, qkv: Tensor, heads: int, metadata: AttentionMetadata) -> Tensor:
        return launch(self._build, jobs.encoder_attention, qkv, heads, metadata)

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        value_dim: int,
        scale: float,
    ) -> Tensor:
        return launch(
            self._build, jobs.latent_attention, queries, latents, layer_cache, metadata, value_dim, scale
        )

    def gated_delta(
        self, qkv: Tensor, b: Tensor, a: Tensor, rule: DeltaRule, states: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        return launch(self._build, jobs.gated_delta, qkv, b, a, rule, states, metadata)

    def gather(self, cache: Tensor, slots: Tensor, out: Tensor) -> None:
        self._transfer(cache, slots, out, 0, cache.shape[3], to_cache=False)

    def scatter(self, cache: Tensor, slots: Tensor, first_head: int, kv: Tensor) -> None:
        self._transfer(cache, slots, kv.contiguous(), int(first_head), len(kv), to_cache=True)

    def _pack(
        self, weight: Tensor | QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, *, gated: bool
    ) -> PackedMatrix:
        if isinstance(weight, QuantizedWeight):
            product = choose_product(weight, dtype, self._products)
            return pack_quantized(self._build, self._arena, weight, bias, dtype, product, gated=gated)
        weight = weight.to(dtype)
        return pack(self._build, self._arena, weight, bias, gated=gated, pairs=self._pairs, amx=self._amx)

    def _torch_linear(self, weight: Tensor, bias: Tensor | None) -> Linear | None:
        """A linear layer from one of torch's libraries, where that beats the packed GEMM."""
        if weight.dtype == torch.bfloat16 and self._prefers_onednn:
            return onednn_linear(weight, bias)
        if weight.dtype == torch.float32 and self._prefers_blas:
            return partial(F.linear, weight=weight, bias=bias)
        return None

    def _transfer(
        self, cache: Tensor, slots: Tensor, chunk: Tensor, first_head: int, heads: int, to_cache: bool
    ) -> None:
        layers, tokens = len(cache), len(slots)
        fields, (kv_heads, _, dim) = cache_fields(cache, (layers,)), cache.shape[-3:]
        if not 0 <= first_head <= kv_heads - heads:
            raise ValueError(f"{heads} heads from head {first_head} on do not fit a cache of {kv_heads}")
        library.native.transfer(
            self._build,
            torch.get_num_threads(),
            *fields,
            address("slots", slots, torch.int32, (tokens,)),
            address("the chunk's KV", chunk, cache.dtype, (heads, layers, 2, tokens, dim)),
            tokens,
            layers,
            first_head,
            heads,
            to_cache,
        )
