"""What a rank keeps for each token, layer by layer.

A model's attention layers declare their entries. Allocation, memory accounting, KV transfer and the
compatibility check all read the spec, so none of them spells out a shape.
"""

from dataclasses import dataclass

from cluster.errors import SetupError

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}


@dataclass(frozen=True, slots=True)
class LayerCache:
    """One layer's keys and values."""

    head_dim: int
    dtype: str
    window: int = 0  # The layer reads only this many latest tokens, or all if 0. Older pages are kept too.


@dataclass(frozen=True, slots=True)
class CacheSpec:
    layers: tuple[LayerCache, ...]
    heads: range  # The KV heads that this rank holds, numbered across the whole model.

    def __post_init__(self) -> None:
        if len({(layer.head_dim, layer.dtype) for layer in self.layers}) != 1:
            raise SetupError("the model's layers differ in head size or type, and one pool cannot hold both")

    @property
    def dtype(self) -> str:
        return self.layers[0].dtype

    @property
    def bytes_per_head_token(self) -> int:
        return sum(2 * layer.head_dim * ITEM_BYTES[layer.dtype] for layer in self.layers)

    @property
    def bytes_per_token(self) -> int:
        return len(self.heads) * self.bytes_per_head_token

    def pool_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        """The shape of the tensor that holds the pages. Each layer has its keys, then its values."""
        return len(self.layers), 2, pages, len(self.heads), page_size, self.layers[0].head_dim

    def chunk_shape(self, heads: int, tokens: int) -> tuple[int, ...]:
        """The shape of KV in transfer. Heads come first, so that any run of them is contiguous."""
        return heads, len(self.layers), 2, tokens, self.layers[0].head_dim

    def describe(self) -> str:
        """The same text on every rank of every worker that can exchange KV with this one."""
        windows = sorted({layer.window for layer in self.layers} - {0})
        shape = f"{len(self.layers)} layers of {self.dtype} heads of {self.layers[0].head_dim}"
        return f"{shape}, windows {windows}" if windows else shape
