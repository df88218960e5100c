"""What a layer needs in order to build itself on one rank."""

from dataclasses import dataclass, field

from torch import Tensor

from cluster.model.cache_spec import CacheSpec, LayerCache
from cluster.model.sharding import Shard
from cluster.model.spec import ModelSpec
from workers.kernels.interface import Kernels
from workers.layers.linear import Linear, LinearMethod, Projection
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
    linear_method: LinearMethod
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
        self.weight_bytes += self.linear_method.weight_bytes(projections, self.reader.dtype)
        linear = self.linear_method.load(projections, self.reader, self.kernels, gated=gated)
        self.reader.release_freed_memory()
        return linear

    def add_cache(self, head_dim: int, window: int) -> int:
        """Declares one layer's KV, and returns its index in the cache."""
        self._caches.append(LayerCache(head_dim, str(self.reader.dtype).removeprefix("torch."), window))
        return len(self._caches) - 1

    def cache_spec(self) -> CacheSpec:
        return CacheSpec(tuple(self._caches), self.shard.kv_heads)
