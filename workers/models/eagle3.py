"""An EAGLE-3 head: a few Llama or Qwen3 layers that predict tokens from their target's hidden states.

Its first layer reads a token's embedding beside the hidden state before that token. That state is a mix of
some of the target's layers, or for a proposed token the head's own last output.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.spec import ModelSpec
from workers.kernels.interface import AttentionMetadata
from workers.kernels.recording import recordable
from workers.layers.attention import Attention, window_of
from workers.layers.context import BuildContext
from workers.layers.embedding import Embedding, OutputHead
from workers.layers.linear import Axis, Projection
from workers.layers.mlp import GatedMLP
from workers.layers.rope import rope_table
from workers.layers.taps import Taps
from workers.models.interface import Decoder
from workers.models.llama import Llama


class Eagle3(Llama):
    def __init__(self, context: BuildContext, target: Decoder, target_spec: ModelSpec, rows: int) -> None:
        """`rows` is the most tokens in a step."""
        spec, reader = context.spec, context.reader
        assert spec.eagle3
        self.context, self.config, self.hidden_size = context, spec.config, spec.hidden_size
        self._eagle3, self.cos_sin, width = spec.eagle3, rope_table(context), spec.hidden_size
        self.embedding, is_meta = target.embedding, reader.device.type == "meta"
        is_stored = spec.eagle3.usually_embeds if is_meta else "embed_tokens.weight" in reader.weights
        if is_stored or width != target_spec.hidden_size:
            self.embedding = Embedding(context, "embed_tokens", vocab=target.embedding.vocab)
        self.head = OutputHead(context, None)
        first = "midlayer" if "midlayer.hidden_norm.weight" in reader.weights else "layers.0"
        self.layers = [self.build_layer(f"layers.{i}" if i else first, i) for i in range(spec.layers)]
        self._hidden_norm = self.build_norm(f"{first}.hidden_norm", width)
        self.final_norm = self.build_norm("norm", width)

        taps, tap_width = len(spec.eagle3.taps), target_spec.hidden_size
        self._fc = context.linear(Projection("fc", Axis.whole(taps * tap_width), Axis.whole(width)))
        self._fc_norms = [
            self.build_norm(f"fc_norm.{i}", tap_width) for i in range(taps) if spec.eagle3.fc_norm
        ]
        if spec.eagle3.norm_before_fc:
            self._fc_norms = [self.build_norm("input_norm", taps * tap_width)]
        self._target_ids, self._vocab_size = self._read_target_ids(target_spec), target_spec.vocab_size
        zeros = partial(torch.zeros, dtype=reader.dtype, device=reader.device)
        self.inputs = zeros(rows, width)  # The hidden state before each token of the next pass.
        self._tapped = zeros(rows, taps, tap_width)
        target.tap(Taps(spec.eagle3.taps, self._tapped))

    def build_attention(self, name: str, index: int) -> Attention:
        spec, bias, is_qwen3 = (
            self.context.spec,
            self.config.attention_bias,
            self.config.model_type == "qwen3",
        )
        norms = [self.build_norm(f"{name}.{x}_norm", spec.head_dim) for x in "qk" if is_qwen3]
        return Attention(
            self.context,
            name,
            self.cos_sin,
            qkv_bias=bias,
            output_bias=bias,
            window=window_of(spec, index) if getattr(self.config, "layer_types", None) else 0,
            qk_norms=(norms[0], norms[1]) if norms else None,
            input_width=spec.hidden_size * (1 if index else 2),
        )

    def build_mlp(self, name: str) -> GatedMLP:
        return GatedMLP(
            self.context, name, self.config.hidden_act, bias=getattr(self.config, "mlp_bias", False)
        )

    def read_target(self, tokens: int) -> None:
        """Fills `inputs` from the step that the target has just run."""
        states = self._tapped[:tokens].flatten(1)
        if norms := self._fc_norms:
            parts = zip(norms, states.chunk(len(norms), 1), strict=True)
            states = torch.cat([norm(part.contiguous(), None) for norm, part in parts], 1)
        self.inputs[:tokens] = self._fc(states)

    def forward(
        self, token_ids: Tensor, metadata: AttentionMetadata, cache: Sequence[Tensor], rows: Tensor | None
    ) -> Tensor:
        return _forward(token_ids, metadata, rows, self, cache)

    def hidden_states(
        self, token_ids: Tensor, metadata: AttentionMetadata, cache: Sequence[Tensor]
    ) -> Tensor:
        residual, update = self.inputs[: len(token_ids)].clone(), None
        for layer in self.layers:
            if update is None:
                normed = self._hidden_norm(residual, None)
                embedded = layer.attention_norm(self.embedding(token_ids), None)
                qkv = layer.attention.qkv(torch.cat([embedded, normed], 1))
                residual = normed if self._eagle3.norm_before_residual else residual
            else:
                qkv = layer.attention_norm.feed(layer.attention.qkv, residual, update)
            update = layer.attention.project(layer.attention.attend(qkv, metadata, cache))
            update = layer.mlp.project(layer.mlp_norm.feed(layer.mlp.gate_up, residual, update))
        assert update is not None
        return self.final_norm(residual, update) if self._eagle3.norm_output else residual + update

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the target's vocabulary, of which the head knows only the commonest tokens."""
        own = self.head(hidden if self._eagle3.norm_output else self.final_norm(hidden, None))
        if self._target_ids is None:
            return own
        return own.new_full((len(own), self._vocab_size), -math.inf).index_copy_(1, self._target_ids, own)

    def _read_target_ids(self, target: ModelSpec) -> Tensor | None:
        """`d2t` holds how much higher each of the head's tokens is in the target's vocabulary."""
        size, reader = self.context.spec.vocab_size, self.context.reader
        if size == target.vocab_size or reader.device.type == "meta":
            return None
        offsets = reader.weights.whole("d2t").long()
        ids = torch.arange(len(offsets)) + offsets
        if ids.shape != (size,) or ids.min() < 0 or ids.max() >= target.vocab_size:
            raise SetupError(
                "its d2t does not map into the model's vocabulary, so it is another model's head"
            )
        return ids.to(reader.device)


@recordable
def _forward(
    token_ids: Tensor, metadata: AttentionMetadata, rows: Tensor | None, head: Eagle3, cache: Sequence[Tensor]
) -> Tensor:
    """One operation to a recording, because it cuts `inputs` to the step's size."""
    hidden = head.hidden_states(token_ids, metadata, cache)
    return hidden if rows is None else hidden.index_select(0, rows)
