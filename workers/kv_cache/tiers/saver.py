"""Takes pages from the device to the tiers.

A page goes to the host tier when the device evicts it, so that the two add up. It goes to disk as soon as it
is full, so that it outlives the worker. No step waits for either: a page that is about to be overwritten, and
finds no room in the staging buffer, is simply not saved.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import islice

from protos.rank_pb2 import Operation, PageCopy
from workers.kv_cache.allocator import PageWatcher
from workers.kv_cache.page_pool import PagePool
from workers.kv_cache.tiers.disk import DiskPages
from workers.kv_cache.tiers.host import HostPages
from workers.kv_cache.tiers.layout import Entry


@dataclass(frozen=True, slots=True)
class _Saving:
    key: bytes
    slot: int
    to_disk: bool


class Saver(PageWatcher):
    """Watches one pool. Only the full pool's pages can be evicted long before they are overwritten."""

    def __init__(self, pool: PagePool, number: int, host: HostPages, disk: DiskPages | None) -> None:
        self._number, self._host, self._disk = number, host, disk
        self._device, self._slots, self._layout = (
            pool.allocators[number],
            host.slots[number],
            host.pools[number],
        )
        self._kept: set[int] = set()
        self._fresh: set[int] = set()  # A copy in this turn would come before their last write.
        self._evicted: dict[int, bytes] = {}  # These still hold their KV.
        self._unwritten: dict[int, bytes] = {}  # These are cached, and not on disk.
        self._on_the_way: set[bytes] = set()  # to a slot
        self._writing = 0
        self._device.watcher = self

    @property
    def unsaved(self) -> int:
        return len(self._on_the_way) + len(self._unwritten) + self._writing

    def will_keep(self, key: bytes) -> bool:
        """Whether the page is on its way to the host tier."""
        return bool(self._layout.kept) and key in self._on_the_way

    def published(self, page: int) -> None:
        self._fresh.add(page)

    def worth_keeping(self, page: int, key: bytes) -> None:
        self._kept.add(page)
        if self._lacks_file(key) and key not in self._on_the_way:
            self._unwritten[page] = key

    def evicted(self, page: int, key: bytes) -> None:
        wanted, unwritten = page in self._kept and page not in self._fresh, self._unwritten.pop(page, None)
        self._kept.discard(page)
        if (slot := self._host.hold(self._entry(key))) is not None:
            self._slots.drop(slot)  # It was the first to go while the device had it too.
        if wanted and key not in self._on_the_way and (unwritten or (self._layout.kept and slot is None)):
            self._evicted[page] = key
            self._on_the_way.add(key)

    def save_evicted(self, overwritten: Callable[[], set[int]]) -> None:
        if not self._evicted:
            return
        doomed = self._evicted.keys() & overwritten() if self._number == 0 else set(self._evicted)
        pages = sorted(self._evicted, key=lambda page: page not in doomed)
        if not self._layout.kept:
            del pages[self._layout.in_transit - self._writing :]
        self._copy_out(self._evicted, pages)
        for page in doomed & self._evicted.keys():
            self._on_the_way.remove(self._evicted.pop(page))

    def write_through(self) -> None:
        """Ends the turn."""
        ready = (page for page in self._unwritten if page not in self._fresh)
        pages = list(islice(ready, self._layout.in_transit - self._writing))
        self._on_the_way.update(self._copy_out(self._unwritten, pages))
        self._fresh.clear()

    def _copy_out(self, queue: dict[int, bytes], pages: list[int]) -> list[bytes]:
        """Moves as many of `pages` as fit from `queue` to slots, and returns their keys."""
        if not (pages := pages and pages[: min(self._host.staging_room(self._number), self._slots.free)]):
            return []
        savings = []
        for key in map(queue.pop, pages):
            to_disk = self._lacks_file(key) and self._writing < self._layout.in_transit
            self._writing += to_disk
            savings.append(_Saving(key, self._slots.take(), to_disk))
        copy = self._host.stage(self._number, pages, [saving.slot for saving in savings])
        self._host.launch(Operation(save=copy), partial(self._copied, copy, savings))
        return [saving.key for saving in savings]

    def _copied(self, copy: PageCopy, savings: list[_Saving], succeeded: bool) -> None:
        self._host.unstage(copy)
        for saving in savings:
            self._on_the_way.remove(saving.key)
            if succeeded:
                self._slots.publish(saving.key, saving.slot)
        writes = [saving for saving in savings if saving.to_disk and succeeded]
        self._let_go(saving for saving in savings if not (saving.to_disk and succeeded))
        if self._disk and writes:
            pages = [(self._entry(saving.key), saving.slot) for saving in writes]
            self._disk.write(pages, partial(self._let_go, writes))

    def _let_go(self, savings: Iterable[_Saving]) -> None:
        for saving in savings:
            self._writing -= saving.to_disk
            self._slots.drop(saving.slot, evict_first=saving.key in self._device.page_of)

    def _lacks_file(self, key: bytes) -> bool:
        return self._disk is not None and not self._disk.has(self._entry(key))

    def _entry(self, key: bytes) -> Entry:
        return self._number, key
