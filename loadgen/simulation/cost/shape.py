"""What the cost model knows of a model, read from its config alone.

Reading a shape imports transformers and torch. The shape itself holds only numbers, so a process that
unpickles one needs neither.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cluster.errors import SetupError
from cluster.model.cache_spec import ITEM_BYTES, CacheSpec, LayerCache
from cluster.model.json_files import read_json_object
from cluster.model.memory import ShardSize
from cluster.model.sharding import Shard
from cluster.model.spec import ModelSpec, spec_from_config
from loadgen.simulation.cost.formats import FORMATS, WeightFormat, read_formats

# A config that sets one of these keys has layers whose cost the model cannot work out.
UNMODELLED = {
    "latent attention (MLA)": ("kv_lora_rank", "q_lora_rank"),
    "recurrent layers": ("mamba_num_heads", "mamba_d_state", "state_size", "linear_conv_kernel_dim"),
    "chunked attention": ("attention_chunk_size",),
    "layers of different shapes": (
        "block_configs",
        "per_layer_config",
        "hybrid_layer_pattern",
        "global_head_dim",
        "first_k_dense_replace",
        "mlp_only_layers",
    ),
    "shared experts": ("n_shared_experts", "shared_expert_intermediate_size"),
}


@dataclass(frozen=True, slots=True)
class Experts:
    count: int
    per_token: int
    weights: WeightFormat | None  # if they are quantised


@dataclass(frozen=True, slots=True)
class ShardWeights:
    """How many parameters of each kind one rank holds."""

    dense: int  # in the matrices that every token is multiplied by
    experts: int
    head: int
    other: int  # the embedding unless it is the head, norms, biases and the experts' routers


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelShape:
    spec: ModelSpec  # It has no `config`. With experts, `mlp_size` is the width of one expert.
    dtype: str  # of activations, and of whatever is not quantised; "auto" is left to the device
    weights: WeightFormat | None  # of the dense matrices, if they are quantised
    fp8_kv: bool
    experts: Experts | None
    windows: tuple[int, ...]  # Each layer reads this many latest tokens, or all if 0.
    tied_head: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norms: bool
    unserved: tuple[str, ...]  # what Baton lacks to serve the model

    @property
    def caveat(self) -> str | None:
        """A sentence for the commands to print when Baton cannot serve what is simulated."""
        if not self.unserved:
            return None
        return f"Baton cannot yet serve {' or '.join(self.unserved)}, so these figures are a projection."

    def weights_of(self, shard: Shard) -> ShardWeights:
        spec, hidden = self.spec, self.spec.hidden_size
        queries, keys = len(shard.heads) * spec.head_dim, len(shard.kv_heads) * spec.head_dim
        mlp, table = 3 * hidden * len(shard.mlp), hidden * len(shard.vocab)
        experts = self.experts.count if self.experts else 0
        first = shard.rank == 0  # Only this rank adds the bias of a sum over ranks.
        small = (2 + experts) * hidden + self.head_norms * 2 * spec.head_dim
        small += self.qkv_bias * (queries + 2 * keys) + self.output_bias * first * hidden
        small += self.mlp_bias * (2 * len(shard.mlp) + first * hidden)
        return ShardWeights(
            dense=spec.layers * (2 * hidden * (queries + keys) + (0 if experts else mlp)),
            experts=spec.layers * experts * mlp,
            head=table,
            other=spec.layers * small + hidden + (0 if self.tied_head else table),
        )

    def size_of(self, shard: Shard, dtype: str) -> ShardSize:
        """What the loader would measure, for models that it cannot build too. The cache is in `dtype`."""
        counts, plain = self.weights_of(shard), FORMATS[dtype]
        weight_bytes = (counts.head + counts.other) * plain.item_bytes
        weight_bytes += counts.dense * (self.weights or plain).item_bytes
        weight_bytes += counts.experts * ((self.experts and self.experts.weights) or plain).item_bytes
        layers = tuple(LayerCache(self.spec.head_dim, dtype, window) for window in self.windows)
        cache = CacheSpec(layers, shard.kv_heads)
        return ShardSize(self.spec, shard, ITEM_BYTES[dtype], int(weight_bytes), cache)


def read_model_shape(
    folder: Path, quantization: str | None = None, kv_cache_dtype: str = "auto", dtype: str = "auto"
) -> ModelShape:
    config = read_json_object(folder / "config.json")
    return shape_from_config(config, dtype, *read_formats(folder, config, quantization, kv_cache_dtype))


def shape_from_config(
    given: Mapping[str, Any], dtype: str = "auto", quantized: str | None = None, fp8_kv: bool = False
) -> ModelShape:
    """`given` is the contents of config.json, and `quantized` is a key of `FORMATS`."""
    if dtype not in ("auto", *ITEM_BYTES):
        raise SetupError(f"--dtype must be one of auto, {', '.join(ITEM_BYTES)}, not {dtype!r}")
    text = given["text_config"] if isinstance(given.get("text_config"), dict) else given
    for feature, keys in UNMODELLED.items():
        if key := next((key for key in keys if text.get(key)), None):
            raise SetupError(f"the cost model does not cover {feature} ({key} in config.json)")
    spec = spec_from_config(text)
    config, family = spec.config, spec.config.model_type
    weights = FORMATS[quantized] if quantized else None

    def value(*keys: str) -> int:
        return next((found for key in keys if (found := getattr(config, key, None))), 0)

    experts = None
    if count := value("num_local_experts", "num_experts", "n_routed_experts"):
        per_token = value("num_experts_per_tok")
        if not 1 <= per_token <= count:
            raise SetupError(f"num_experts_per_tok in config.json must be from 1 to {count}, not {per_token}")
        experts = Experts(count, per_token, weights)
    unserved = {
        "mixtures of experts": experts,
        f"the {given.get('model_type')} family": not experts and not _has_family(given),
        f"{quantized} weights": quantized,
        "an FP8 KV cache": fp8_kv,
    }
    attention_bias = family != "mistral" and bool(value("attention_bias"))
    return ModelShape(
        spec=replace(spec, mlp_size=value("moe_intermediate_size") or spec.mlp_size, config=None),  # type: ignore[arg-type]
        dtype=dtype,
        weights=None if experts and quantized == "mxfp4" else weights,  # MXFP4 is used for experts alone.
        fp8_kv=fp8_kv,
        experts=experts,
        windows=_windows(spec),
        tied_head=bool(given.get("tie_word_embeddings", value("tie_word_embeddings"))),
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias and family != "qwen2",
        mlp_bias=family == "llama" and bool(value("mlp_bias")),
        head_norms=family.startswith("qwen3"),
        unserved=tuple(what for what, lacking in unserved.items() if lacking),
    )


def _windows(spec: ModelSpec) -> tuple[int, ...]:
    from workers.layers.attention import window_of  # It imports torch.

    if spec.config.model_type == "llama" or not getattr(spec.config, "sliding_window", None):
        if unknown := set(getattr(spec.config, "layer_types", None) or ()) - {"full_attention"}:
            raise SetupError(f"the cost model does not cover {min(unknown)} (layer_types in config.json)")
        return (0,) * spec.layers
    return tuple(window_of(spec, index) for index in range(spec.layers))


def _has_family(config: Mapping[str, Any]) -> bool:
    from workers.models.registry import FAMILIES  # It imports torch.

    return config.get("model_type") in FAMILIES
