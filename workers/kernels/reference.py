"""Every kernel in plain PyTorch: the oracle for the others, and the fallback where none is compiled.

A (page, head) tile is `[page_size, head_dim]`.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.config.settings import PAGE_SIZE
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

    def with_gelu(self, linear: Linear) -> Linear:
        return lambda x: F.gelu(linear(x))

    def experts(
        self,
        count: int,
        up: Iterable[LinearWeight],
        down: Iterable[LinearWeight],
        activation: Callable[[Tensor], Tensor] | None,
        dtype: torch.dtype,
    ) -> Experts:
        """Unlike the other back ends, it loops over the experts."""

        def linear(weight: Tensor | QuantizedWeight, bias: Tensor | None) -> Linear:
            if isinstance(weight, QuantizedWeight):
                return self.quantized_linear(weight, bias, dtype, gated=False)
            return self.linear(weight, bias)

        ups, downs = [linear(*each) for each in up], [linear(*each) for each in down]

        def mix(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
            outputs = x.new_empty(*ids.shape, x.shape[1])
            for expert in ids.unique().tolist():
                tokens, choices = torch.where(ids == expert)
                inner = (activation or self.silu_mul)(ups[expert](x[tokens]))
                outputs[tokens, choices] = downs[expert](inner)
            return (outputs.float() * weights.float()[:, :, None]).sum(1).to(x.dtype)

        return mix

    def record(self, forward: Forward) -> Forward:
        return forward

    def select_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if update is not None:
            residual += update
        return _rms_norm(residual, weight, eps).to(residual.dtype)

    def add_layer_norm(
        self, residual: Tensor, update: Tensor, weight: Tensor, bias: Tensor, eps: float
    ) -> Tensor:
        out = F.layer_norm(residual.add_(update), weight.shape, weight, bias, eps)
        residual.copy_(out)
        return out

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
        kv_heads, _, head_dim = layer_cache.shape[2:]
        heads = qkv.shape[1] // head_dim - 2 * kv_heads
        queries, keys, values = qkv.unflatten(1, (-1, head_dim)).split([heads, kv_heads, kv_heads], dim=1)
        if norm is not None:
            queries = _rms_norm(queries, norm.query_weight, norm.eps)
            keys = _rms_norm(keys, norm.key_weight, norm.eps)
        cos, sin = cos_sin[metadata.positions].unsqueeze(1).chunk(2, dim=2)
        self.store(_rotate(keys, cos, sin), values, layer_cache, metadata, scales)
        return _rotate(queries, cos, sin).to(qkv.dtype)

    def store(
        self,
        keys: Tensor,
        values: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        scales: KvScales = UNSCALED,
    ) -> None:
        stored, page_size = metadata.slots >= 0, layer_cache.shape[3]
        slots = metadata.slots[stored]
        pages, offsets = slots // page_size, slots % page_size
        layer_cache[0][pages, :, offsets] = _as_cached(keys[stored], scales.key, layer_cache.dtype)
        layer_cache[1][pages, :, offsets] = _as_cached(values[stored], scales.value, layer_cache.dtype)

    def attention(
        self,
        queries: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        window: int,
        scales: KvScales = UNSCALED,
        scoring: Scoring = PLAIN_SCORING,
    ) -> Tensor:
        page_size = layer_cache.shape[3]
        out = torch.zeros_like(queries)
        for table, rows, length in _sequences(metadata):
            first = max(0, length - (rows.stop - rows.start) + 1 - window) if window else 0
            pages = table[first // page_size : -(-length // page_size)]
            kv = layer_cache.index_select(1, pages).transpose(1, 2).flatten(2, 3)  # [2, kv_heads, n, dim]
            kv = kv.narrow(2, first % page_size, length - first).float()
            if layer_cache.dtype == torch.float8_e4m3fn:
                kv[0] *= scales.key
                kv[1] *= scales.value
            out[rows] = _attend(queries[rows].float(), kv[0], kv[1], window, scoring)
        return out.flatten(1)

    def encoder_attention(self, qkv: Tensor, heads: int, metadata: AttentionMetadata) -> Tensor:
        sequences = qkv.float().unflatten(1, (3, heads, -1)).split(metadata.query_starts.diff().tolist())
        attended = [F.scaled_dot_product_attention(*each.permute(1, 2, 0, 3)) for each in sequences]
        return torch.cat(attended, dim=1).transpose(0, 1).flatten(1).to(qkv.dtype).contiguous()

    def latent_attention(
        self,
        queries: Tensor,
        latents: Tensor,
        layer_cache: Tensor,
        metadata: AttentionMetadata,
        value_dim: int,
        scale: float,
    ) -> Tensor:
        stored, page_size = metadata.slots >= 0, layer_cache.shape[1]
        layer_cache.flatten(0, 1)[metadata.slots[stored]] = _as_cached(latents[stored], 1, layer_cache.dtype)
        out = queries.new_zeros(*queries.shape[:2], value_dim)
        for table, rows, length in _sequences(metadata):
            keys = layer_cache.index_select(0, table[: -(-length // page_size)]).flatten(0, 1)
            keys = keys[None, :length].float()
            out[rows] = _attend(queries[rows].float(), keys, keys[:, :, :value_dim], 0, Scoring(scale))
        return out

    def gated_delta(
        self, qkv: Tensor, b: Tensor, a: Tensor, rule: DeltaRule, states: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        heads, ratio, key_dim, value_dim = rule.key_heads, rule.ratio, rule.key_dim, rule.value_dim
        widths, matrix_floats = [key_dim, key_dim, ratio * value_dim], ratio * key_dim * value_dim

        def by_head(x: Tensor) -> Tensor:
            """`[n, channels] -> [heads, n, one head's query, key and values]`."""
            parts = x.float().split([heads * width for width in widths], dim=1)
            return torch.cat([part.unflatten(1, (heads, -1)) for part in parts], dim=2).transpose(0, 1)

        inputs, taps = by_head(qkv), by_head(rule.conv_weight.T)
        steps = b.float().sigmoid().view(-1, heads, ratio, 1, 1)
        decays = (rule.decay_rate * F.softplus(a.float() + rule.dt_bias)).exp().view_as(steps)
        out = qkv.new_zeros(len(qkv), heads, ratio, 1, value_dim)
        for table, rows, length in _sequences(metadata):
            start = length - (rows.stop - rows.start)
            state = states[table[(start - 1) // PAGE_SIZE]] if start else torch.zeros_like(states[0])
            matrix = state[:, :matrix_floats].view(heads, ratio, key_dim, value_dim)
            recent = state[:, matrix_floats:].view(heads, -1, sum(widths))
            for position, row in enumerate(range(rows.start, rows.stop), start):
                seen = torch.cat([recent, inputs[:, row : row + 1]], dim=1)
                query, key, value = F.silu((seen * taps).sum(1)).split(widths, dim=1)
                query, key = (_unit(x).view(heads, 1, 1, key_dim) for x in (query, key))
                matrix, recent = matrix * decays[row], seen[:, 1:]
                matrix = matrix + key.mT * (value.view(heads, ratio, 1, -1) - key @ matrix) * steps[row]
                out[row] = query @ matrix * key_dim**-0.5
                slot = table[position // PAGE_SIZE]
                if slot and position + 1 in (length, (position // PAGE_SIZE + 1) * PAGE_SIZE):
                    states[slot] = torch.cat([matrix.flatten(1), recent.flatten(1)], dim=1)
        return out.flatten(1)

    def gather(self, cache: Tensor, slots: Tensor, out: Tensor) -> None:
        page_size = cache.shape[4]
        out.copy_(cache.permute(3, 0, 1, 2, 4, 5)[:, :, :, slots // page_size, slots % page_size])

    def scatter(self, cache: Tensor, slots: Tensor, first_head: int, kv: Tensor) -> None:
        page_size = cache.shape[4]
        heads = cache.permute(3, 0, 1, 2, 4, 5)[first_head : first_head + len(kv)]
        heads[:, :, :, slots // page_size, slots % page_size] = kv


def _sequences(metadata: AttentionMetadata) -> Iterator[tuple[Tensor, slice, int]]:
    """Each sequence that is not padding: its page table, its rows of the batch and its context length."""
    starts = metadata.query_starts.tolist()
    for sequence, length in enumerate(metadata.context_lens.tolist()):
        if length:
            yield metadata.page_table[sequence], slice(starts[sequence], starts[sequence + 1]), length


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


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


def _attend(queries: Tensor, keys: Tensor, values: Tensor, window: int, scoring: Scoring) -> Tensor:
    """`queries [count, heads, dim]` belong to the last `count` of `keys [kv_heads, length, dim]`."""
    count, (kv_heads, length, head_dim) = len(queries), keys.shape
    visible = torch.ones(count, length, dtype=torch.bool, device=queries.device).tril(length - count)
    if window:
        visible = visible.triu(length - count + 1 - window)
    if scoring.soft_cap or scoring.sinks is not None:
        grouped = queries.transpose(0, 1).unflatten(0, (kv_heads, -1))  # [kv_heads, group, count, dim]
        scores = grouped @ keys[:, None].mT * (scoring.scale or head_dim**-0.5)
        if scoring.soft_cap:
            scores = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
        scores = scores.masked_fill(~visible, -torch.inf)
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, count, 1)], 3)
        return (scores.softmax(3)[..., :length] @ values[:, None]).flatten(0, 1).transpose(0, 1)
    attend = partial(F.scaled_dot_product_attention, key=keys[None], value=values[None], scale=scoring.scale)
    if count == 1:
        # The heads of a group stand in for rows, so that their keys are read once.
        return attend(queries.reshape(1, kv_heads, -1, head_dim)).reshape(1, queries.shape[1], -1)
    return attend(queries.transpose(0, 1)[None], attn_mask=visible, enable_gqa=True)[0].transpose(0, 1)
