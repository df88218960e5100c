"""What a model's sentence-transformers files say: whether it embeds or reranks, and how.

Each default is that of sentence-transformers. A setting that would change a result, and that Baton lacks, is
refused by name.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from cluster.errors import SetupError
from cluster.model.json_files import read_json, read_json_object

PoolingTask = Literal["embed", "rerank"]
KINDS = {"generate": "a language model", "embed": "an embedding model", "rerank": "a reranker"}

# These count positions from after the padding token's id.
ROBERTA_TYPES = ("roberta", "xlm-roberta", "camembert")
ENCODER_TYPES = ("bert", *ROBERTA_TYPES)
# Each mode has the key that older files switch it on with. Those join several modes in this order.
MODES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_OWN_PACKAGE = re.compile(r"^sentence_transformers\.(.*\.)?")
_PIPELINE = ["Transformer", "Pooling", "Normalize"]
_UNSUPPORTED_OPTIONS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path"),
    *("model_kwargs", "processor_kwargs", "config_kwargs", "model_args", "tokenizer_args", "config_args"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class PoolingSpec:
    """How a model's hidden states become one vector. A reranker's vector is one number, its score."""

    task: PoolingTask
    is_encoder: bool  # Otherwise it is a causal language model without its head.
    modes: tuple[str, ...]  # Their results are joined end to end.
    normalize: bool = False
    dimensions: int | None = None  # If set, the vector is then cut to this size.
    sigmoid: bool = False  # of a score
    max_tokens: int | None = None  # of an input; the model may have more positions
    lower_case: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # by name: what goes before a text
    default_prompt: str = ""

    @property
    def whole_inputs(self) -> bool:
        """Whether an input must be computed in one step, and so can use no cached prefix either."""
        return self.is_encoder or self.modes != ("lasttoken",)


def detect_task(folder: Path) -> Literal["generate", PoolingTask]:
    """What the model's files say that it is for."""
    modules = dict(_listed_modules(folder))
    if "LogitScore" in modules:  # It is a language model that is asked for the logprobs of yes and no.
        return "generate"
    classes = read_json_object(folder / "config.json").get("architectures")
    is_classifier = isinstance(classes, list) and any("ForSequenceClassification" in str(c) for c in classes)
    if is_classifier and "Pooling" not in modules:
        return "rerank"
    return "embed" if modules else "generate"


def read_pooling(folder: Path, task: str) -> PoolingSpec | None:
    """Returns None for a language model. Raises unless the model suits `task`, where `auto` generates."""
    if task == "generate":
        return None
    found, config = detect_task(folder), read_json_object(folder / "config.json")
    is_encoder = config.get("model_type") in ENCODER_TYPES and not config.get("is_decoder")
    if is_encoder and found == "generate":
        if task != "embed":
            raise SetupError(
                "the model is an encoder with no sentence-transformers files, so its pooling is unknown. "
                "--task embed serves the mean of its tokens"
            )
        found = "embed"
    if (found, task) == ("generate", "auto"):
        return None
    # What no cluster could serve is named before the advice to use another cluster.
    modules = _checked_modules(folder)
    _check_model(config, is_encoder, found)
    if found != task:
        raise SetupError(
            f"the model is {KINDS[found]}, but {KINDS.get(task, KINDS['generate'])} is needed here. "
            f"Serve it on a cluster of its own, with --task {found}"
        )
    shared = _optional(folder / "config_sentence_transformers.json")
    if task == "rerank":
        sigmoid = _has_sigmoid(config, shared)
        spec = PoolingSpec(task="rerank", is_encoder=True, modes=("cls",), sigmoid=sigmoid)
    else:
        spec = _embedding_spec(modules, is_encoder, shared)
    return _with_input_settings(spec, folder, shared)


def _listed_modules(folder: Path) -> list[tuple[str, Path]]:
    """Each module's name and folder. One that is not sentence-transformers' own keeps its whole path."""
    if not (path := folder / "modules.json").is_file():
        return []
    listed: Any = read_json(path)
    try:
        return [(_OWN_PACKAGE.sub("", each["type"]), folder / each["path"]) for each in listed]
    except (TypeError, KeyError):
        raise SetupError(f"{path} must be a list of modules, each with a type and a path") from None


def _checked_modules(folder: Path) -> dict[str, Path]:
    modules = _listed_modules(folder)
    if (names := [name for name, _ in modules]) != _PIPELINE[: len(names)]:
        unknown = [name for name in names if name not in _PIPELINE]
        what = f"the module {unknown[0]}" if unknown else f"the order {names}"
        raise _unsupported(what, "modules.json", ", then ".join(_PIPELINE))
    return dict(modules)


