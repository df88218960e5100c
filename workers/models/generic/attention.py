"""Baton's paged attention, as a function of transformers' attention interface.

The model sees a step as a batch of T sequences of one token each, with their true positions. So nothing but
attention and the recurrent layers can carry anything from one token to another.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from cluster.model.sharding import heads_of, kv_heads_of
from workers.kernels.interface import AttentionMetadata, Scoring
from workers.layers.attention import PagedAttention
from workers.layers.latent_attention import LatentAttention
from workers.layers.linear import Axis
from workers.layers.parallel import all_reduce
from workers.models.generic.builder import Builder
from workers.models.generic.fused_attention import FusedAttention
from workers.models.generic.skeleton import Foreign
from workers.models.generic.step import Attend
from workers.models.generic.survey import AttentionCall, is_latent

SERVING = "baton"  # No mask function has this name, so transformers makes no masks.


def build_attention(builder: Builder, model: nn.Module, fused: set[str]) -> list[Attend]:
    """One for each call of a pass, except in the `fused` modules. The modules' tensors are loaded."""
    layers: list[Foreign] = []
    attends = []
    for call in builder.survey.attention:
        module, shard = model.get_submodule(call.module), builder.context.shard
        module.__dict__["baton_step"] = builder.step
        in_block = any(f"{call.module}.{name}" in builder.blocks for name, _ in module.named_children())
        rank, size = (shard.rank, shard.size) if in_block or builder.splits_all else (0, 1)
        heads = heads_of(call.heads, call.kv_heads, rank, size)
        kv_heads = kv_heads_of(call.kv_heads, rank, size)
        if is_latent(module):
            layers.append(_latent(builder, call, module, heads))
            kv_heads = range(1)
        else:
            reads = None if call.shares_kv_of is None else layers[call.shares_kv_of]
            layers.append(_paged(builder, call, module, heads, kv_heads, reads))
        if call.module in fused:
            module.forward = FusedAttention(builder, call, module, layers[-1])
        elif in_block or size == 1:
            attends.append(layers[-1])
        else:
            attends.append(_of_own_heads(layers[-1], heads, kv_heads, builder))
    return attends


def _paged(
    builder: Builder,
    call: AttentionCall,
    module: nn.Module,
    heads: range,
    kv_heads: range,
    reads: PagedAttention | None,
) -> PagedAttention:
    sinks = None
    if call.sinks:
        every_head = module.get_parameter(call.sinks).data.flatten()
        sinks = every_head[heads.start : heads.stop].to(torch.float32, copy=True)
    stored = builder.names.module(f"{call.module}.k_proj").rpartition(".")[0]
    scoring = Scoring(call.scale, call.soft_cap, sinks)
    return PagedAttention(
        builder.context, stored, Axis(call.kv_heads, kv_heads), call.key_dim, call.window, scoring, reads
    )


def _latent(builder: Builder, call: AttentionCall, module: Foreign, heads: range) -> LatentAttention:
    module.expand_kv = lambda latents, rotary: (latents, rotary)
    linear: nn.Linear = module.kv_b_proj
    outputs = Axis.of_heads(call.heads, heads, linear.out_features // call.heads)
    stored = builder.names.module(f"{call.module}.kv_b_proj")
    expansion = builder.projection(stored, Axis.whole(linear.in_features), outputs)
    return LatentAttention(builder.context, expansion, len(heads), call.key_dim, call.value_dim, call.scale)


def _of_own_heads(attend: Attend, heads: range, kv_heads: range, builder: Builder) -> Attend:
    """For a layer whose projections give every rank all heads. The cache is split all the same."""
    own, own_kv = slice(heads.start, heads.stop), slice(kv_heads.start, kv_heads.stop)
    group = builder.context.group

    def gathered(
        q: Tensor, k: Tensor, v: Tensor, metadata: AttentionMetadata, cache: Sequence[Tensor]
    ) -> Tensor:
        out = attend(q[:, own], k[:, own_kv], v[:, own_kv], metadata, cache)
        whole = out.new_zeros(*q.shape[:2], out.shape[2])
        whole[:, own] = out
        return all_reduce(whole, group)

    return gathered


def _attention(
    module: Foreign, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object
) -> tuple[Tensor, None]:
    """`[T, heads, 1, dim] -> [T, 1, heads, value_dim]`."""
    step = module.baton_step
    out = next(step.attention)(q.squeeze(2), k.squeeze(2), v.squeeze(2), step.metadata, step.cache)
    return out.unsqueeze(1), None


AttentionInterface.register(SERVING, _attention)
