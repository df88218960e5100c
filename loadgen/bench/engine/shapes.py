"""The shapes of the models that are timed. Their weights are always random."""

from dataclasses import dataclass

from cluster.model.spec import ModelSpec, spec_from_config


@dataclass(frozen=True, slots=True)
class Shape:
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    mlp: int
    vocab: int
    tp: int = 1

    @property
    def config(self) -> dict[str, object]:
        """The config.json of a Llama 3.1 of this shape."""
        return {
            "model_type": "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "intermediate_size": self.mlp,
            "vocab_size": self.vocab,
            "max_position_embeddings": 131_072,
            "rms_norm_eps": 1e-5,
            "rope_parameters": {
                "rope_type": "llama3",
                "rope_theta": 500_000.0,
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 8192,
            },
        }

    @property
    def spec(self) -> ModelSpec:
        return spec_from_config(self.config)


SHAPES = {
    "8b": Shape(32, 4096, 32, 8, 14_336, 128_256),
    "70b-tp2": Shape(80, 8192, 64, 8, 28_672, 128_256, tp=2),
}
# Without a GPU this shape stands in for the others. It is small enough for Triton's interpreter.
TINY = Shape(2, 64, 4, 2, 96, 301)
DEFAULT_MODEL_SHAPE = Shape(30, 576, 9, 3, 1536, 49_152)  # SmolLM2-135M