def _check_model(config: Mapping[str, Any], is_encoder: bool, task: str) -> None:
    if task == "rerank" and not is_encoder:
        what = f"{config.get('architectures')} of model_type {config.get('model_type')!r}"
        raise _unsupported(what, "config.json", f"rerankers of the types {', '.join(ENCODER_TYPES)}")
    if task == "rerank" and (labels := config.get("num_labels") or len(config.get("id2label") or "01")) != 1:
        raise _unsupported(f"a classifier with {labels} labels", "config.json", "rerankers, which have one")
    if (kind := config.get("position_embedding_type", "absolute")) != "absolute" and is_encoder:
        raise _unsupported(f"position_embedding_type {kind!r}", "config.json", "absolute")
    if "AutoModel" in (config.get("auto_map") or ()):
        raise _unsupported("the model's own code (auto_map)", "config.json", "transformers' models")


def _has_sigmoid(config: Mapping[str, Any], shared: Mapping[str, Any]) -> bool:
    activation = (
        shared.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (name := str(activation).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise _unsupported(f"the activation {activation}", "the reranker's config", "Sigmoid and Identity")
    return name == "Sigmoid"


def _embedding_spec(modules: Mapping[str, Path], is_encoder: bool, shared: Mapping[str, Any]) -> PoolingSpec:
    if modules and "Pooling" not in modules:
        raise _unsupported("a model with no Pooling module", "modules.json", "one vector for an input")
    pooling: Mapping[str, Any] = read_json_object(modules["Pooling"] / "config.json") if modules else {}
    modes = pooling.get("pooling_mode") or [mode for mode, key in MODES.items() if pooling.get(key)] or "mean"
    modes = tuple(map(str, modes if isinstance(modes, list) else [modes]))
    if unknown := [mode for mode in modes if mode not in MODES]:
        raise _unsupported(f"pooling_mode {unknown[0]!r}", "the Pooling module", ", ".join(MODES))
    if pooling.get("include_prompt") is False and any(_prompts(shared).values()):
        raise _unsupported("include_prompt false", "the Pooling module", "pooling over all tokens")
    normalizing = _optional(modules["Normalize"] / "config.json") if "Normalize" in modules else {}
    for key in ("module_input_name", "module_output_name"):
        if normalizing.get(key) not in (None, "sentence_embedding"):
            raise _unsupported(f"{key} {normalizing[key]!r}", "the Normalize module", "sentence_embedding")
    return PoolingSpec(
        task="embed",
        is_encoder=is_encoder,
        modes=modes,
        normalize="Normalize" in modules,
        dimensions=_size(shared, "truncate_dim"),
    )


def _with_input_settings(spec: PoolingSpec, folder: Path, shared: Mapping[str, Any]) -> PoolingSpec:
    # Early releases named this file after the model's family.
    path = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    options, prompts = _optional(path), _prompts(shared)
    if unknown := [key for key in _UNSUPPORTED_OPTIONS if options.get(key)]:
        raise _unsupported(unknown[0], path.name, "max_seq_length and do_lower_case")
    if "message" in (options.get("modality_config") or ()):
        raise _unsupported("the modality 'message'", path.name, "plain text")
    if (default := shared.get("default_prompt_name")) and str(default) not in prompts:
        raise SetupError(f"default_prompt_name {default!r} is none of the model's prompts")
    tokenizer_limit = _size(_optional(folder / "tokenizer_config.json"), "model_max_length")
    return replace(
        spec,
        max_tokens=_size(options, "max_seq_length") or tokenizer_limit,
        lower_case=bool(options.get("do_lower_case")),
        prompts=tuple(prompts.items()),
        default_prompt=prompts[default] if default else "",
    )


def _prompts(shared: Mapping[str, Any]) -> dict[str, str]:
    prompts = shared.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(text or "", str) for text in prompts.values()):
        raise SetupError("prompts in config_sentence_transformers.json must map names to texts")
    return {name: text or "" for name, text in prompts.items()}


def _size(settings: Mapping[str, Any], key: str) -> int | None:
    if (value := settings.get(key)) is None:
        return None
    if type(value) not in (int, float) or not 1 <= value < float("inf"):  # A tokenizer's may be 1e30.
        raise SetupError(f"the model's {key} must be a number of at least 1, not {value!r}")
    return int(value)


def _optional(path: Path) -> Mapping[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _unsupported(what: str, where: str, supported: str) -> SetupError:
    return SetupError(f"{what} in {where} is not supported; Baton implements {supported}")
