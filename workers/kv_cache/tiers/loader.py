"""Brings a sequence's prefix back from the tiers, while steps go on without that sequence.

A page goes from disk to a slot, from there to the staging buffer, and between two steps to the device. The
pages get their keys only when the load ends, and the sequence then finds them as it finds any cached pages.
Whatever fails to come is computed.
"""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from cluster.control.counters import Counters
from protos.rank_pb2 import Operation, PageCopy
from workers.kv_cache.page_pool import PageHolder, PagePool
from workers.kv_cache.tiers.disk import DiskPages
from workers.kv_cache.tiers.host import HostPages
from workers.kv_cache.tiers.layout import Entry
from workers.kv_cache.tiers.saver import Saver

DEVICE, HOST, DISK = "device", "host", "disk"


@dataclass(eq=False, slots=True)
class _Page:
    load: "_Load"
    entry: Entry
    index: int  # in the sequence
    page: int  # on the device
    tier: str
    slot: int = -1


@dataclass(eq=False)
class _Load:
    sequence: PageHolder
    border: int  # It ends here, or at an earlier page that cannot be had.
    pages: list[_Page] = field(default_factory=list)
    entries: set[Entry] = field(default_factory=set)  # of those pages
    missing: set[_Page] = field(default_factory=set)  # These are not on the device yet.
    wanted: deque[_Page] = field(default_factory=deque)  # These have no slot yet.
    held: list[tuple[int, int]] = field(default_factory=list)  # device pages that are not the sequence's own
    over: bool = False


