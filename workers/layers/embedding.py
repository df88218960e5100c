"""The token embedding and the output head. Each rank holds a run of the vocabulary."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.sharding import vocab_width
from workers.kernels.interface import MixedPrecisionLinear
from workers.layers.context import BuildContext
from workers.layers.linear import Axis, Projection
from workers.layers.parallel import all_gather_columns, all_reduce
from workers.layers.weights import WeightSlice

TIED_SAMPLE_ROWS = 64


class Embedding:
    def __init__(self, context: BuildContext, name: str) -> None:
        spec, self._vocab, self._group = context.spec, context.shard.vocab, context.group
        self.name = name
        self.weight = context.parameter(f"{name}.weight", spec.vocab_size, spec.hidden_size, keep=self._vocab)

    def __call__(self, token_ids: Tensor) -> Tensor:
        """`[T] -> [T, hidden]`, whole on every rank."""
        if self._group is None:
            return torch.index_select(self.weight, 0, token_ids)
        local = token_ids - self._vocab.start
        held = local.clamp(0, len(self._vocab) - 1)
        rows = torch.index_select(self.weight, 0, held)
        return all_reduce(rows.masked_fill_((held != local).unsqueeze(1), 0), self._group)


class OutputHead:
    def __init__(self, context: BuildContext, name: str, tied_to: Embedding | None) -> None:
        spec, shard = context.spec, context.shard
        self._group, self._vocab_size, self._width = (
            context.group,
            spec.vocab_size,
            vocab_width(spec, shard.size),
        )
        head = Projection(name, Axis.whole(spec.hidden_size), Axis(spec.vocab_size, shard.vocab))
        if tied_to is None:
            self._linear = context.linear(head)
            return
        _check_tied(context, f"{name}.weight", tied_to)
        scheme = spec.scheme_of(name)
        if scheme and scheme.layout == "unquantized":  # The head is a quantised copy of the embedding.
            self._linear = context.linear(replace(head, tied_to=tied_to.name))
        else:
            self._linear = context.kernels.linear(tied_to.weight, None)

    def __call__(self, hidden: Tensor) -> Tensor:
        """`[R, hidden] -> [R, vocabulary]`, whole on every rank."""
        # bfloat16 would round a likely token's logit by up to a sixteenth.
        logits = self._linear(hidden.float() if isinstance(self._linear, MixedPrecisionLinear) else hidden)
        if self._group is None:
            return logits
        if logits.shape[1] < self._width:
            logits = F.pad(logits, (0, self._width - logits.shape[1]))
        return all_gather_columns(logits, self._group)[:, : self._vocab_size]


def _check_tied(context: BuildContext, name: str, embedding: Embedding) -> None:
    """Some tied checkpoints store the head as well. If it differs, the config is wrong."""
    if name in context.reader.weights:
        shape = context.spec.vocab_size, context.spec.hidden_size
        sample = context.reader.read(WeightSlice(name, shape, context.shard.vocab[:TIED_SAMPLE_ROWS]))
        if not torch.equal(sample, embedding.weight[:TIED_SAMPLE_ROWS]):
            raise SetupError(f"config.json sets tie_word_embeddings, but {name} differs from the embedding")
