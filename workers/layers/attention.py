"""Grouped-query attention over the paged KV cache."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.spec import ModelSpec, unsupported
from workers.kernels.interface import PLAIN_SCORING, UNSCALED, AttentionMetadata, HeadNorm, KvScales, Scoring
from workers.layers.context import BuildContext, CacheEntry
from workers.layers.linear import Axis, Projection
from workers.layers.norm import RMSNorm
from workers.layers.parallel import all_reduce

# How compressed-tensors, ModelOpt, vLLM and two versions of AutoFP8 name the scales of keys and values.
KV_SCALE_NAMES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale", "kv_scale")


class Attention:
    """Each rank holds some of the heads, and the ranks sum their output projections."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        cos_sin: Tensor,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        window: int = 0,
        qk_norms: tuple[RMSNorm, RMSNorm] | None = None,
        input_width: int | None = None,
    ) -> None:
        """A token sees the last `window` tokens, or all if it is 0. `qk_norms` apply to each head."""
        if window < 0:
            raise SetupError(f"sliding_window in config.json must not be negative, and is {window}")
        spec, shard = context.spec, context.shard
        hidden, inputs = Axis.whole(spec.hidden_size), Axis.whole(input_width or spec.hidden_size)
        queries = Axis.of_heads(spec.heads, shard.heads, spec.head_dim)
        keys = Axis.of_heads(spec.kv_heads, shard.kv_heads, spec.head_dim)
        self.qkv = context.linear(
            Projection(f"{name}.q_proj", inputs, queries, qkv_bias),
            Projection(f"{name}.k_proj", inputs, keys, qkv_bias),
            Projection(f"{name}.v_proj", inputs, keys, qkv_bias),
        )
        self._output = context.linear(Projection(f"{name}.o_proj", queries, hidden, output_bias))
        self._head_norm = (
            HeadNorm(qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else None
        )
        kv_heads = Axis(spec.kv_heads, shard.kv_heads)
        self._paged = PagedAttention(context, name, kv_heads, spec.head_dim, window, PLAIN_SCORING)
        self._group, self._cos_sin = context.group, cos_sin

    def attend(self, qkv: Tensor, metadata: AttentionMetadata, cache: Sequence[Tensor]) -> Tensor:
        """The result of `self.qkv` `-> [T, heads * head_dim]`. Writes the keys and values to the cache."""
        return self._paged.rotated(qkv, self._cos_sin, self._head_norm, metadata, cache)

    def project(self, attended: Tensor) -> Tensor:
        """`[T, heads * head_dim] -> [T, hidden]`."""
        return all_reduce(self._output(attended), self._group)


class PagedAttention:
    """One layer's part of the cache, and attention over it."""

    def __init__(
        self,
        context: BuildContext,
        name: str,
        kv_heads: Axis,
        head_dim: int,
        window: int,
        scoring: Scoring,
        reads: "PagedAttention | None" = None,
    ) -> None:
        """A layer that `reads` the keys and values of another keeps none of its own."""
        self._kernels, self._window, self._scoring, self._stores = context.kernels, window, scoring, not reads
        self._entry: CacheEntry = (
            reads._entry if reads else context.add_cache("kv", kv_heads, head_dim, window)
        )
        self._scales: KvScales = reads._scales if reads else _read_kv_scales(context, name)

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        metadata: AttentionMetadata,
        cache: Sequence[Tensor],
    ) -> Tensor:
        """Each is `[T, its heads, head_dim]`, and so is the result. Values may be narrower than keys."""
        (pages, metadata), value_dim = self._entry.select(cache, metadata), values.shape[2]
        if self._stores:
            if value_dim < keys.shape[2]:
                values = F.pad(values, (0, keys.shape[2] - value_dim))
            self._kernels.store(keys.contiguous(), values.contiguous(), pages, metadata, self._scales)
        out = self._kernels.attention(
            queries.contiguous(), pages, metadata, self._window, self._scales, self._scoring
        ).view_as(queries)
        return out if value_dim == keys.shape[2] else out[:, :, :value_dim].contiguous()

    def rotated(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norm: HeadNorm | None,
        metadata: AttentionMetadata,
        cache: Sequence[Tensor],
    ) -> Tensor:
        """Rotates first, as `Kernels.rope_and_store` does: `-> [T, heads * head_dim]`."""
        pages, metadata = self._entry.select(cache, metadata)
        queries = self._kernels.rope_and_store(qkv, cos_sin, norm, pages, metadata, self._scales)
        return self._kernels.attention(queries, pages, metadata, self._window, self._scales, self._scoring)


def _read_kv_scales(context: BuildContext, name: str) -> KvScales:
    """A scale that the checkpoint lacks is 1."""
    if context.spec.kv_cache_dtype != "fp8":
        return UNSCALED

    def scale(letter: str) -> float:
        found = (context.reader.scalar(f"{name}.{spelling.format(letter)}") for spelling in KV_SCALE_NAMES)
        return next(filter(None, found), 1.0)

    return KvScales(scale("k"), scale("v"))


def window_of(spec: ModelSpec, index: int) -> int:
    """A layer's window in a family with `sliding_window`. Without `layer_types`, every layer slides."""
    kinds = getattr(spec.config, "layer_types", None) or ["sliding_attention"] * spec.layers
    if len(kinds) != spec.layers or kinds[index] not in ("full_attention", "sliding_attention"):
        raise unsupported(
            "layer_types", kinds, f"full_attention or sliding_attention for {spec.layers} layers"
        )
    return (spec.config.sliding_window or 0) if kinds[index] == "sliding_attention" else 0
