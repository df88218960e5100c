"""Every kernel in plain PyTorch: the oracle for the others, and the fallback where none is compiled.

A (page, head) tile is `[page_size, head_dim]`.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from workers.kernels.interface import UNSCALED, AttentionMetadata, Forward, HeadNorm, KvScales, Linear
from workers.kernels.quantized import QuantizedWeight


class ReferenceKernels:
    name = "pytorch"

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return partial(F.linear, weight=weight, bias=bias)

    def gated_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return lambda x: self.silu_mul(F.linear(x, weight, bias))

    def quantized_linear(
        self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype, *, gated: bool
    ) -> Linear:
        def linear(x: Tensor) -> Tensor:
            out = F.linear(x, weight.dequantize().to(dtype), bias)
            return self.silu_mul(out) if gated else out

        return linear

    def record(self, forward: Forward) -> Forward:
        return forward

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        return _rms_norm(residual, weight, eps).to(residual.dtype)

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        return (F.silu(gate) * up).to(gate_up.dtype)

    def rope_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norm: HeadNorm | None,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        scales: KvScales = UNSCALED,
    ) -> Tensor:
        _, _, kv_heads, page_size, head_dim = layer_cache.shape
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        queries, keys, values = qkv.unflatten(1, (-1, head_dim)).split([heads, kv_heads, kv_heads], dim=1)
        if norm is not None:
            queries = _rms_norm(queries, norm.query_weight, norm.eps)
            keys = _rms_norm(keys, norm.key_weight, norm.eps)
        cos, sin = cos_sin[metadata.positions].unsqueeze(1).chunk(2, dim=2)
        stored = metadata.slots >= 0
        slots = metadata.slots[stored]
        pages, offsets = slots // page_size, slots % page_size
        layer_cache[0][pages, :, offsets] = _as_cached(
            _rotate(keys, cos, sin)[stored], scales.key, layer_cache.dtype
        )
        layer_cache[1][pages, :, offsets] = _as_cached(values[stored], scales.value, layer_cache.dtype)
        return _rotate(queries, cos, sin).to(qkv.dtype)

    def attention(
        self,
        queries: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        window: int,
        scales: KvScales = UNSCALED,
    ) -> Tensor:
        page_size = layer_cache.shape[3]
        out = torch.zeros_like(queries)
        starts = metadata.query_starts.tolist()
        for sequence, length in enumerate(metadata.context_lens.tolist()):
            if length == 0:
                continue
            rows = slice(starts[sequence], starts[sequence + 1])
            count = rows.stop - rows.start
            first = max(0, length - count + 1 - window) if window else 0
            pages = metadata.page_table[sequence, first // page_size : -(-length // page_size)]
            kv = layer_cache.index_select(1, pages).transpose(1, 2).flatten(2, 3)  # [2, kv_heads, n, dim]
            kv = kv.narrow(2, first % page_size, length - first).float()
            if layer_cache.dtype == torch.float8_e4m3fn:
                kv[0] *= scales.key
                kv[1] *= scales.value
            out[rows] = _attend(queries[rows].float(), kv[0], kv[1], window)
        return out.flatten(1)

    def gather(self, cache: Tensor, slots: Tensor, out: Tensor) -> None:
        page_size = cache.shape[4]
        out.copy_(cache.permute(3, 0, 1, 2, 4, 5)[:, :, :, slots // page_size, slots % page_size])

    def scatter(self, cache: Tensor, slots: Tensor, first_head: int, kv: Tensor) -> None:
        page_size = cache.shape[4]
        heads = cache.permute(3, 0, 1, 2, 4, 5)[first_head : first_head + len(kv)]
        heads[:, :, :, slots // page_size, slots % page_size] = kv


def _as_cached(x: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float8_e4m3fn:  # Unclamped, a value out of range would become NaN.
        x = (x.float() / scale).clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, window: int) -> Tensor:
    """`queries [count, heads, dim]` belong to the last `count` of `keys [kv_heads, length, dim]`."""
    count, (kv_heads, length, head_dim) = len(queries), keys.shape
    if count == 1:
        # The heads of a group stand in for rows, so that their keys are read once.
        grouped = queries.reshape(1, kv_heads, -1, head_dim)
        return F.scaled_dot_product_attention(grouped, keys[None], values[None]).reshape(queries.shape)
    visible = torch.ones(count, length, dtype=torch.bool, device=queries.device).tril(length - count)
    if window:
        visible = visible.triu(length - count + 1 - window)
    out = F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None], keys[None], values[None], visible, enable_gqa=True
    )
    return out[0].transpose(0, 1)
