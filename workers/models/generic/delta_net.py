"""Gated DeltaNet, the recurrent layer of Qwen3.5 and Qwen3-Next, on Baton's kernel and state pool.

Each rank holds some key heads with their value heads, and the ranks sum their output projections.
"""

import torch
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.sharding import kv_heads_of
from workers.kernels.interface import DeltaRule
from workers.layers.linear import Axis, Projection
from workers.layers.parallel import all_reduce
from workers.layers.weights import WeightSlice
from workers.models.generic.builder import Builder
from workers.models.generic.skeleton import Foreign
from workers.models.generic.survey import Mismatch

PARTS = {"conv1d", "norm", "out_proj"}
SEPARATE = {"in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"}  # Qwen3.5
BY_HEAD = {"in_proj_qkvz", "in_proj_ba"}  # Qwen3-Next, whose outputs come key head by key head


def is_delta_net(module: Foreign) -> bool:
    return type(module).__name__.endswith("GatedDeltaNet")


class DeltaNet:
    """Its call replaces the module's `forward`, and uses the module's gated norm."""

    def __init__(self, builder: Builder, name: str, module: Foreign) -> None:
        context, shard, self._step = builder.context, builder.context.shard, builder.step
        inputs = {child for child, _ in module.named_children()} - PARTS
        if inputs not in (SEPARATE, BY_HEAD) or module.conv1d.bias is not None:
            raise Mismatch(f"its recurrent layer ({type(module).__name__}) is not laid out like Qwen's")
        heads, key_dim, value_dim = module.num_k_heads, module.head_k_dim, module.head_v_dim
        if shard.size > heads:
            raise SetupError(f"cannot split {heads} recurrent heads over {shard.size} ranks: lower --tp")
        ratio, own = module.num_v_heads // heads, kv_heads_of(heads, shard.rank, shard.size)
        self._widths = key_dim, key_dim, ratio * value_dim
        hidden, channels = Axis.whole(module.hidden_size), heads * sum(self._widths)
        # The rank's queries, keys and values among the convolution's channels.
        runs = [
            range(start + own.start * width, start + own.stop * width)
            for start, width in zip((0, heads * key_dim, 2 * heads * key_dim), self._widths, strict=True)
        ]

        def projection(child: str, outputs: Axis | int) -> Projection:
            axis = Axis.of_heads(heads, own, outputs) if isinstance(outputs, int) else outputs
            return builder.projection(builder.names.module(f"{name}.{child}"), hidden, axis)

        def parameter(child: str, *shape: int, keep: range) -> Tensor:
            stored = builder.names.tensor(f"{name}.{child}")
            context.weight_bytes += len(keep) * torch.Size(shape[1:]).numel() * context.reader.dtype.itemsize
            return context.reader.read(WeightSlice(stored, shape, keep), dtype=torch.float32)

        self._by_head = inputs == BY_HEAD
        if self._by_head:
            self._qkv = context.linear(projection("in_proj_qkvz", sum(self._widths) + ratio * value_dim))
            self._ba = context.linear(projection("in_proj_ba", 2 * ratio))
        else:
            self._qkv = context.linear(*(projection("in_proj_qkv", Axis(channels, run)) for run in runs))
            self._z = context.linear(projection("in_proj_z", ratio * value_dim))
            self._ba = context.linear(projection("in_proj_b", ratio), projection("in_proj_a", ratio))
        values, taps = Axis.of_heads(heads, own, ratio), module.conv1d.kernel_size[0]
        stored = builder.names.module(f"{name}.out_proj")
        self._out = context.linear(
            builder.projection(stored, Axis.of_heads(heads, own, ratio * value_dim), hidden)
        )
        self._rule = DeltaRule(
            key_heads=len(own),
            ratio=ratio,
            key_dim=key_dim,
            value_dim=value_dim,
            conv_weight=torch.cat([parameter("conv1d.weight", channels, 1, taps, keep=run) for run in runs])[
                :, 0
            ],
            decay_rate=-parameter("A_log", values.size, keep=values.keep).exp(),
            dt_bias=parameter("dt_bias", values.size, keep=values.keep),
        )
        self._entry = context.add_cache(
            "state", Axis(heads, own), ratio * key_dim * value_dim + (taps - 1) * sum(self._widths)
        )
        self._norm, self._kernels, self._group = module.norm, context.kernels, context.group

    def __call__(self, hidden_states: Tensor, *_: object, **__: object) -> Tensor:
        x, rule = hidden_states.flatten(0, 1).contiguous(), self._rule
        qkv, ba = self._qkv(x), self._ba(x)
        if self._by_head:
            *parts, z = qkv.unflatten(1, (rule.key_heads, -1)).split([*self._widths, self._widths[2]], dim=2)
            qkv = torch.cat([part.flatten(1) for part in parts], dim=1)
            b, a = (half.flatten(1) for half in ba.unflatten(1, (rule.key_heads, -1)).chunk(2, dim=2))
        else:
            z, (b, a) = self._z(x), ba.chunk(2, dim=1)
        states, metadata = self._entry.select(self._step.cache, self._step.metadata)
        mixed = self._kernels.gated_delta(qkv, b.contiguous(), a.contiguous(), rule, states, metadata)
        gated = self._norm(mixed.view(-1, rule.value_dim), z.reshape(-1, rule.value_dim))
        return all_reduce(self._out(gated.view(len(x), -1)), self._group).view(hidden_states.shape)
