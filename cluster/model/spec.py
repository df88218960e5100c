"""The sizes that every decoder has, read from its config.json by transformers.

What only some families have, such as biases or sliding windows, is read by the family's file in
`workers/models/`, or by transformers' own model. Reading a spec imports transformers, so the router does it
only in a short-lived process.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from cluster.errors import SetupError
from cluster.model.eagle3 import Eagle3Spec
from cluster.model.json_files import AUTOGPTQ_FILE, MODELOPT_FILE, read_json_object
from cluster.model.pooling import ROBERTA_TYPES, PoolingSpec
from cluster.model.quantization import Code, QuantizationSpec, WeightScheme, quantize_on_load
from cluster.model.quantization_config import read_quantization

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Unsupported(SetupError):
    """A valid setting that one implementation of a model lacks, and another may have."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSpec:
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    vocab_size: int
    max_positions: int
    digest: str  # Two specs with the same digest describe the same model.
    config: "PreTrainedConfig" = field(compare=False, repr=False)  # of the text model
    whole_config: "PreTrainedConfig" = field(
        compare=False, repr=False
    )  # It differs if there is a vision model.
    quantization: QuantizationSpec | None = None
    kv_cache_dtype: str = "auto"  # or "fp8"
    model_impl: str = "native"  # or "transformers"
    draft: "ModelSpec | None" = None  # the model that proposes tokens for this one
    eagle3: Eagle3Spec | None = None  # set if this is the spec of an EAGLE-3 head
    pooling: PoolingSpec | None = None  # set if the model gives a vector instead of tokens

    @property
    def quantization_name(self) -> str:
        """Workers of one checkpoint hold the same weights if this is the same."""
        return self.quantization.name if self.quantization else "none"

    @property
    def eos_token_id(self) -> object:
        """As config.json gives it. A vision-language model may set its own, over its text model's."""
        given = (getattr(config, "eos_token_id", None) for config in (self.whole_config, self.config))
        return next((ids for ids in given if ids is not None), None)

    def scheme_of(self, module: str) -> WeightScheme | None:
        return self.quantization.scheme_of(module) if self.quantization else None


def read_model_spec(folder: Path) -> ModelSpec:
    return spec_from_config(with_known_type(read_model_config(folder)))


def read_model_config(folder: Path) -> dict[str, object]:
    """The contents of config.json, with the quantisation that ModelOpt declares in a file of its own."""
    config = read_json_object(folder / "config.json")
    if (folder / MODELOPT_FILE).is_file():
        declared = read_json_object(folder / MODELOPT_FILE).get("quantization")
        if isinstance(declared, dict) and declared.get("quant_algo"):
            config["quantization_config"] = declared
    if not config.get("quantization_config") and (folder / AUTOGPTQ_FILE).is_file():
        config["quantization_config"] = {"quant_method": "gptq"} | read_json_object(folder / AUTOGPTQ_FILE)
    return config


def with_known_type(config: Mapping[str, object]) -> dict[str, object]:
    """A config may have a `model_type` of its own, yet name one of transformers' classes, as Kimi-K2 does."""
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    model_type = config.get("model_type")
    if isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING:
        return dict(config)
    for known, name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if config.get("architectures") == [name]:
            return {**config, "model_type": known}
    raise SetupError(
        f"transformers {transformers.__version__} does not know the model_type {model_type!r} in "
        "config.json, and Baton runs no code from a model's repository. "
        "Upgrade transformers, or choose another model"
    )


def spec_from_config(
    given: Mapping[str, object],
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    *,
    on_gpu: bool = False,
) -> ModelSpec:
    """Takes the contents of config.json. transformers fills in the defaults and reads older spellings.

    `quantization` is the flag. The schemes that it stands for depend on `on_gpu`.
    """
    from transformers import AutoConfig, PreTrainedConfig

    text = given["text_config"] if isinstance(given.get("text_config"), dict) else given
    declared = [
        {**cast(dict, text), **given}.get(key) for key in ("dtype", "torch_dtype", "quantization_config")
    ]
    dtype = "float32" if "float32" in declared[:2] else "bfloat16"
    quantized = read_quantization(declared[2], dtype, on_gpu=on_gpu)
    try:
        whole = AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(deepcopy(given)))
        config = whole.get_text_config(decoder=True) if text is not given else whole
    except Exception as error:  # Each of transformers' validators raises a type of its own.
        raise SetupError(
            f"transformers cannot read config.json: {' '.join(str(error).split())[:400]}"
        ) from None

    hidden_size, heads = _count(config, "hidden_size"), _count(config, "num_attention_heads")
    kv_heads = _count(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise SetupError(f"num_attention_heads ({heads}) is no multiple of num_key_value_heads ({kv_heads})")
    head_dim = _count(config, "head_dim", hidden_size // heads)
    mlp_size = _count(config, "intermediate_size", 4 * hidden_size)
    if quantization and not quantized:
        widths = math.gcd(hidden_size, heads * head_dim, mlp_size)
        quantized = quantize_on_load(cast(Code, quantization), widths, on_gpu=on_gpu)
    elif quantization and quantized and quantization not in {scheme.code for scheme in quantized.schemes}:
        raise SetupError(
            f"the checkpoint is already in {quantized.name}, so drop --quantization {quantization}"
        )
    settings = whole.to_dict() | {"transformers_version": None}
    return ModelSpec(
        layers=_count(config, "num_hidden_layers"),
        hidden_size=hidden_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_size=mlp_size,
        vocab_size=_count(config, "vocab_size"),
        max_positions=_max_positions(config),
        digest=hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:16],
        config=config,
        whole_config=whole,
        quantization=quantized,
        kv_cache_dtype=kv_cache_dtype,
    )


def unsupported(key: str, value: object, supported: str) -> Unsupported:
    return Unsupported(f"{key} {value!r} in config.json is not supported; Baton implements {supported}")


def _max_positions(config: "PreTrainedConfig") -> int:
    """LongRoPE changes its frequencies beyond its original length, which would make cached keys wrong."""
    positions, rope = (
        _count(config, "max_position_embeddings"),
        getattr(config, "rope_parameters", None) or {},
    )
    if config.model_type in ROBERTA_TYPES and not config.is_decoder:
        positions -= (config.pad_token_id or 0) + 1
    for each in (rope, *rope.values()):
        if isinstance(each, dict) and each.get("rope_type") == "longrope":
            positions = min(positions, each.get("original_max_position_embeddings") or positions)
    return positions


def _count(config: "PreTrainedConfig", key: str, if_unset: int | None = None) -> int:
    """A size that differs from layer to layer is given as the first layer's."""
    per_layer = key in (getattr(config, "per_layer_attributes", None) or ())
    value: Any = getattr(config.per_layer_config[0] if per_layer else config, key, None)
    value = value[0] if isinstance(value, list) and value else value
    value = if_unset if value is None else value
    if value is None and not hasattr(config, key):
        raise SetupError(f"it has no {key}, as a decoder with attention and a context limit would")
    if type(value) is not int or value < 1:
        raise SetupError(f"{key} in config.json must be an integer of at least 1, not {value!r}")
    return value
