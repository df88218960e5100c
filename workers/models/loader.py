"""Building one rank of a model, or only measuring it."""

from functools import lru_cache
from pathlib import Path

import torch

from cluster.model.memory import ShardSize
from cluster.model.quantization_config import refusal
from cluster.model.sharding import Shard, shards_of
from cluster.model.spec import ModelSpec, read_model_config, spec_from_config
from workers.kernels.interface import Kernels
from workers.kernels.reference import ReferenceKernels
from workers.kernels.select import DTYPES
from workers.layers.context import BuildContext
from workers.layers.weights import RandomWeights, WeightReader
from workers.models.interface import Model
from workers.models.registry import FAMILIES, check_supported
from workers.process.groups import Group


def read_supported_spec(
    folder: Path, quantization: str | None = None, kv_cache_dtype: str = "auto", *, on_gpu: bool = False
) -> ModelSpec:
    """Checks the family first, since another family's config would fail with a less helpful message."""
    config = read_model_config(folder)
    check_supported(config)
    spec = spec_from_config(config, quantization, kv_cache_dtype, on_gpu=on_gpu)
    if spec.quantization and spec.quantization.unserved:
        raise refusal(spec.quantization.unserved)
    return spec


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
    model = FAMILIES[spec.config.model_type](context)
    return model, ShardSize(spec, shard, reader.dtype.itemsize, context.weight_bytes, context.cache_spec())


@lru_cache(maxsize=64)
def size_shard(spec: ModelSpec, shard: Shard, dtype: torch.dtype) -> ShardSize:
    """Builds the model on the meta device, which reads no weights. Raises if a layer refuses the config."""
    reader = WeightReader(RandomWeights(), dtype, torch.device("meta"))
    return load_model(spec, shard, None, ReferenceKernels(), reader, max_positions=2)[1]


def size_worker(spec: ModelSpec, tp: int, dtype: str) -> list[ShardSize]:
    """Each rank's size before any device is known, so `auto` counts as a 16-bit type."""
    return [size_shard(spec, shard, DTYPES.get(dtype, torch.bfloat16)) for shard in shards_of(spec, tp)]
