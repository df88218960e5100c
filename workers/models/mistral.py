"""Mistral: Llama with a sliding window and no biases."""

from workers.layers.attention import Attention, window_of
from workers.layers.mlp import GatedMLP
from workers.models.llama import Llama


class Mistral(Llama):
    def build_attention(self, name: str, index: int) -> Attention:
        return Attention(self.context, name, self.cos_sin, window=window_of(self.context.spec, index))

    def build_mlp(self, name: str) -> GatedMLP:
        return GatedMLP(self.context, name, self.config.hidden_act)
