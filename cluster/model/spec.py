"""A model's shape and mathematics, read from its Hugging Face config files."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from cluster.errors import SetupError

Config = Mapping[str, object]

# What transformers assumes for a key that config.json leaves out.
_SHARED_DEFAULTS: Config = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}
_QWEN_DEFAULTS: Config = {
    "vocab_size": 151_936,
    "intermediate_size": 22_016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_DEFAULTS: Mapping[str, Config] = {
    "llama": {
        "vocab_size": 32_000,
        "intermediate_size": 11_008,
        "max_position_embeddings": 2048,
        "eos_token_id": 2,
    },
    "mistral": {
        "vocab_size": 32_000,
        "intermediate_size": 14_336,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "eos_token_id": 2,
    },
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": {**_QWEN_DEFAULTS, "head_dim": 128},
}
_REFUSED_KEYS = {
    "quantization_config": "unquantized weights",
    "per_layer_config": "layers of one shape",
    "dual_chunk_attention_config": "full and sliding attention",
}
_SAMPLING_RANGES: Mapping[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("a number of at least 0", lambda value: 0 <= value < math.inf),
    "top_p": ("above 0 and at most 1", lambda value: 0 < value <= 1),
    "top_k": ("an integer of at least -1", lambda value: isinstance(value, int) and value >= -1),
    "min_p": ("from 0 to 1", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("a number above 0", lambda value: 0 < value < math.inf),
}


@dataclass(frozen=True, slots=True)
class Rope:
    kind: str = "default"  # or "linear", "llama3"
    theta: float = 10_000.0
    factor: float = 1.0
    # These three are llama3's alone.
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_positions: int = 8192


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    architecture: str
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    vocab_size: int
    max_positions: int
    eos_ids: frozenset[int]
    norm_eps: float
    rope: Rope
    windows: tuple[int, ...]  # how many tokens each layer looks back over; 0 is all
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    head_norm: bool  # RMSNorm on each query and key head
    tied: bool  # the embedding is also the output head


@dataclass(frozen=True, slots=True)
class SamplingDefaults:
    """For fields that a request leaves out. What the model does not set either is as in OpenAI's API."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0


def read_model_spec(folder: Path) -> ModelSpec:
    return spec_from_config(read_json_object(folder / "config.json"), _read_generation_config(folder))


def read_sampling_defaults(folder: Path) -> SamplingDefaults:
    """From generation_config.json. Only an explicit `"do_sample": false` makes the default greedy."""
    config = _read_generation_config(folder)
    given = {key: config[key] for key in _SAMPLING_RANGES if config.get(key) is not None}
    defaults: dict = {}
    for key, value in given.items():
        wording, holds = _SAMPLING_RANGES[key]
        if isinstance(value, bool) or not isinstance(value, int | float) or not holds(value):
            raise SetupError(f"{key} in generation_config.json must be {wording}, not {value!r}")
        defaults[key] = max(int(value), 0) if key == "top_k" else float(value)
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return SamplingDefaults(**defaults)


def _read_generation_config(folder: Path) -> Config:
    path = folder / "generation_config.json"
    return read_json_object(path) if path.exists() else {}


def read_json_object(path: Path) -> Config:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise SetupError(f"{path} must hold a JSON object")
    return content


def spec_from_config(config: Config, generation_config: Config | None = None) -> ModelSpec:
    """From the contents of config.json and generation_config.json."""
    architecture = _architecture(config)
    config = {**_SHARED_DEFAULTS, **_DEFAULTS[architecture], **config}
    for key, supported in _REFUSED_KEYS.items():
        if config.get(key):
            raise SetupError(f"{key} in config.json is not supported; Baton implements {supported}")
    if config["hidden_act"] not in ("silu", "swish"):
        raise _unsupported("hidden_act", config["hidden_act"], "silu")
    if config.get("is_causal") is False:
        raise _unsupported("is_causal", False, "causal attention")

    layers, hidden_size = _count(config, "num_hidden_layers"), _count(config, "hidden_size")
    heads = _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", heads)
    head_dim = _count(config, "head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise SetupError(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})")
    if head_dim % 2:
        raise SetupError(f"head_dim ({head_dim}) must be even for RoPE")
    attention_bias = architecture in ("llama", "qwen3") and bool(config.get("attention_bias"))
    return ModelSpec(
        architecture=architecture,
        layers=layers,
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_size=_count(config, "intermediate_size"),
        vocab_size=_count(config, "vocab_size"),
        max_positions=_count(config, "max_position_embeddings"),
        eos_ids=_eos_ids(config) | _eos_ids(generation_config or {}),
        norm_eps=_number(config, "rms_norm_eps"),
        rope=_rope(config),
        windows=_windows(architecture, config, layers),
        qkv_bias=attention_bias or architecture == "qwen2",
        output_bias=attention_bias,
        mlp_bias=architecture == "llama" and bool(config.get("mlp_bias")),
        head_norm=architecture == "qwen3",
        tied=bool(config.get("tie_word_embeddings")),
    )


