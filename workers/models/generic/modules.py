"""Baton's linear layers, MLP, norm, embedding and head, in the place of transformers'.

A swap replaces a module's `forward`, so that the model's code may still read its attributes. A linear layer's
weight stays on the meta device, where it gives its type and shape but cannot be used by mistake.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cluster.model.quantization import HEAD
from workers.layers.embedding import Embedding, OutputHead
from workers.layers.linear import Axis, Projection
from workers.layers.parallel import all_gather_columns, all_reduce
from workers.models.generic import skeleton
from workers.models.generic.builder import Builder
from workers.models.generic.skeleton import Foreign

GATED_MLP_PARTS = {"gate_proj", "up_proj", "down_proj"}


def projection_of(builder: Builder, name: str, linear: nn.Linear | Conv1D) -> Projection:
    """The part of the layer that this rank holds if it is in a block, and otherwise all of it."""
    stored, (inputs, outputs) = builder.names.module(name), skeleton.widths(linear)
    if isinstance(linear, Conv1D):
        builder.names.transpose(stored)
    axes = builder.blocks.get(name) or (Axis.whole(inputs), Axis.whole(outputs))
    return builder.projection(stored, *axes, linear.bias is not None)


def swap_linear(builder: Builder, name: str, linear: Foreign) -> None:
    """Outside a block, each rank computes some of the outputs, which are then gathered."""
    context, projection = builder.context, projection_of(builder, name, linear)
    shard, group, outputs = context.shard, context.group, projection.outputs.size
    width = -(-outputs // shard.size)
    gathers = builder.splits_all and name not in builder.blocks and not builder.is_small(outputs)
    if gathers and shard.size > 1 and width * (shard.size - 1) < outputs:
        keep = range(outputs)[shard.rank * width :][:width]
        part = context.linear(
            builder.projection(projection.name, projection.inputs, Axis(outputs, keep), projection.bias)
        )
        linear.forward = _by_rows(lambda x: all_gather_columns(part(x), outputs, group).contiguous())
    elif len(projection.inputs.keep) < projection.inputs.size:
        part = context.linear(projection)
        linear.forward = _by_rows(lambda x: all_reduce(part(x), group))
    else:
        linear.forward = _by_rows(context.linear(projection))


def is_gated_mlp(module: nn.Module) -> bool:
    """Whether it looks like `down(silu(gate(x)) * up(x))`. Only the trial can tell that it is."""
    linears = {name for name, child in module.named_children() if type(child) is nn.Linear}
    others = [type(child).__name__ for name, child in module.named_children() if name not in linears]
    plain = linears == GATED_MLP_PARTS and not any(skeleton.stored_tensors(module))
    return plain and others in (["SiLU"], ["SiLUActivation"])


def swap_gated_mlp(builder: Builder, name: str, mlp: nn.Module) -> None:
    context = builder.context
    gate, up, last = (
        projection_of(builder, f"{name}.{x}_proj", getattr(mlp, f"{x}_proj")) for x in ("gate", "up", "down")
    )
    gate_up, down = context.linear(gate, up, gated=True), context.linear(last)
    group = context.group if len(last.inputs.keep) < last.inputs.size else None
    mlp.forward = _by_rows(lambda x: all_reduce(down(gate_up(x)), group))


def swap_rms_norm(builder: Builder, name: str, norm: nn.Module) -> None:
    """Its weight has been loaded."""
    weight, eps, run = (
        norm.get_parameter("weight").data,
        builder.survey.rms_norms[name],
        builder.context.kernels.add_rms_norm,
    )
    own = norm.forward

    def forward(x: Tensor) -> Tensor:
        if x.dtype != weight.dtype or x.shape[-1] != len(weight):
            return own(x)
        return run(x.reshape(-1, len(weight)).contiguous(), None, weight, eps).view(x.shape)

    norm.forward = forward


def swap_embedding(builder: Builder, name: str, module: nn.Embedding) -> Embedding:
    """The module's own `forward` still looks rows up, since some families scale them."""
    embedding = Embedding(builder.context, builder.names.module(name), module.embedding_dim)
    module.weight, module.padding_idx = nn.Parameter(embedding.weight, requires_grad=False), None
    module.forward = partial(embedding, look_up=module.forward)  # type: ignore[method-assign]
    return embedding


def swap_head(builder: Builder, name: str, linear: Foreign, tied_to: Embedding | None) -> None:
    builder.names.alias(HEAD, name)
    inputs, outputs = map(Axis.whole, skeleton.widths(linear))
    head = OutputHead(
        builder.context, tied_to, builder.projection(HEAD, inputs, outputs, linear.bias is not None)
    )
    linear.forward = _by_rows(head)


def _by_rows(layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Baton's layers take contiguous rows, and transformers' take any leading dimensions."""

    def forward(x: Tensor) -> Tensor:
        *leading, width = x.shape
        out = layer(x.reshape(-1, width).contiguous())
        return out.view(*leading, out.shape[1])

    return forward


def load_tensor(builder: Builder, name: str, like: Tensor, *, in_float32: bool) -> Tensor:
    """A tensor that the model's own code uses. Every rank has all of it."""
    context, stored = builder.context, builder.names.tensor(name)
    if like.is_floating_point():
        dtype = torch.float32 if in_float32 else like.dtype
        if like.dim():
            return context.parameter(stored, *like.shape, dtype=dtype)
        builder.names.flatten(stored)
        return context.parameter(stored, 1, dtype=dtype)[0]
    context.weight_bytes += like.nbytes
    weights = context.reader.weights
    found = weights.whole(stored) if builder.names.has_checkpoint else torch.zeros_like(like, device="cpu")
    return found.to(context.reader.device, like.dtype)
