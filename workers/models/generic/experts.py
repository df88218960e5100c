"""Baton's experts in the place of transformers'. The family's own code still routes, and adds shared experts.

Every rank holds a part of every expert's inner width, so all ranks have the same work whatever is chosen.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.sharding import inner_part
from workers.layers.context import Expert
from workers.layers.linear import Axis
from workers.layers.parallel import all_reduce
from workers.models.generic.builder import Builder
from workers.models.generic.skeleton import Foreign
from workers.models.generic.survey import random


def swap_experts(builder: Builder, name: str, module: Foreign) -> None:
    context, shard = builder.context, builder.context.shard
    _, hidden, width = module.down_proj.mT.shape if module.is_transposed else module.down_proj.shape
    inner = Axis(width, inner_part(context.spec, width, shard.rank, shard.size))
    # Gate and up rows are two layers, or alternate in one.
    pieces, outputs = ["gate_proj", "up_proj"] if module.has_gate else ["up_proj"], inner
    if module.has_gate and not module.is_concatenated:
        pieces, outputs = ["gate_up_proj"], Axis.of_heads(width, inner.keep, 2)
    ups = builder.names.experts(name, module, "gate_up_proj" if module.has_gate else "up_proj", pieces)
    downs = builder.names.experts(name, module, "down_proj", ["down_proj"])

    up = builder.projection(ups[0][0], Axis.whole(hidden), outputs, module.has_bias)
    down = builder.projection(downs[0][0], inner, Axis.whole(hidden), module.has_bias)
    experts = [
        Expert([up.named(each) for each in up_names], down.named(down_name))
        for up_names, [down_name] in zip(ups, downs, strict=True)
    ]
    activation = _activation(name, module, len(pieces), outputs, inner)
    layer, group = context.experts(experts, builder.survey.experts_per_token[name], activation), context.group

    def forward(x: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
        ids, weights = (*routing, *named.values())
        rows = x.reshape(-1, hidden).contiguous()
        ids, weights = (each.reshape(len(rows), -1).contiguous() for each in (ids.long(), weights))
        return all_reduce(layer(rows, ids, weights), group).view(x.shape)

    module.forward = forward


def _activation(
    name: str, module: Foreign, pieces: int, outputs: Axis, inner: Axis
) -> Callable[[Tensor], Tensor] | None:
    """The family's own function, or None if that is the SiLU gate which the kernels have built in."""
    own: Callable[[Tensor], Tensor] = module._apply_gate if module.has_gate else module.act_fn
    if any(tensor.is_meta for child in module.children() for tensor in child.state_dict().values()):
        raise SetupError(f"the activation in {name} has weights of its own, which Baton's experts lack")
    x = random(name, 2, pieces, outputs.size) * torch.tensor([1, 100]).view(2, 1, 1)
    whole = own(x.flatten(1))
    if pieces == 2 and torch.allclose(whole, F.silu(x[:, 0]) * x[:, 1], atol=1e-5):
        return None
    part = x[:, :, outputs.keep.start : outputs.keep.stop].flatten(1)
    if not torch.allclose(own(part), whole[:, inner.keep.start : inner.keep.stop], rtol=1e-3, atol=1e-4):
        raise SetupError(f"the activation in {name} cannot be split over ranks: use --tp 1")
    return own
