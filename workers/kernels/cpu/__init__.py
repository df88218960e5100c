"""The CPU back end: checks tensors, then hands their addresses to the compiled kernels in `../native/`.

Importing this package raises ImportError where the extension was not built.
"""

import os
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, get_num_threads

from cluster.errors import SetupError
from workers.kernels.cpu import library
from workers.kernels.cpu.arena import Arena
from workers.kernels.cpu.library import address, cache_fields, sequences_fields, type_code
from workers.kernels.cpu.linear import PackedLinear, onednn_has_bfloat16, onednn_linear
from workers.kernels.cpu.stack import FusedStack, can_fuse
from workers.kernels.interface import AttentionMetadata, HeadNorm, Layer, Linear, Stack


def runnable_isas() -> list[str]:
    """The builds that this processor can run, slowest first."""
    return [name for name, *_ in library.native.BUILDS]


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
        *_, takes_pairs = library.native.BUILDS[self._build]
        features = torch.cpu.get_capabilities()
        has_bfloat16 = isa == "avx512" and features.get("avx512_bf16", False)
        self._pairs = bool(has_bfloat16 and takes_pairs)
        self._prefers_blas = isa == "portable" or not has_threads
        onednn_is_faster = features.get("amx_bf16") or not takes_pairs or not has_threads
        self._prefers_onednn = has_bfloat16 and onednn_is_faster and onednn_has_bfloat16()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return self._torch_linear(weight, bias) or self.packed_linear(weight, bias)

    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if linear := self._torch_linear(weight, bias):
            return lambda x: self.silu_mul(linear(x))
        return self.packed_linear(weight, bias, gated=True)

    def packed_linear(self, weight: Tensor, bias: Tensor | None, *, gated: bool = False) -> PackedLinear:
        return PackedLinear(self._build, self._arena, weight, bias, gated=gated, pairs=self._pairs)

    def fuse(self, layers: Sequence[Layer], final_norm: Tensor, cos_sin: Tensor, eps: float) -> Stack | None:
        return FusedStack(self._build, layers, final_norm, cos_sin, eps) if can_fuse(layers) else None

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        dtype = residual.dtype
        rows, width = shape = residual.shape
        out = torch.empty_like(residual)
        library.native.add_rms_norm(
            self._build,
            get_num_threads(),
            address("residual", residual, dtype, shape),
            0 if update is None else address("update", update, dtype, shape),
            address("weight", weight, dtype, (width,)),
            out.data_ptr(),
            type_code(dtype),
            rows,
            width,
            float(eps),
        )
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        dtype = gate_up.dtype
        rows, both = gate_up.shape
        width = both // 2
        source = address("gate_up", gate_up, dtype, (rows, 2 * width))
        out = gate_up.new_empty(rows, width)
        library.native.silu_mul(
            self._build, get_num_threads(), source, out.data_ptr(), type_code(dtype), rows, width
        )
        return out

    def rope_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norm: HeadNorm | None,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
    ) -> Tensor:
        *_, kv_heads, dim = cache = cache_fields(layer_cache, ())
        dtype = layer_cache.dtype
        tokens, width = qkv.shape
        heads = max(width // dim - 2 * kv_heads, 1)
        max_positions = cos_sin.shape[0]
        queries = qkv.new_empty(tokens, heads, dim)
        library.native.rope_and_store(
            self._build,
            get_num_threads(),
            *cache,
            address("qkv", qkv, dtype, (tokens, (heads + 2 * kv_heads) * dim)),
            0 if norm is None else address("query_weight", norm.query_weight, dtype, (dim,)),
            0 if norm is None else address("key_weight", norm.key_weight, dtype, (dim,)),
            address("cos_sin", cos_sin, torch.float32, (max_positions, dim)),
            address("positions", metadata.positions, torch.int32, (tokens,)),
            address("slots", metadata.slots, torch.int32, (tokens,)),
            queries.data_ptr(),
            type_code(dtype),
            tokens,
            heads,
            max_positions,
            0.0 if norm is None else float(norm.eps),
        )
        return queries

    def attention(
        self, queries: Tensor, layer_cache: Tensor, metadata: AttentionMetadata, window: int
    ) -> Tensor:
        *_, kv_heads, dim = cache = cache_fields(layer_cache, ())
        tokens, heads, _ = queries.shape
        if heads % kv_heads or window < 0:
            raise ValueError(
                f"cannot attend with {heads} heads, {kv_heads} KV heads and a window of {window}"
            )
        out = queries.new_empty(tokens, heads * dim)
        library.native.attention(
            self._build,
            get_num_threads(),
            *cache,
            *sequences_fields(metadata),
            address("queries", queries, layer_cache.dtype, (tokens, heads, dim)),
            out.data_ptr(),
            type_code(layer_cache.dtype),
            tokens,
            heads,
            int(window),
        )
        return out

    def gather(self, cache: Tensor, slots: Tensor, out: Tensor) -> None:
        self._transfer(cache, slots, out, 0, cache.shape[3], to_cache=False)

    def scatter(self, cache: Tensor, slots: Tensor, first_head: int, kv: Tensor) -> None:
        self._transfer(cache, slots, kv.contiguous(), int(first_head), len(kv), to_cache=True)

    def _torch_linear(self, weight: Tensor, bias: Tensor | None) -> Linear | None:
        """A linear layer from one of torch's libraries, where that beats the packed GEMM."""
        if weight.dtype == torch.bfloat16 and self._prefers_onednn:
            return onednn_linear(weight, bias)
        if weight.dtype == torch.float32 and self._prefers_blas:
            return partial(F.linear, weight=weight, bias=bias)
        return None

    def _transfer(
        self, cache: Tensor, slots: Tensor, wire: Tensor, first_head: int, heads: int, to_cache: bool
    ) -> None:
        layers, tokens = len(cache), len(slots)
        *_, kv_heads, dim = fields = cache_fields(cache, (layers,))
        if not 0 <= first_head <= kv_heads - heads:
            raise ValueError(f"{heads} heads from head {first_head} on do not fit a cache of {kv_heads}")
        library.native.transfer(
            self._build,
            1,  # A link's thread would get an OpenMP team of its own, which would fight the engine's.
            *fields,
            address("slots", slots, torch.int32, (tokens,)),
            address("the wire's KV", wire, cache.dtype, (heads, layers, 2, tokens, dim)),
            tokens,
            layers,
            first_head,
            heads,
            to_cache,
        )
