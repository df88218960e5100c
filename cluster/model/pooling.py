"""What a model's sentence-transformers files say: whether it embeds or reranks, and how.

Each default is that of sentence-transformers. A setting that would change a result, and that Baton lacks, is
refused by name.
"""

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
_PIPELINES = [["Transformer"], ["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]]
_UNSUPPORTED_OPTIONS = (
    *("processing_kwargs", "query_length", "document_length", "query_expansion", "model_args"),
    *("tokenizer_args", "config_args", "tokenizer_name_or_path"),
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


def task_of(folder: Path) -> Literal["generate", PoolingTask]:
    """What the model's files say that it is for."""
    modules = _modules(folder)
    classes = read_json_object(folder / "config.json").get("architectures")
    is_classifier = isinstance(classes, list) and any("ForSequenceClassification" in str(c) for c in classes)
    if is_classifier and "Pooling" not in modules:
        return "rerank"
    return "embed" if modules else "generate"


def read_pooling(folder: Path, task: str) -> PoolingSpec | None:
    """None if the model is to generate. `task` is the setting, in which `auto` has found nothing else."""
    if task == "generate":
        return None
    found, wanted = task_of(folder), "generate" if task == "auto" else task
    config = read_json_object(folder / "config.json")
    is_encoder = config.get("model_type") in ENCODER_TYPES and not config.get("is_decoder")
    if found != "generate" or wanted == "embed":
        _check_model(config, is_encoder, found)
    if found == "generate" and is_encoder:
        if wanted != "embed":
            raise SetupError(
                "the model is an encoder with no sentence-transformers files, so its pooling is unknown. "
                "--task embed serves the mean of its tokens"
            )
    elif found != wanted:
        raise SetupError(
            f"the model is {KINDS[found]}, but {KINDS[wanted]} is needed here. "
            f"Serve it on a cluster of its own, with --task {found}"
        )
    if wanted == "generate":
        return None
    shared = _optional(folder / "config_sentence_transformers.json")
    if wanted == "rerank":
        spec = PoolingSpec(
            task="rerank", is_encoder=True, modes=("cls",), sigmoid=_has_sigmoid(config, shared)
        )
    else:
        spec = _embedding_spec(folder, is_encoder, shared)
    return _with_input_settings(spec, folder, shared)


def _modules(folder: Path) -> dict[str, Path]:
    """The folder of each module in modules.json, by its class."""
    if not (path := folder / "modules.json").is_file():
        return {}
    listed: Any = read_json(path)
    try:
        modules = [(each["type"].rpartition(".")[2], folder / each["path"]) for each in listed]
        foreign = [each["type"] for each in listed if not each["type"].startswith("sentence_transformers.")]
    except (TypeError, KeyError, AttributeError):
        raise SetupError(f"{path} must be a list of modules, each with a type and a path") from None
    if foreign or (names := [name for name, _ in modules]) not in _PIPELINES:
        unknown = foreign or [name for name in names if name not in _PIPELINES[-1]]
        what = f"the module {unknown[0]}" if unknown else f"the modules {names}"
        raise _unsupported(what, "modules.json", "Transformer, then Pooling, then Normalize")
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


def _embedding_spec(folder: Path, is_encoder: bool, shared: Mapping[str, Any]) -> PoolingSpec:
    modules = _modules(folder)
    if modules and "Pooling" not in modules:
        raise _unsupported("a model with no Pooling module", "modules.json", "one vector for an input")
    pooling: Mapping[str, Any] = read_json_object(modules["Pooling"] / "config.json") if modules else {}
    modes = pooling.get("pooling_mode") or [mode for mode, key in MODES.items() if pooling.get(key)] or "mean"
    modes = tuple(map(str, modes if isinstance(modes, list) else [modes]))
    if unknown := [mode for mode in modes if mode not in MODES]:
        raise _unsupported(f"pooling_mode {unknown[0]!r}", "the Pooling module", ", ".join(MODES))
    if pooling.get("include_prompt") is False and any(_prompts(shared).values()):
        raise _unsupported("include_prompt false", "the Pooling module", "pooling over all tokens")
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
