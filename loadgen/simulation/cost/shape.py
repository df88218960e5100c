"""What the cost model knows of a model, read from its config alone.

Reading a shape or sizing its ranks imports transformers and torch. The shape holds only plain data and keeps
the sizes that it has measured, so a process that unpickles one needs neither.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.cache_spec import ITEM_BYTES, CacheSpec, LayerCache
from cluster.model.memory import ShardSize
from cluster.model.quantization import HEAD, WeightScheme
from cluster.model.sharding import Shard, shards_of
from cluster.model.spec import ModelSpec, read_model_config, spec_from_config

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


@dataclass(frozen=True, slots=True)
class Matrices:
    """The weights of one kind that a rank multiplies by."""

    count: int
    bytes: float
    product: str  # the type that the device multiplies in


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelShape:
    spec: ModelSpec  # It has no `config`. With experts, `mlp_size` is the width of one expert.
    dtype: str  # of activations, and of whatever is not quantised; "auto" is left to the device
    experts: Experts | None
    unserved: tuple[str, ...]  # what Baton lacks to serve the model
    config: Mapping[str, Any]  # the contents of config.json
    _sizes: dict[tuple[int, str], list[ShardSize]] = field(default_factory=dict, compare=False)

    @property
    def caveat(self) -> str | None:
        """A sentence for the commands to print when Baton cannot serve what is simulated."""
        if not self.unserved:
            return None
        return f"Baton cannot yet serve {' or '.join(self.unserved)}, so these figures are a projection."

    def matrices_of(self, shard: Shard, dtype: str) -> tuple[Matrices, Matrices, Matrices]:
        """Those that every token is multiplied by, the experts, and the head."""
        spec, hidden = self.spec, self.spec.hidden_size
        attention = 2 * spec.layers * hidden * (len(shard.heads) + len(shard.kv_heads)) * spec.head_dim
        mlp = 3 * spec.layers * hidden * len(shard.mlp)
        # A middle layer stands for all, since the first and the last may be left unquantised.
        layer = f"model.layers.{spec.layers // 2}"
        dense = (attention, "self_attn.q_proj") if self.experts else (attention + mlp, "mlp.up_proj")
        experts = self.experts.count * mlp if self.experts else 0
        return (
            _matrices(dense[0], hidden, spec.scheme_of(f"{layer}.{dense[1]}"), dtype),
            _matrices(experts, hidden, spec.scheme_of(f"{layer}.mlp.experts.0.up_proj"), dtype),
            _matrices(hidden * len(shard.vocab), hidden, spec.scheme_of(HEAD), dtype),
        )

    def ranks(self, tp: int, dtype: str) -> list[ShardSize]:
        if (tp, dtype) not in self._sizes:
            self._sizes[tp, dtype] = [replace(size, spec=self.spec) for size in self._measure(tp, dtype)]
        return self._sizes[tp, dtype]

    def _measure(self, tp: int, dtype: str) -> list[ShardSize]:
        from workers.models.loader import size_worker  # It imports torch.

        spec = replace(self.spec, config=spec_from_config(_text_config(self.config)).config)
        if _has_family(self.config):
            return size_worker(spec, tp, dtype)
        return [self._estimate(spec, shard, dtype) for shard in shards_of(spec, tp)]

    def _estimate(self, spec: ModelSpec, shard: Shard, dtype: str) -> ShardSize:
        """A family that Baton cannot build is taken to be a Llama, with or without experts."""
        from workers.layers.attention import window_of  # It imports torch.

        tied = self.config.get("tie_word_embeddings", getattr(spec.config, "tie_word_embeddings", False))
        norms_and_routers = spec.layers * (2 + (self.experts.count if self.experts else 0)) + 1
        vectors = norms_and_routers + (0 if tied else len(shard.vocab))
        weight_bytes = vectors * spec.hidden_size * ITEM_BYTES[dtype]
        weight_bytes += int(sum(matrices.bytes for matrices in self.matrices_of(shard, dtype)))
        kv_dtype = "float8_e4m3fn" if spec.kv_cache_dtype == "fp8" else dtype
        slides = getattr(spec.config, "sliding_window", None)
        windows = [window_of(spec, index) if slides else 0 for index in range(spec.layers)]
        cache = CacheSpec(
            tuple(LayerCache(spec.head_dim, kv_dtype, each) for each in windows), shard.kv_heads
        )
        return ShardSize(spec, shard, ITEM_BYTES[dtype], weight_bytes, cache)


def read_model_shape(folder: Path, settings: Settings, *, on_gpu: bool = True) -> ModelShape:
    types = settings.dtype, settings.quantization, settings.kv_cache_dtype
    return shape_from_config(read_model_config(folder), *types, on_gpu=on_gpu)


def shape_from_config(
    given: Mapping[str, Any],
    dtype: str = "auto",
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    *,
    on_gpu: bool = True,
) -> ModelShape:
    """`given` is the contents of config.json, and the types are the settings of those names."""
    text = _text_config(given)
    for feature, keys in UNMODELLED.items():
        if key := next((key for key in keys if text.get(key)), None):
            raise SetupError(f"the cost model does not cover {feature} ({key} in config.json)")
    spec = spec_from_config(text, quantization, kv_cache_dtype, on_gpu=on_gpu)
    config = spec.config
    if unknown := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise SetupError(f"the cost model does not cover {min(unknown)} (layer_types in config.json)")

    def value(*keys: str) -> int:
        return next((found for key in keys if (found := getattr(config, key, None))), 0)

    experts = None
    if count := value("num_local_experts", "num_experts", "n_routed_experts"):
        per_token = value("num_experts_per_tok")
        if not 1 <= per_token <= count:
            raise SetupError(f"num_experts_per_tok in config.json must be from 1 to {count}, not {per_token}")
        experts = Experts(count, per_token)
    unserved = (
        experts and "mixtures of experts",
        not experts and not _has_family(given) and f"the {given.get('model_type')} family",
        spec.quantization and spec.quantization.unserved,
    )
    return ModelShape(
        spec=replace(spec, mlp_size=value("moe_intermediate_size") or spec.mlp_size, config=None),  # type: ignore[arg-type]
        dtype=dtype,
        experts=experts,
        unserved=tuple(what for what in unserved if what),
        config=given,
    )


def _matrices(count: int, width: int, scheme: WeightScheme | None, dtype: str) -> Matrices:
    if not scheme:
        return Matrices(count, count * ITEM_BYTES[dtype], dtype)
    product = scheme.code if scheme.bits == 8 and scheme.quantized_inputs else dtype
    return Matrices(count, count * scheme.weight_bytes(1, range(width)) / width, product)


def _text_config(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal model nests its decoder's config, but declares its quantisation at the top."""
    if not isinstance(given.get("text_config"), dict):
        return given
    return {"quantization_config": given.get("quantization_config"), **given["text_config"]}


def _has_family(config: Mapping[str, Any]) -> bool:
    from workers.models.registry import FAMILIES  # It imports torch.

    return config.get("model_type") in FAMILIES
