"""One rank of a BERT-like encoder.

transformers' code computes the embeddings and a reranker's head. The layers between are replaced whole, so
that they take a ragged batch and a CPU replays them as one segment.
"""

from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    MODEL_MAPPING_NAMES,
)

from cluster.model.pooling import ROBERTA_TYPES
from workers.kernels.interface import AttentionMetadata
from workers.kernels.recording import recordable
from workers.layers.context import BuildContext
from workers.layers.linear import Axis, Projection
from workers.layers.parallel import all_reduce
from workers.models.generic import modules, skeleton
from workers.models.generic.builder import Builder
from workers.models.generic.names import StoredNames
from workers.models.generic.skeleton import Foreign
from workers.models.generic.survey import Survey

CLASS_NAMES: Foreign = {
    "embed": MODEL_MAPPING_NAMES,
    "rerank": MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}


class TransformersEncoder:
    capturable = False

    def __init__(self, context: BuildContext) -> None:
        spec, reader = context.spec, context.reader
        assert spec.pooling
        kind = CLASS_NAMES[spec.pooling.task][spec.config.model_type]
        self._model = cast(Foreign, skeleton.build(spec.config, reader.dtype, reader.device, kind))
        self._body, self.hidden_size = self._model.base_model, spec.hidden_size
        self._pad_id = spec.config.pad_token_id if spec.config.model_type in ROBERTA_TYPES else None
        names = {module: name for name, module in self._model.named_modules()}
        stored = StoredNames(self._model, reader.weights)
        builder = Builder(context=context, survey=Survey(), names=stored, blocks={}, splits_all=False)

        def load(part: nn.Module, *, in_float32: bool = False) -> None:
            for module in part.modules():
                for name, like in list(module.named_parameters(names[module], recurse=False)):
                    tensor = modules.load_tensor(builder, name, like, in_float32=in_float32)
                    skeleton.set_tensor(module, name.rpartition(".")[2], tensor)

        words = self._body.embeddings.word_embeddings
        modules.swap_embedding(builder, names[words], words)
        for part in self._body.embeddings.children():
            if part is not words:
                load(part)
        for layer in self._body.encoder.layer:
            load(layer.attention.output.LayerNorm)
            load(layer.output.LayerNorm)
        self._layers = [EncoderLayer(builder, names[layer], layer) for layer in self._body.encoder.layer]
        if spec.pooling.task == "rerank":
            for part in filter(None, (self._body.pooler, self._model.classifier)):
                load(part, in_float32=True)

    def forward(
        self, token_ids: Tensor, metadata: AttentionMetadata, cache: Sequence[Tensor], rows: Tensor | None
    ) -> Tensor:
        hidden = residual = _embed(token_ids, metadata, self._embeddings)
        for layer in self._layers:
            hidden = layer(hidden, residual, metadata, rows if layer is self._layers[-1] else None)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """A reranker's scores `[S, 1]`, from the hidden state of each sequence's first token."""
        firsts, pooler = hidden.float().unsqueeze(1), self._body.pooler
        return self._model.classifier(pooler(firsts) if pooler else firsts)

    def _embeddings(self, token_ids: Tensor, metadata: AttentionMetadata) -> Tensor:
        positions = metadata.positions.long()
        if self._pad_id is not None:  # RoBERTa does not count a padding token, which a text may spell.
            counted = token_ids != self._pad_id
            before = counted.cumsum(0) - counted.long()
            firsts = torch.arange(len(positions), device=positions.device) - positions
            positions = (before - before[firsts] + 1) * counted + self._pad_id
        types = torch.zeros_like(token_ids) if metadata.token_types is None else metadata.token_types
        embed = self._body.embeddings
        return embed(input_ids=token_ids[None], token_type_ids=types[None], position_ids=positions[None])[0]


class EncoderLayer:
    """Each rank holds some heads and part of the MLP. A norm follows each block, and not the reverse."""

    def __init__(self, builder: Builder, name: str, layer: Foreign) -> None:
        context = builder.context
        spec, shard, kernels = context.spec, context.shard, context.kernels
        hidden, inner = Axis.whole(spec.hidden_size), Axis(spec.mlp_size, shard.mlp)
        heads = Axis.of_heads(spec.heads, shard.heads, spec.head_dim)

        def projection(part: str, inputs: Axis, outputs: Axis) -> Projection:
            return builder.projection(builder.names.module(f"{name}.{part}"), inputs, outputs, bias=True)

        self._kernels, self._group, self._heads = kernels, context.group, len(shard.heads)
        qkv = [projection(f"attention.self.{part}", hidden, heads) for part in ("query", "key", "value")]
        self._qkv = context.linear(*qkv)
        self._output = context.linear(projection("attention.output.dense", heads, hidden))
        up = context.linear(projection("intermediate.dense", hidden, inner))
        activation = recordable(layer.intermediate.intermediate_act_fn.forward)
        self._up = kernels.with_gelu(up) if spec.config.hidden_act == "gelu" else lambda x: activation(up(x))
        self._down = context.linear(projection("output.dense", inner, hidden))
        self._attention_norm, self._mlp_norm = (
            (norm.weight.data, norm.bias.data, norm.eps)
            for norm in (layer.attention.output.LayerNorm, layer.output.LayerNorm)
        )

    def __call__(
        self, hidden: Tensor, residual: Tensor, metadata: AttentionMetadata, rows: Tensor | None
    ) -> Tensor:
        """`residual` equals `hidden`, and is kept so. With `rows`, only those go on after attention."""
        kernels = self._kernels
        attended = kernels.encoder_attention(self._qkv(hidden), self._heads, metadata)
        if rows is not None:
            attended, residual = kernels.select_rows(attended, rows), kernels.select_rows(residual, rows)
        update = all_reduce(self._output(attended), self._group)
        hidden = kernels.add_layer_norm(residual, update, *self._attention_norm)
        update = all_reduce(self._down(self._up(hidden)), self._group)
        return kernels.add_layer_norm(residual, update, *self._mlp_norm)


@recordable
def _embed(token_ids: Tensor, metadata: AttentionMetadata, run: Callable[..., Tensor]) -> Tensor:
    """One operation to a recording, since transformers' code needs real tensors."""
    return run(token_ids, metadata)
