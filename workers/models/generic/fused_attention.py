"""A whole attention module of the Llama kind as four kernels, instead of some twenty calls of torch.

Most families have this kind. The model's own code still computes the rotary angles.
"""

from dataclasses import replace

import torch
from torch import Tensor, nn

from workers.kernels.interface import AttentionMetadata, HeadNorm
from workers.layers.attention import PagedAttention
from workers.layers.parallel import all_reduce
from workers.models.generic.builder import Builder
from workers.models.generic.modules import projection_of
from workers.models.generic.skeleton import Foreign
from workers.models.generic.survey import AttentionCall

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
NORMS = ("q_norm", "k_norm")


def is_fusable(builder: Builder, name: str, module: Foreign) -> bool:
    """Whether it looks like that kind. Only the trial can tell that it is."""
    parts = {part for part, _ in module.named_children()}
    if parts not in ({*PROJECTIONS}, {*PROJECTIONS, *NORMS}):
        return False
    calls = [call for call in builder.survey.attention if call.module == name]
    if len(calls) != 1 or any(type(getattr(module, part)) is not nn.Linear for part in PROJECTIONS):
        return False
    if parts > {*PROJECTIONS}:
        epsilons = {builder.survey.rms_norms.get(f"{name}.{norm}") for norm in NORMS}
        if None in epsilons or len(epsilons) > 1 or len(module.q_norm.weight) != calls[0].key_dim:
            return False
    *qkv, _ = (projection_of(builder, f"{name}.{part}", getattr(module, part)) for part in PROJECTIONS)
    formats = {(each.bias, None if each.plain else builder.context.spec.scheme_of(each.name)) for each in qkv}
    is_own = f"{name}.o_proj" in builder.blocks or builder.context.shard.size == 1
    return is_own and len(formats) == 1 and calls[0].key_dim == calls[0].value_dim


class FusedAttention:
    """Its call replaces the module's `forward`. The module's norms have been loaded."""

    def __init__(self, builder: Builder, call: AttentionCall, module: Foreign, paged: PagedAttention) -> None:
        *qkv, output = (projection_of(builder, f"{call.module}.{x}", getattr(module, x)) for x in PROJECTIONS)
        self._qkv, self._output = builder.context.linear(*qkv), builder.context.linear(output)
        self._paged, self._step, self._group, self._norm = paged, builder.step, builder.context.group, None
        if eps := builder.survey.rms_norms.get(f"{call.module}.q_norm"):
            dtype = builder.context.reader.dtype
            self._norm = HeadNorm(
                module.q_norm.weight.data.to(dtype), module.k_norm.weight.data.to(dtype), eps
            )

    def __call__(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *_: object, **__: object
    ) -> tuple[Tensor, None]:
        cos, sin = position_embeddings
        if (known := self._step.rotations.get(id(cos))) is None:  # Keeping `cos` there keeps its id unique.
            known = self._step.rotations[id(cos)] = (cos, *_by_row(cos, sin, self._step.metadata))
        cos_sin, metadata = known[1:]
        qkv = self._qkv(hidden_states.flatten(0, 1).contiguous())
        attended = self._paged.rotated(qkv, cos_sin, self._norm, metadata, self._step.cache)
        return all_reduce(self._output(attended), self._group).unsqueeze(1), None


def _by_row(cos: Tensor, sin: Tensor, metadata: AttentionMetadata) -> tuple[Tensor, AttentionMetadata]:
    """The step's angles as a table with a row for each token, and metadata whose positions are those rows."""
    half = cos.shape[2] // 2
    table = torch.cat([cos[:, 0, :half], sin[:, 0, :half]], dim=1).float()
    rows = torch.arange(len(table), dtype=torch.int32, device=table.device)
    sparse = tuple(replace(pool, positions=rows) for pool in metadata.sparse)
    return table, replace(metadata, positions=rows, sparse=sparse)
