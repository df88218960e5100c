"""Rank 0's account of host memory and of the staging buffer. It orders copies, and moves no byte itself."""

from collections.abc import Callable

from protos.rank_pb2 import Operation, PageCopy
from workers.kv_cache.allocator import PageAllocator
from workers.kv_cache.staging_space import StagingSpace
from workers.kv_cache.tiers.layout import Entry, TierLayout

Ended = Callable[[bool], None]  # It takes whether every rank succeeded, and runs on the engine's thread.
Launch = Callable[[Operation, Ended | None], None]  # adds an operation to the next orders


class HostPages:
    """Slots are kept and evicted as the device's pages are. Whoever copies to or from a slot holds it."""

    def __init__(self, layout: TierLayout, launch: Launch) -> None:
        self.pools = layout.pools
        self.slots = [PageAllocator(range(pool.slots), pool.kept) for pool in layout.pools]
        self.launch = launch
        self._space = StagingSpace(layout.staging_tokens)

    def has(self, entry: Entry) -> bool:
        return entry[1] in self.slots[entry[0]].page_of

    def hold(self, entry: Entry) -> int | None:
        slots = self.slots[entry[0]]
        if (slot := slots.page_of.get(entry[1])) is not None:
            slots.share(slot)
        return slot

    def staging_room(self, pool: int) -> int:
        """The most pages that one copy may have now."""
        return self._space.largest_gap() // self.pools[pool].staged_tokens

    def stage(self, pool: int, pages: list[int], slots: list[int]) -> PageCopy:
        offset = self._space.allocate(len(pages) * self.pools[pool].staged_tokens)
        assert offset is not None
        return PageCopy(pool=pool, offset=offset, pages=pages, slots=slots)

    def unstage(self, copy: PageCopy) -> None:
        self._space.release(copy.offset)