def _architecture(config: Config) -> str:
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _DEFAULTS:
        raise _unsupported("model_type", model_type, ", ".join(_DEFAULTS))
    # A classifier, or a model with code of its own, may share the model_type.
    causal_class = f"{model_type.capitalize()}ForCausalLM"
    classes = config.get("architectures") or [causal_class]
    if not isinstance(classes, list) or causal_class.lower() not in [str(name).lower() for name in classes]:
        raise _unsupported("architectures", classes, causal_class)
    return model_type


def _rope(config: Config) -> Rope:
    """Older files have rope_theta beside rope_scaling; newer ones have all of it in rope_parameters."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise _unsupported("rope_parameters", given, "one RoPE setting for all layers")
    rope = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")} | given
    if rope["partial_rotary_factor"] not in (None, 1):
        raise _unsupported("partial_rotary_factor", rope["partial_rotary_factor"], "1.0")
    kind, theta = rope.get("rope_type", rope.get("type", "default")), _number(rope, "rope_theta")
    if kind == "default":
        return Rope(kind, theta)
    if kind == "linear":
        return Rope(kind, theta, _number(rope, "factor"))
    if kind != "llama3":
        raise _unsupported("rope_type", kind, "default, linear, llama3")
    key = "original_max_position_embeddings"
    original = _count(config, key, _count(rope, key, _count(config, "max_position_embeddings")))
    low, high = _number(rope, "low_freq_factor"), _number(rope, "high_freq_factor")
    if high < low:
        raise SetupError(f"high_freq_factor ({high}) in config.json is below low_freq_factor ({low})")
    return Rope(kind, theta, _number(rope, "factor"), low, high, original)


def _windows(architecture: str, config: Config, layers: int) -> tuple[int, ...]:
    kinds, known = config.get("layer_types"), ("full_attention", "sliding_attention")
    if kinds is None:
        first = _count(config, "max_window_layers", least=0) if architecture.startswith("qwen") else 0
        kinds = [known[layer >= first] for layer in range(layers)]
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in known for kind in kinds):
        raise _unsupported("layer_types", kinds, f"{' or '.join(known)} for each of {layers} layers")
    enabled = architecture == "mistral" or (architecture != "llama" and config.get("use_sliding_window"))
    window = _count(config, "sliding_window", 0, least=0) if enabled else 0
    return tuple(window if kind == "sliding_attention" else 0 for kind in kinds)


def _eos_ids(config: Config) -> frozenset[int]:
    value = config.get("eos_token_id")
    ids: list = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in ids):
        raise SetupError(f"the model's eos_token_id must be an integer or a list of them, not {value!r}")
    return frozenset(ids)


def _count(config: Config, key: str, if_null: int | None = None, least: int = 1) -> int:
    value = if_null if config.get(key) is None else config[key]
    if type(value) is not int or value < least:
        raise SetupError(f"{key} in config.json must be an integer of at least {least}, not {value!r}")
    return value


def _number(config: Config, key: str) -> float:
    value = config.get(key)
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise SetupError(f"{key} in config.json must be a positive number, not {value!r}")
    return float(value)


def _unsupported(key: str, value: object, supported: str) -> SetupError:
    return SetupError(f"{key} {value!r} in config.json is not supported; Baton implements {supported}")
