"""Building one rank of a model, or only measuring it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.cache_spec import RECURRENT, CacheSpec
from cluster.model.eagle3 import is_head, read_head
from cluster.model.memory import ShardSize
from cluster.model.pooling import ENCODER_TYPES, PoolingSpec, read_pooling
from cluster.model.quantization_config import refusal
from cluster.model.sharding import Shard, shard_of, shards_of
from cluster.model.spec import ModelSpec, Unsupported, read_model_config, spec_from_config, with_known_type
from workers.kernels.interface import Kernels
from workers.kernels.reference import ReferenceKernels
from workers.kernels.select import DTYPES
from workers.layers.context import BuildContext
from workers.layers.weights import Checkpoint, RandomWeights, View, WeightReader
from workers.models.eagle3 import Eagle3
from workers.models.interface import Decoder, Model
from workers.models.registry import FAMILIES, check_supported
from workers.process.groups import Group

MOST_VOCABULARY_PADDING = 1024  # Models with one tokenizer may round their vocabularies up differently.


def spec_for(settings: Settings, *, on_gpu: bool) -> ModelSpec:
    """`settings.model` is a folder, and so is any draft."""
    types, draft = (settings.quantization, settings.kv_cache_dtype), settings.draft
    return read_supported_spec(
        Path(settings.model),
        *types,
        settings.model_impl,
        Path(draft) if draft else None,
        on_gpu=on_gpu,
        task=settings.task,
    )


def read_supported_spec(
    folder: Path,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    model_impl: str = "auto",
    draft: Path | None = None,
    *,
    on_gpu: bool = False,
    task: str = "auto",
) -> ModelSpec:
    config, flags = read_model_config(folder), (quantization, kv_cache_dtype, model_impl)
    if pooling := read_pooling(folder, task):
        spec = _pooling_spec(config, pooling, *flags, on_gpu=on_gpu)
    else:
        spec = choose_spec(config, *flags, on_gpu=on_gpu)
    if spec.quantization and spec.quantization.unserved:
        raise refusal(spec.quantization.unserved)
    return with_draft(spec, draft, quantization, on_gpu=on_gpu) if draft else spec


def _pooling_spec(
    config: Mapping[str, object],
    pooling: PoolingSpec,
    quantization: str | None,
    kv_cache_dtype: str,
    model_impl: str,
    *,
    on_gpu: bool,
) -> ModelSpec:
    if pooling.is_encoder:
        if model_impl == "native":
            raise SetupError("an encoder runs on the transformers back end. Leave out --model-impl native")
        spec = spec_from_config(config, quantization, on_gpu=on_gpu)
        return replace(spec, model_impl="transformers", pooling=pooling)
    try:  # It is served as its family's language model, whichever class it was saved from.
        spec = choose_spec(
            {**config, "architectures": None}, quantization, kv_cache_dtype, model_impl, on_gpu=on_gpu
        )
    except SetupError as error:
        served = f"Baton embeds with {', '.join(ENCODER_TYPES)}, and with causal language models"
        raise SetupError(f"{error}. {served}") from None
    return replace(spec, pooling=pooling)


def with_draft(target: ModelSpec, folder: Path, quantization: str | None, *, on_gpu: bool) -> ModelSpec:
    """`quantization` is the flag, which applies to a draft model too unless that is already quantised."""
    with _about_the_draft():
        config = read_model_config(folder)
        if is_head(config):
            layers, eagle3 = read_head(config, target.layers)
            draft = replace(
                spec_from_config(layers, None, target.kv_cache_dtype, on_gpu=on_gpu), eagle3=eagle3
            )
            tap_width = config.get("target_hidden_size") or draft.hidden_size
            if tap_width != target.hidden_size or draft.vocab_size > target.vocab_size:
                raise SetupError("its width or vocabulary is not the model's, so it is another model's head")
        else:
            flag = None if config.get("quantization_config") else quantization
            draft = read_supported_spec(folder, flag, target.kv_cache_dtype, on_gpu=on_gpu)
            if abs(draft.vocab_size - target.vocab_size) > MOST_VOCABULARY_PADDING:
                raise SetupError(f"it has {draft.vocab_size:,} tokens, and the model {target.vocab_size:,}")
    return replace(target, draft=draft)


@contextmanager
def _about_the_draft() -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"--speculate names a model that cannot draft for this one: {error}") from None


def choose_spec(
    config: Mapping[str, object],
    quantization: str | None,
    kv_cache_dtype: str,
    model_impl: str,
    *,
    on_gpu: bool,
) -> ModelSpec:
    """`auto` takes the family's own file, unless there is none or it lacks something that the config sets."""
    if model_impl != "transformers":
        try:
            check_supported(config)
            spec = spec_from_config(config, quantization, kv_cache_dtype, on_gpu=on_gpu)
            size_shard(spec, shard_of(spec, 0, 1), torch.bfloat16)
            return spec
        except Unsupported as error:
            if model_impl == "native":
                raise SetupError(f"{error}. Leave out --model-impl native") from None
    from workers.models.generic import skeleton  # transformers' modelling code takes seconds to import.

    config = with_known_type(config)
    model_type, multimodal = str(config["model_type"]), "text_config" in config
    skeleton.class_name(model_type, config.get("architectures"), multimodal=multimodal)
    try:
        spec = spec_from_config(config, quantization, kv_cache_dtype, on_gpu=on_gpu)
    except SetupError as error:
        raise skeleton.refusal(model_type, str(error)) from None
    return replace(spec, model_impl="transformers")


