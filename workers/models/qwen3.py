"""Qwen3: Qwen2 with an RMSNorm on each query and key head, and attention biases only if its config asks."""

from workers.layers.attention import Attention, window_of
from workers.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    def build_attention(self, name: str, index: int) -> Attention:
        spec, bias = self.context.spec, self.config.attention_bias
        query_norm, key_norm = (self.build_norm(f"{name}.{x}_norm", spec.head_dim) for x in "qk")
        return Attention(
            self.context,
            name,
            self.cos_sin,
            qkv_bias=bias,
            output_bias=bias,
            window=window_of(spec, index),
            qk_norms=(query_norm, key_norm),
        )
