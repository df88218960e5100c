"""What a layer needs in order to build itself on one rank."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cluster.errors import SetupError
from cluster.model.cache_spec import CacheSpec, LayerCache
from cluster.model.sharding import Shard
from cluster.model.spec import ModelSpec
from workers.kernels.interface import Kernels
from workers.layers.linear import Linear, LinearMethod, Projection, UnquantizedLinearMethod
from workers.layers.quantization.method import QuantizedLinearMethod
from workers.layers.weights import WeightReader, WeightSlice
from workers.process.groups import Group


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
    _caches: list[LayerCache] = field(default_factory=list)

    def parameter(self, name: str, *shape: int, keep: range | None = None) -> Tensor:
        """Loads the rows `keep`, or all rows, of a tensor that is not a linear layer's."""
        tensor = self.reader.read(WeightSlice(name, shape, range(shape[0]) if keep is None else keep))
        self.weight_bytes += tensor.nbytes
        return tensor

    def linear(self, *projections: Projection, gated: bool = False) -> Linear:
        """Loads projections of one input as one layer. See `LinearMethod.load`."""
        method = self._method_for(projections)
        self.weight_bytes += method.weight_bytes(projections, self.reader.dtype)
        linear = method.load(projections, self.reader, self.kernels, gated=gated)
        self.reader.release_freed_memory()
        return linear

    def add_cache(self, head_dim: int, window: int) -> int:
        """Declares one layer's KV, and returns its index in the cache."""
        dtype = torch.float8_e4m3fn if self.spec.kv_cache_dtype == "fp8" else self.reader.dtype
        self._caches.append(LayerCache(head_dim, str(dtype).removeprefix("torch."), window))
        return len(self._caches) - 1

    def cache_spec(self) -> CacheSpec:
        return CacheSpec(tuple(self._caches), self.shard.kv_heads)

    def _method_for(self, projections: Sequence[Projection]) -> LinearMethod:
        scheme, *others = {self.spec.scheme_of(each.name) for each in projections}
        if others:
            raise SetupError(
                f"the checkpoint quantises {', '.join(each.name for each in projections)} in different ways, "
                "but Baton multiplies them as one: use a checkpoint that treats them alike"
            )
        return QuantizedLinearMethod(scheme) if scheme else UnquantizedLinearMethod()
