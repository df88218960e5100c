"""How the pages of each pool lie in a worker's host memory. Every rank works out the same."""

from collections.abc import Sequence
from dataclasses import dataclass

from cluster.model.cache_spec import CacheSpec

Entry = tuple[int, bytes]  # a pool, where 0 is the full one, and a page's key


@dataclass(frozen=True, slots=True)
class PoolLayout:
    """A slot holds one page: each group of the pool in turn, and in each group every head of the model."""

    groups: tuple[int, ...]
    page_bytes: int  # 0 for the full pool of a model whose layers all forget
    staged_tokens: int  # what a page counts as in the staging buffer
    start: int  # of its first slot, in bytes
    slots: int
    kept: int  # the most slots that stay filled, as the host tier
    in_transit: int  # the most slots that may wait for the disk, in each direction


@dataclass(frozen=True, slots=True)
class TierLayout:
    pools: tuple[PoolLayout, ...]
    staging_tokens: int
    bytes_per_page: float  # of the full pool, with its share of the sparse pools

    @property
    def host_bytes(self) -> int:
        return sum(pool.slots * pool.page_bytes for pool in self.pools)


def tier_layout(
    cache: CacheSpec, page_size: int, pages: Sequence[int], staging_tokens: int, host_bytes: int
) -> TierLayout:
    """Divides `host_bytes` among the pools as the device is divided. `pages` has their sizes there."""
    retentions = [None, *cache.retentions]
    sizes = [cache.page_bytes(each, page_size, whole_model=True) for each in retentions]
    device_bytes = sum(count * size for count, size in zip(pages, sizes, strict=True))
    pools, start = [], 0
    for retention, count, size in zip(retentions, pages, sizes, strict=True):
        staged = cache.staged_page_tokens(retention, page_size)
        kept, in_transit = (count * host_bytes // device_bytes, staging_tokens // staged) if size else (0, 0)
        groups = tuple(n for n, group in enumerate(cache.groups) if group.layer.retention == retention)
        pools.append(PoolLayout(groups, size, staged, start, max(kept, 2 * in_transit), kept, in_transit))
        start += pools[-1].slots * size
    return TierLayout(tuple(pools), staging_tokens, device_bytes / pages[0])
