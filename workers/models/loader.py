"""Building one rank of a model, or only measuring it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch

from cluster.config.settings import Settings
from cluster.errors import SetupError
from cluster.model.memory import ShardSize
from cluster.model.quantization_config import refusal
from cluster.model.sharding import Shard, shard_of, shards_of
from cluster.model.spec import ModelSpec, Unsupported, read_model_config, spec_from_config, with_known_type
from workers.kernels.interface import Kernels
from workers.kernels.reference import ReferenceKernels
from workers.kernels.select import DTYPES
from workers.layers.context import BuildContext
from workers.layers.weights import RandomWeights, WeightReader
from workers.models.interface import Model
from workers.models.registry import FAMILIES, check_supported
from workers.process.groups import Group


def spec_for(settings: Settings, *, on_gpu: bool) -> ModelSpec:
    """`settings.model` is a folder."""
    types = settings.quantization, settings.kv_cache_dtype
    return read_supported_spec(Path(settings.model), *types, settings.model_impl, on_gpu=on_gpu)


def read_supported_spec(
    folder: Path,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    model_impl: str = "auto",
    *,
    on_gpu: bool = False,
) -> ModelSpec:
    spec = choose_spec(read_model_config(folder), quantization, kv_cache_dtype, model_impl, on_gpu=on_gpu)
    if spec.quantization and spec.quantization.unserved:
        raise refusal(spec.quantization.unserved)
    return spec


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
    """`group` is None when `shard` is the whole model."""
    context = BuildContext(
        spec=spec,
        shard=shard,
        group=group,
        kernels=kernels,
        reader=reader,
        max_positions=max_positions,
    )
    if spec.model_impl == "native":
        return FAMILIES[spec.config.model_type](context), context.size()
    from workers.models.generic.model import TransformersModel
    from workers.models.generic.trial import recipe_for

    return TransformersModel(context, recipe_for(spec, shard.size)), context.size()


@lru_cache(maxsize=64)
def size_shard(spec: ModelSpec, shard: Shard, dtype: torch.dtype) -> ShardSize:
    """Builds the model on the meta device, which reads no weights. Raises if a layer refuses the config."""
    reader = WeightReader(RandomWeights(), dtype, torch.device("meta"))
    return load_model(spec, shard, None, ReferenceKernels(), reader, max_positions=2)[1]


def size_worker(spec: ModelSpec, tp: int, dtype: str) -> list[ShardSize]:
    """Each rank's size before any device is known, so `auto` counts as a 16-bit type."""
    return [size_shard(spec, shard, DTYPES.get(dtype, torch.bfloat16)) for shard in shards_of(spec, tp)]
