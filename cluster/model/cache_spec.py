"""What a rank keeps of a sequence, layer by layer.

A model's layers declare their entries. Allocation, memory accounting, KV transfer and the compatibility check
all read the spec, so none of them spells out a shape.
"""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}
STAGING_ALIGNMENT = 4  # A chunk of any type may start at any token of the staging buffer.
STAGED_STATES = 3  # One travels while the next is copied, and the gaps between chunks need room too.


@dataclass(frozen=True, slots=True)
class Retention:
    """What layers that forget need of a sequence's past. Those of one retention share a sparse pool."""

    window: int  # To compute a token they read this many latest tokens, itself included.
    recurrent: bool = False  # A page is then the state after the page's latest token.

    def first_page(self, position: int, page_size: int) -> int:
        """The first page that the token at `position` reads."""
        return max(0, position + 1 - self.window) // page_size

    def first_kept_page(self, computed: int, page_size: int) -> int:
        """A sequence keeps enough to go on from its last page border, where a cache hit may end."""
        return self.first_page((computed - 1) // page_size * page_size, page_size)

    def kept_pages(self, page_size: int) -> int:
        """The most pages that a sequence holds between steps."""
        return -(-(self.window - 1) // page_size) + 1


RECURRENT = Retention(2, recurrent=True)  # The state after the previous token stands for all before it.


@dataclass(frozen=True, slots=True)
class LayerCache:
    """An entry is one token's keys and values, one token's latent (MLA), or a whole sequence's state."""

    kind: Literal["kv", "latent", "state"]
    heads: int  # in the whole model
    own_heads: range  # those that this rank holds
    width: int  # the numbers in a head's key, latent or state
    dtype: str
    window: int = 0  # The layer reads only this many latest tokens, or all if 0.

    @property
    def retention(self) -> Retention | None:
        """None if every page is kept."""
        return RECURRENT if self.kind == "state" else Retention(self.window) if self.window else None


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """Layers that keep the same. They share a tensor, and travel together."""

    layer: LayerCache
    count: int

    @property
    def head_bytes(self) -> int:
        """Of one entry."""
        layer = self.layer
        return self.count * (2 if layer.kind == "kv" else 1) * layer.width * ITEM_BYTES[layer.dtype]

    @property
    def entry_bytes(self) -> int:
        return len(self.layer.own_heads) * self.head_bytes

    @property
    def model_entry_bytes(self) -> int:
        """Over all ranks, with each head counted once."""
        return self.layer.heads * self.head_bytes

    def entries_in_page(self, page_size: int) -> int:
        return 1 if self.layer.kind == "state" else page_size

    def pool_shape(self, pages: int, page_size: int) -> tuple[int, ...]:
        """The shape of the tensor that holds the pages. A layer of KV has its keys, then its values."""
        heads, width = len(self.layer.own_heads), self.layer.width
        if self.layer.kind == "kv":
            return self.count, 2, pages, heads, page_size, width
        return self.count, pages, heads if self.layer.kind == "state" else page_size, width

    def chunk_shape(self, heads: int, entries: int) -> tuple[int, ...]:
        """The shape of entries in transfer. Heads come first, so that any run of them is contiguous."""
        planes = (self.count, 2) if self.layer.kind == "kv" else (self.count,)
        return heads, *planes, entries, self.layer.width

    def describe(self) -> str:
        layer = self.layer
        what = {"kv": "heads", "latent": "latents", "state": "states"}[layer.kind]
        window = f" in windows of {layer.window}" if layer.window else ""
        return f"{self.count} layers of {layer.dtype} {what} of {layer.width}{window}"


@dataclass(frozen=True)
class CacheSpec:
    layers: tuple[LayerCache, ...]

    @cached_property
    def groups(self) -> tuple[CacheGroup, ...]:
        return tuple(CacheGroup(layer, count) for layer, count in Counter(self.layers).items())

    @cached_property
    def retentions(self) -> tuple[Retention, ...]:
        """One for each sparse pool, in the order of the layers."""
        return tuple(dict.fromkeys(layer.retention for layer in self.layers if layer.retention))

    @property
    def token_groups(self) -> list[CacheGroup]:
        """Those that have an entry for each token. Every decoder has one."""
        return [group for group in self.groups if group.layer.kind != "state"]

    @property
    def dtype(self) -> str:
        return self.token_groups[0].layer.dtype

    @property
    def bytes_per_token(self) -> int:
        """On this rank, for a token that is inside every window."""
        return sum(group.entry_bytes for group in self.token_groups)

    @property
    def model_bytes_per_token(self) -> int:
        return sum(group.model_entry_bytes for group in self.token_groups)

    def page_bytes(self, retention: Retention | None, page_size: int, *, whole_model: bool = False) -> int:
        """One page of a sparse pool, or of the full pool if `retention` is None."""
        return sum(
            group.entries_in_page(page_size) * (group.model_entry_bytes if whole_model else group.entry_bytes)
            for group in self.groups
            if group.layer.retention == retention
        )

    def staged_tokens(self, group: CacheGroup) -> int:
        """The staging buffer counts in tokens. This is what an entry counts as, on every rank alike."""
        token = max(each.model_entry_bytes for each in self.token_groups)
        return -(-group.model_entry_bytes // token)

    @cached_property
    def staged_token_bytes(self) -> int:
        size = max((-(-group.entry_bytes // self.staged_tokens(group)) for group in self.groups), default=0)
        return size + -size % STAGING_ALIGNMENT

    def staging_tokens(self, budget: int) -> int:
        """The size of the staging buffer. A state travels whole, so it may need more than the budget."""
        states = [self.staged_tokens(group) for group in self.groups if group.layer.kind == "state"]
        return budget and max(budget, STAGED_STATES * max(states, default=0))

    def staged_page_tokens(self, retention: Retention | None, page_size: int) -> int:
        """What one page of a pool counts as in a staging buffer."""
        groups = [group for group in self.groups if group.layer.retention == retention]
        return sum(group.entries_in_page(page_size) * self.staged_tokens(group) for group in groups)

    def tier_staging_tokens(self, budget: int, page_size: int) -> int:
        """The size of the cache tiers' staging buffer, which holds `budget` tokens in every layer."""
        largest = max(self.staged_page_tokens(each, page_size) for each in (None, *self.retentions))
        return budget and max(budget * len(self.token_groups), STAGED_STATES * largest)

    def describe(self) -> str:
        """The same text on every rank of every worker that can exchange KV with this one."""
        return ", ".join(group.describe() for group in self.groups)
