"""The pages of layers that forget: sliding windows and recurrent states.

A sequence's table here is numbered like its table in the full pool, but holds only the pages that its next
tokens read, and 0 elsewhere. A page that it lets go stays in the prefix cache, and is the first to be evicted
unless it belongs to a checkpoint: a page border from which another request is likely to go on.

Taking a page for a step never fails, because a sequence is first promised the most that it can hold.
Sequences too short to let a page go count their common prefix once. A longer one will need pages of its own.
"""

from array import array
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from cluster.model.cache_spec import Retention
from workers.kv_cache.allocator import PageAllocator


@dataclass(frozen=True, slots=True)
class SparseLimits:
    retention: Retention
    pages: int  # with page 0, and those that are held only during a step
    capacity: int  # the pages that may be promised
    cache_pages: int  # the most idle pages


@dataclass(slots=True)
class _Holding:
    promised: int = 0
    table: "array[int]" = field(default_factory=lambda: array("i"))
    first: int = 0  # It holds no page before this one.
    checkpoints: set[int] = field(default_factory=set)  # each as the number of pages before it
    borrowed: list[int] = field(default_factory=list)  # its cache hits, while it is too short to let one go


class SparsePool:
    def __init__(self, limits: SparseLimits, page_size: int) -> None:
        self.retention, self._size, self._capacity = limits.retention, page_size, limits.capacity
        self.allocator = PageAllocator(range(1, limits.pages), limits.cache_pages)
        self._kept = limits.retention.kept_pages(page_size)
        self._holdings: dict[Hashable, _Holding] = {}
        self._promised = 0
        self._borrowers: Counter[int] = Counter()

    @property
    def free_sequences(self) -> int | None:
        """How many more sequences like the present ones fit, or None if there are none to judge by."""
        if not self._promised:
            return None
        return (self._capacity - self._promised) * len(self._holdings) // self._promised

    def shortfall(self, owner: Hashable, pages: int) -> int:
        """How many more pages must be promised for a sequence that is `pages` long."""
        if not (holding := self._holdings.get(owner)):
            return min(pages, self._kept)
        if pages < self._kept:
            return max(0, pages - holding.promised)
        return self._kept - holding.promised + sum(self._borrowers[page] > 1 for page in holding.borrowed)

    def can_promise(self, pages: int) -> bool:
        return self._promised + pages <= self._capacity

    def promise(self, owner: Hashable, pages: int) -> None:
        holding = self._holding(owner)
        if pages >= self._kept:
            self._borrow(holding, [])
        more = self.shortfall(owner, pages)
        holding.promised += more
        self._promised += more

    def table(self, owner: Hashable) -> "array[int]":
        return self._holdings[owner].table

    def longest_hit(self, has: Callable[[int], bool], pages: int, least: int) -> int:
        """The last page border up to `pages` for which a cache `has` the pages, or else at most `least`."""
        index = pages - 1
        while pages > least and index >= self.first_page(pages):
            if not has(index):
                pages = index
            index -= 1
        return pages

    def reuse(self, owner: Hashable, keys: list[bytes], pages: int) -> None:
        """Moves a sequence on to the border that `longest_hit` gave."""
        holding, first = self._holding(owner), self.first_page(pages)
        hits = [self.allocator.page_of[key] for key in keys[first:pages]]
        for page in hits:
            self.allocator.share(page)
        self._drop_before(holding, len(holding.table))
        holding.table, holding.first = array("i", [0] * first + hits), first
        holding.checkpoints.add(pages)
        self._borrow(holding, hits if holding.promised < self._kept else [])

    def mark(self, owner: Hashable, pages: int) -> None:
        """Makes a checkpoint of the border after `pages`."""
        self._holding(owner).checkpoints.add(pages)

    def cover(self, owner: Hashable, start: int, stop: int) -> None:
        """Gives a sequence the pages for the entries of these positions. Of states, only the last is due."""
        holding, size = self._holdings[owner], self._size
        if stop > len(holding.table) * size:
            needed = self.retention.first_page(start, size)
            self._drop_before(holding, min(needed, self.retention.first_kept_page(stop, size)))
            last = (stop - 1) // size
            first = last if self.retention.recurrent else max(len(holding.table), start // size)
            holding.table.extend([0] * (first - len(holding.table)))
            holding.table.extend([self.allocator.take() for _ in range(first, last + 1)])

    def save_states(self, owner: Hashable, start: int, stop: int) -> None:
        """While pages are free, has a step keep the state at the checkpoints and the last border in it."""
        holding, last = self._holdings[owner], (stop - 1) // self._size
        for border in (*holding.checkpoints, last):
            if start // self._size < border <= last and not holding.table[border - 1] and self.allocator.free:
                holding.table[border - 1] = self.allocator.take()

    def publish(self, owner: Hashable, keys: list[bytes], pages: range) -> None:
        holding = self._holdings[owner]
        for index in range(max(pages.start, holding.first), pages.stop):
            if page := holding.table[index]:
                self.allocator.publish(keys[index], page)
                if self._is_wanted(holding, index):
                    self.allocator.keep(page)

    def slide(self, owner: Hashable, computed: int) -> None:
        """Lets go of the pages that a sequence no longer needs."""
        self._drop_before(self._holdings[owner], self.retention.first_kept_page(computed, self._size))

    def release(self, owner: Hashable) -> None:
        """A sequence's last border is a checkpoint, since the conversation's next turn goes on from there."""
        if holding := self._holdings.pop(owner, None):
            self._borrow(holding, [])
            self._promised -= holding.promised
            for page in filter(None, holding.table[holding.first :]):
                self.allocator.keep(page)
                self.allocator.drop(page)

    def _holding(self, owner: Hashable) -> _Holding:
        if owner not in self._holdings:
            self._holdings[owner] = _Holding()
        return self._holdings[owner]

    def _borrow(self, holding: _Holding, pages: list[int]) -> None:
        """Of all sequences that borrow a page, only one counts it in its promise."""
        for page in holding.borrowed:
            self._borrowers[page] -= 1
            self._promised += self._borrowers[page] > 0
        for page in pages:
            self._promised -= self._borrowers[page] > 0
            self._borrowers[page] += 1
        holding.borrowed = pages

    def first_page(self, border: int) -> int:
        """The first page that a sequence needs to go on from a border."""
        return self.retention.first_page(border * self._size, self._size)

    def _is_wanted(self, holding: _Holding, index: int) -> bool:
        return any(self.first_page(border) <= index < border for border in holding.checkpoints)

    def _drop_before(self, holding: _Holding, stop: int) -> None:
        for index in range(holding.first, min(stop, len(holding.table))):
            if page := holding.table[index]:
                holding.table[index] = 0
                if wanted := self._is_wanted(holding, index):
                    self.allocator.keep(page)
                self.allocator.drop(page, evict_first=not wanted)
        holding.first = max(holding.first, stop)
