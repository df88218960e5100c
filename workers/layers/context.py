"""What a layer needs in order to build itself on one rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.cache_spec import CacheSpec, LayerCache
from cluster.model.memory import Matrices, ShardSize
from cluster.model.quantization import HEAD
from cluster.model.sharding import Shard
from cluster.model.spec import ModelSpec
from workers.kernels.interface import AttentionMetadata, Experts, Kernels
from workers.layers.linear import Axis, Linear, LinearMethod, Projection, UnquantizedLinearMethod
from workers.layers.quantization.method import QuantizedLinearMethod
from workers.layers.weights import WeightReader, WeightSlice
from workers.process.groups import Group


class CacheEntry(NamedTuple):
    """Where a layer finds its part of the cache."""

    layer: int
    pool: int | None  # the number of its sparse pool, or None for the full pool

    def select(
        self, cache: Sequence[Tensor], metadata: AttentionMetadata
    ) -> tuple[Tensor, AttentionMetadata]:
        return cache[self.layer], metadata if self.pool is None else metadata.sparse[self.pool]


class Expert(NamedTuple):
    up: Sequence[Projection]
    down: Projection


@dataclass(kw_only=True)
class BuildContext:
    """Layers load their weights and declare their cache through it, so it also knows the model's size."""

    spec: ModelSpec
    shard: Shard
    group: Group | None  # None without tensor parallelism
    kernels: Kernels
    reader: WeightReader
    max_positions: int
    weight_bytes: int = 0
    caches: list[LayerCache] = field(default_factory=list)  # A drafter's begin with its target's.
    _matrices: list[Matrices] = field(default_factory=list)
    _expert_width: int = 0

    def parameter(
        self, name: str, *shape: int, keep: range | None = None, dtype: torch.dtype | None = None
    ) -> Tensor:
        """Loads the rows `keep`, or all rows, of a tensor that is not a linear layer's."""
        tensor = self.reader.read(
            WeightSlice(name, shape, range(shape[0]) if keep is None else keep), dtype=dtype
        )
        self.weight_bytes += tensor.nbytes
        return tensor

    def linear(self, *projections: Projection, gated: bool = False) -> Linear:
        """Loads projections of one input as one layer. See `LinearMethod.load`."""
        method = self._count(projections, "head" if projections[0].name == HEAD else "dense")
        linear = method.load(projections, self.reader, self.kernels, gated=gated)
        self.reader.release_freed_memory()
        return linear

    def tied_linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The output head, on the embedding's weight."""
        self._matrices.append(Matrices("head", self._dtype_name, weight.numel(), weight.nbytes))
        return self.kernels.linear(weight, bias)

    def dense_weight(self, projection: Projection) -> Tensor:
        """A projection's weight in the model's dtype, even if it is stored quantised."""
        self._count([projection], "dense", UnquantizedLinearMethod())
        if self.reader.device.type == "meta":
            return self.reader.read(projection.weight)
        weight, _ = self._method_for([projection]).read([projection], self.reader)
        return weight if isinstance(weight, Tensor) else weight.dequantize().to(self.reader.dtype)

    def experts(
        self, experts: Sequence[Expert], per_token: int, activation: Callable[[Tensor], Tensor] | None
    ) -> Experts:
        """Loads experts of one shape as one layer. See `Kernels.experts`."""
        (up, down), reader, count = experts[0], self.reader, len(experts)
        up_method = self._count(up, "experts", copies=count, share=per_token / count)
        down_method = self._count([down], "experts", copies=count, share=per_token / count)
        self._expert_width = max(
            self._expert_width, per_token * (3 * len(down.inputs.keep) + down.outputs.size)
        )
        if reader.device.type == "meta":
            return lambda x, *_: x
        ups = (up_method.read(each.up, reader) for each in experts)
        downs = (down_method.read([each.down], reader) for each in experts)
        layer = self.kernels.experts(count, ups, downs, activation, reader.dtype)
        reader.release_freed_memory()
        return layer

    def add_cache(
        self, kind: Literal["kv", "latent", "state"], heads: Axis, width: int, window: int = 0
    ) -> CacheEntry:
        """Declares what one layer keeps."""
        dtype = "float8_e4m3fn" if self.spec.kv_cache_dtype == "fp8" else self._dtype_name
        window = window if window < self.spec.max_positions else 0
        layer = LayerCache(
            kind, heads.size, heads.keep, width, "float32" if kind == "state" else dtype, window
        )
        self.caches.append(layer)
        pool = CacheSpec(tuple(self.caches)).retentions.index(layer.retention) if layer.retention else None
        return CacheEntry(len(self.caches) - 1, pool)

    def size(self) -> ShardSize:
        """Of the layers that have been built."""
        return ShardSize(
            self.spec,
            self.shard,
            self.reader.dtype.itemsize,
            self.weight_bytes,
            CacheSpec(tuple(self.caches)),
            tuple(self._matrices),
            self._expert_width,
        )

    @property
    def _dtype_name(self) -> str:
        return str(self.reader.dtype).removeprefix("torch.")

    def _count(
        self,
        projections: Sequence[Projection],
        role: Literal["dense", "experts", "head"],
        method: LinearMethod | None = None,
        copies: int = 1,
        share: float = 1.0,
    ) -> LinearMethod:
        method = method or self._method_for(projections)
        size = copies * method.weight_bytes(projections, self.reader.dtype)
        count = copies * sum(len(each.inputs.keep) * len(each.outputs.keep) for each in projections)
        scheme = method.scheme if isinstance(method, QuantizedLinearMethod) else None
        narrow = scheme and scheme.bits == 8 and scheme.quantized_inputs
        self._matrices.append(
            Matrices(role, scheme.code if scheme and narrow else self._dtype_name, count, size, share)
        )
        self.weight_bytes += size
        return method

    def _method_for(self, projections: Sequence[Projection]) -> LinearMethod:
        scheme, *others = {None if each.plain else self.spec.scheme_of(each.name) for each in projections}
        if others:
            raise SetupError(
                f"the checkpoint quantises {', '.join(each.name for each in projections)} in different ways, "
                "but Baton multiplies them as one: use a checkpoint that treats them alike"
            )
        return QuantizedLinearMethod(scheme) if scheme else UnquantizedLinearMethod()