def load_model(
    spec: ModelSpec,
    shard: Shard,
    group: Group | None,
    kernels: Kernels,
    reader: WeightReader,
    max_positions: int,
) -> tuple[Model, ShardSize]:
    """`group` is None when `shard` is the whole model. The size leaves out any draft."""
    context = BuildContext(
        spec=spec,
        shard=shard,
        group=group,
        kernels=kernels,
        reader=reader,
        max_positions=max_positions,
    )
    return _build(context), context.size()


def load_draft(
    target: Model,
    size: ShardSize,
    group: Group | None,
    kernels: Kernels,
    reader: WeightReader,
    max_positions: int,
    step_tokens: int,
) -> tuple[Model, ShardSize]:
    """Takes what `load_model` gave. Returns the draft, and the size of both, whose caches are one."""
    spec, shard = size.spec.draft, size.shard
    assert spec
    with _about_the_draft():
        context = BuildContext(
            spec=spec,
            shard=shard_of(spec, shard.rank, shard.size),
            group=group,
            kernels=kernels,
            reader=reader,
            max_positions=max_positions,
            caches=list(size.cache.layers),
        )
        assert isinstance(target, Decoder)
        draft = Eagle3(context, target, size.spec, step_tokens) if spec.eagle3 else _build(context)
        both = context.size()
        if RECURRENT in both.cache.retentions:
            raise SetupError("one of the two has a recurrent state, which cannot take a rejected token back")
    own = replace(both, cache=CacheSpec(both.cache.layers[len(size.cache.layers) :]))
    return draft, replace(
        size, weight_bytes=size.weight_bytes + own.weight_bytes, cache=both.cache, draft=own
    )


def _build(context: BuildContext) -> Model:
    pooling, weights = context.spec.pooling, context.reader.weights
    if context.spec.model_impl == "native":
        if pooling and isinstance(weights, Checkpoint):  # It may have been saved without the outer model.
            views = {f"model.{name}": View(name) for name in weights.names}
            context.reader = replace(context.reader, weights=weights.with_views(views))
        return FAMILIES[context.spec.config.model_type](context)
    if pooling and pooling.is_encoder:
        from workers.models.generic.encoder import TransformersEncoder

        return TransformersEncoder(context)
    from workers.models.generic.model import TransformersModel
    from workers.models.generic.trial import recipe_for

    return TransformersModel(context, recipe_for(replace(context.spec, draft=None), context.shard.size))


@lru_cache(maxsize=64)
def size_shard(spec: ModelSpec, shard: Shard, dtype: torch.dtype) -> ShardSize:
    """Builds the model on the meta device, which reads no weights. Raises if a layer refuses the config."""
    common = None, ReferenceKernels(), WeightReader(RandomWeights(), dtype, torch.device("meta")), 2
    model, size = load_model(spec, shard, *common)
    return load_draft(model, size, *common, step_tokens=1)[1] if spec.draft else size


def size_worker(spec: ModelSpec, tp: int, dtype: str) -> list[ShardSize]:
    """Each rank's size before any device is known, so `auto` counts as a 16-bit type."""
    return [size_shard(spec, shard, DTYPES.get(dtype, torch.bfloat16)) for shard in shards_of(spec, tp)]
