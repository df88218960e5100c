"""Qwen2 and Qwen2.5: Llama with biases on queries, keys and values only, and a window on some layers."""

from cluster.errors import SetupError
from cluster.model.spec import unsupported
from workers.layers.attention import Attention, window_of
from workers.layers.context import BuildContext
from workers.layers.mlp import GatedMLP
from workers.models.llama import Llama


class Qwen2(Llama):
    def __init__(self, context: BuildContext) -> None:
        if chunking := getattr(context.spec.config, "dual_chunk_attention_config", None):
            # transformers would ignore it, so this is no reason to try that back end.
            raise SetupError(
                str(unsupported("dual_chunk_attention_config", chunking, "full and sliding attention"))
            )
        super().__init__(context)

    def build_attention(self, name: str, index: int) -> Attention:
        window = window_of(self.context.spec, index)
        return Attention(self.context, name, self.cos_sin, qkv_bias=True, window=window)

    def build_mlp(self, name: str) -> GatedMLP:
        return GatedMLP(self.context, name, self.config.hidden_act)
