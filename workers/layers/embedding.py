"""The token embedding and the output head. Each rank holds a run of the vocabulary."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.quantization import HEAD
from workers.kernels.interface import MixedPrecisionLinear
from workers.layers.context import BuildContext
from workers.layers.linear import Axis, Projection, bias_bytes, read_bias
from workers.layers.parallel import all_gather_columns, all_reduce
from workers.layers.weights import WeightSlice

TIED_SAMPLE_ROWS = 64


class Embedding:
    def __init__(
        self, context: BuildContext, name: str, width: int | None = None, vocab: Axis | None = None
    ) -> None:
        """`width` and `vocab` are the model's, unless they are given."""
        self.name, self.vocab = name, vocab or Axis(context.spec.vocab_size, context.shard.vocab)
        self._vocab, self._group = self.vocab.keep, context.group
        self.weight = context.parameter(
            f"{name}.weight", self.vocab.size, width or context.spec.hidden_size, keep=self._vocab
        )

    def __call__(self, token_ids: Tensor, look_up: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """`[T] -> [T, hidden]`, whole on every rank. `look_up` takes row numbers of `weight`."""
        look_up = look_up or partial(torch.index_select, self.weight, 0)
        if self._group is None:
            return look_up(token_ids)
        local = token_ids - self._vocab.start
        held = local.clamp(0, len(self._vocab) - 1)
        return all_reduce(look_up(held).masked_fill_((held != local).unsqueeze(-1), 0), self._group)


class OutputHead:
    def __init__(
        self, context: BuildContext, tied_to: Embedding | None, stored: Projection | None = None
    ) -> None:
        """`stored` describes a head that has a bias, or inputs of another width than the hidden states."""
        spec, self._group, self._vocab_size = context.spec, context.group, context.spec.vocab_size
        if spec.pooling:  # Such a model is never asked for logits, and its checkpoint may have no head.
            return
        outputs = Axis(spec.vocab_size, context.shard.vocab)
        head = replace(stored or Projection(HEAD, Axis.whole(spec.hidden_size), outputs), outputs=outputs)
        if tied_to is None:
            self._linear = context.linear(head)
            return
        _check_tied(context, f"{HEAD}.weight", tied_to)
        scheme = None if head.plain else spec.scheme_of(HEAD)
        if scheme and scheme.layout == "unquantized":  # The head is a quantised copy of the embedding.
            self._linear = context.linear(replace(head, tied_to=tied_to.name))
        else:
            context.weight_bytes += bias_bytes([head], context.reader.dtype)
            self._linear = context.tied_linear(tied_to.weight, read_bias([head], context.reader))

    def __call__(self, hidden: Tensor) -> Tensor:
        """`[R, hidden] -> [R, vocabulary]`, whole on every rank."""
        # bfloat16 would round a likely token's logit by up to a sixteenth.
        logits = self._linear(hidden.float() if isinstance(self._linear, MixedPrecisionLinear) else hidden)
        return all_gather_columns(logits, self._vocab_size, self._group)


def _check_tied(context: BuildContext, name: str, embedding: Embedding) -> None:
    """Some tied checkpoints store the head as well. If it differs, the config is wrong."""
    if name in context.reader.weights:
        shape = context.spec.vocab_size, embedding.weight.shape[1]
        sample = context.reader.read(WeightSlice(name, shape, context.shard.vocab[:TIED_SAMPLE_ROWS]))
        if not torch.equal(sample, embedding.weight[:TIED_SAMPLE_ROWS]):
            raise SetupError(f"config.json sets tie_word_embeddings, but {name} differs from the embedding")
