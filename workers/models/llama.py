"""Llama. A family that differs only in its attention or MLP subclasses it and builds those its own way."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from workers.kernels.interface import AttentionMetadata
from workers.layers.attention import Attention
from workers.layers.context import BuildContext
from workers.layers.embedding import Embedding, OutputHead
from workers.layers.mlp import GatedMLP
from workers.layers.norm import RMSNorm
from workers.layers.rope import rope_table
from workers.layers.taps import NO_TAPS, Taps


@dataclass(frozen=True, slots=True)
class DecoderLayer:
    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: GatedMLP


class Llama:
    capturable = True
    _taps = NO_TAPS

    def __init__(self, context: BuildContext) -> None:
        self.context, self.config, self.hidden_size = context, context.spec.config, context.spec.hidden_size
        self.cos_sin = rope_table(context)
        # The largest tensors load first, so that their temporary copies do not add to the peak.
        self.embedding = Embedding(context, "model.embed_tokens")
        self.head = OutputHead(context, self.embedding if self.config.tie_word_embeddings else None)
        self.layers = [self.build_layer(f"model.layers.{i}", i) for i in range(context.spec.layers)]
        self.final_norm = self.build_norm("model.norm", context.spec.hidden_size)

    def build_layer(self, name: str, index: int) -> DecoderLayer:
        hidden_size = self.context.spec.hidden_size
        return DecoderLayer(
            attention_norm=self.build_norm(f"{name}.input_layernorm", hidden_size),
            attention=self.build_attention(f"{name}.self_attn", index),
            mlp_norm=self.build_norm(f"{name}.post_attention_layernorm", hidden_size),
            mlp=self.build_mlp(f"{name}.mlp"),
        )

    def build_norm(self, name: str, width: int) -> RMSNorm:
        return RMSNorm(self.context, name, width, self.config.rms_norm_eps)

    def build_attention(self, name: str, index: int) -> Attention:
        bias = self.config.attention_bias
        return Attention(self.context, name, self.cos_sin, qkv_bias=bias, output_bias=bias)

    def build_mlp(self, name: str) -> GatedMLP:
        return GatedMLP(self.context, name, self.config.hidden_act, bias=self.config.mlp_bias)

    def forward(
        self, token_ids: Tensor, metadata: AttentionMetadata, cache: Sequence[Tensor], rows: Tensor | None
    ) -> Tensor:
        select_rows = self.context.kernels.select_rows
        residual, update = self.embedding(token_ids), None  # [T, hidden]
        for index, layer in enumerate(self.layers):
            self._taps.keep(index, residual, update)
            qkv = layer.attention_norm.feed(layer.attention.qkv, residual, update)
            attended = layer.attention.attend(qkv, metadata, cache)
            if rows is not None and layer is self.layers[-1]:
                # All KV is written by now, so only the wanted rows need the rest of the last layer.
                attended, residual = select_rows(attended, rows), select_rows(residual, rows)
            update = layer.attention.project(attended)
            update = layer.mlp.project(layer.mlp_norm.feed(layer.mlp.gate_up, residual, update))
        return self.final_norm(residual, update)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)

    def tap(self, taps: Taps) -> None:
        self._taps = taps