class Loader:
    def __init__(
        self,
        pool: PagePool,
        host: HostPages,
        disk: DiskPages | None,
        savers: Mapping[int, Saver],
        counters: Counters,
    ) -> None:
        self._counters = counters
        self._pool, self._host, self._disk, self._savers = pool, host, disk, savers
        self._loads: dict[PageHolder, _Load] = {}
        self._in_host: list[deque[_Page]] = [deque() for _ in pool.allocators]  # These wait for staging room.
        self._fetched: list[tuple[PageCopy, list[_Page]]] = []
        self._restores: list[PageCopy] = []
        self._from_disk = Counter[int]()  # by pool: the slots that reads have taken

    def find(self, sequence: PageHolder) -> dict[tuple[int, int], str]:
        """By pool and place in the sequence: the tier of each page that its longest cached prefix needs."""
        pool, keys = self._pool, sequence.keys
        first = border = sequence.computed // pool.page_size
        while border < sequence.skippable // pool.page_size and self._tier_of((0, keys[border])):
            border += 1
        border = pool.common_border(first, border, lambda n, index: bool(self._tier_of((n, keys[index]))))
        starts = [first, *(sparse.first_page(border) for sparse in pool.sparse)] if border > first else []
        places = ((number, index) for number, start in enumerate(starts) for index in range(start, border))
        return {(number, index): self._tier_of((number, keys[index])) for number, index in places}

    def begin(self, sequence: PageHolder, found: Mapping[tuple[int, int], str]) -> None:
        pool, load = self._pool, _Load(sequence, max(index for _, index in found) + 1)
        # The sequence's own promise covers the sparse pages to load, but not beside those that it has.
        extra = [sum(map(bool, sparse.table(sequence))) for sparse in pool.sparse]
        if not all(sparse.can_promise(pages) for sparse, pages in zip(pool.sparse, extra, strict=True)):
            return
        for sparse, pages in zip(pool.sparse, extra, strict=True):
            sparse.promise(load, pages)
        # What the device has is held first, or taking a page could evict it.
        for (number, index), tier in sorted(found.items(), key=lambda item: item[1] != DEVICE):
            self._add_page(load, (number, sequence.keys[index]), index, tier)
        self._loads[sequence], sequence.loading = load, True

    def brings(self, entry: Entry) -> bool:
        return any(entry in load.entries for load in self._loads.values())

    def forget(self, sequence: PageHolder) -> None:
        if load := self._loads.pop(sequence, None):
            self._close(load)

    def end_loads(self) -> list[tuple[PageHolder, int]]:
        self._drop_orphans()
        for copy, pages in self._fetched:
            copy.pages[:] = [-1 if page.load.over else page.page for page in pages]
            self._restores.append(copy)
            for page in pages:
                page.load.missing.discard(page)
        self._fetched.clear()
        stalled = self._disk is not None and self._disk.is_stalled()
        ended = [
            load
            for load in self._loads.values()
            if not load.missing
            or (stalled and (load.wanted or any(page.tier == DISK for page in load.missing)))
        ]
        return [(load.sequence, self._end(load)) for load in ended]

    def restored_pages(self) -> list[int]:
        return [page for copy in self._restores if copy.pool == 0 for page in copy.pages]

    def launch(self) -> bool:
        """Returns whether a load has ended with no copy left to wake the engine."""
        self._drop_orphans()
        for copy in self._restores:
            self._host.launch(Operation(restore=copy), None)
            self._host.unstage(copy)  # Every later copy comes after it in the orders.
        self._restores.clear()
        for load in self._loads.values():
            self._find_slots(load)
        for number, waiting in enumerate(self._in_host):
            self._fetch(number, waiting)
        return any(not load.missing for load in self._loads.values())

    def _tier_of(self, entry: Entry) -> str:
        """The empty string if no tier has it."""
        number, key = entry
        if key in self._pool.allocators[number].page_of or number not in self._savers:
            return DEVICE
        if self._host.has(entry) or self._savers[number].will_keep(key):
            return HOST
        return DISK if self._disk and self._disk.has(entry) else ""

    def _add_page(self, load: _Load, entry: Entry, index: int, tier: str) -> None:
        number, allocator = entry[0], self._pool.allocators[entry[0]]
        if (cached := allocator.page_of.get(entry[1])) is not None:
            allocator.share(cached)
            load.held.append((number, cached))
            return
        page = _Page(load, entry, index, allocator.take() if number else load.sequence.pages[index], tier)
        load.pages.append(page)
        load.entries.add(entry)
        if number:
            load.held.append((number, page.page))
        if tier != DEVICE:  # Otherwise the pool's pages hold nothing, and this one only needs its key.
            load.missing.add(page)
            if not self._take_from_host(page):
                load.wanted.append(page)

    def _take_from_host(self, page: _Page) -> bool:
        if (slot := self._host.hold(page.entry)) is not None:
            page.slot, page.tier = slot, HOST
            self._in_host[page.entry[0]].append(page)
        return slot is not None

    def _find_slots(self, load: _Load) -> None:
        reads: list[_Page] = []
        while load.wanted:
            page, number = load.wanted[0], load.wanted[0].entry[0]
            if page in load.missing and not self._take_from_host(page):
                slots = self._host.slots[number]
                if self._savers[number].will_keep(page.entry[1]):
                    break
                if not (self._disk and self._disk.has(page.entry)):
                    self._give_up(page)
                elif self._from_disk[number] < self._host.pools[number].in_transit and slots.free:
                    page.slot, page.tier = slots.take(), DISK
                    self._from_disk[number] += 1
                    reads.append(page)
                else:
                    break
            load.wanted.popleft()
        if self._disk and reads:
            self._disk.read([(page.entry, page.slot) for page in reads], partial(self._read, reads))

    def _read(self, pages: list[_Page], place: int, succeeded: bool) -> None:
        if succeeded:
            self._in_host[pages[place].entry[0]].append(pages[place])
        else:
            self._free_slot(pages[place])
            self._give_up(pages[place])

    def _fetch(self, number: int, waiting: deque[_Page]) -> None:
        pages: list[_Page] = []
        room = self._host.staging_room(number) if waiting else 0
        while waiting and len(pages) < room:
            if (page := waiting.popleft()) in page.load.missing:
                pages.append(page)
            else:
                self._free_slot(page)
        if pages:
            copy = self._host.stage(number, [page.page for page in pages], [page.slot for page in pages])
            self._host.launch(Operation(fetch=copy), partial(self._staged, copy, pages))

    def _staged(self, copy: PageCopy, pages: list[_Page], succeeded: bool) -> None:
        for page in pages:
            self._free_slot(page)
        if succeeded:
            self._fetched.append((copy, pages))
        else:
            self._host.unstage(copy)
            for page in pages:
                self._give_up(page)

    def _free_slot(self, page: _Page) -> None:
        self._from_disk[page.entry[0]] -= page.tier == DISK
        self._host.slots[page.entry[0]].drop(page.slot, evict_first=not page.load.over)

    def _give_up(self, page: _Page) -> None:
        """The pages after it are useless. Sparse pages serve only one border, so then all are."""
        load = page.load
        if page in load.missing:
            load.border = 0 if self._pool.sparse else min(load.border, page.index)
            load.missing = {each for each in load.missing if each.index < load.border}

    def _drop_orphans(self) -> None:
        for sequence in [sequence for sequence in self._loads if not sequence.loading]:
            self.forget(sequence)

    def _end(self, load: _Load) -> int:
        if load.missing:
            self._give_up(min(load.missing, key=lambda page: page.index))
        pages = [page for page in load.pages if page.index < load.border]
        for page in pages:
            allocator = self._pool.allocators[page.entry[0]]
            allocator.publish(page.entry[1], page.page)
            allocator.keep(page.page)
        load.sequence.loading, tokens = False, self._pool.reuse(load.sequence)
        self._count([page for page in pages if page.tier != DEVICE], tokens)
        self.forget(load.sequence)
        return tokens

    def _count(self, pages: list[_Page], tokens: int) -> None:
        """A sparse page stands for all the tokens before it, so the slowest tier that gave one gets those."""
        loaded = Counter[str]()
        for page in pages:
            loaded[page.tier] += self._pool.page_size * (page.entry[0] == 0)
        if sparse := {page.tier for page in pages if page.entry[0]}:
            loaded[DISK if DISK in sparse else HOST] += tokens - loaded.total()
        # Without a host tier, a page in host memory is only passing through on its way to disk.
        from_host = loaded[HOST] if any(pool.kept for pool in self._host.pools) else 0
        self._counters.host_loaded_tokens += from_host
        self._counters.disk_loaded_tokens += loaded.total() - from_host

    def _close(self, load: _Load) -> None:
        load.over, load.missing = True, set()
        for number, page in reversed(load.held):
            self._pool.allocators[number].drop(page)
        for sparse in self._pool.sparse:
            sparse.release(load)
