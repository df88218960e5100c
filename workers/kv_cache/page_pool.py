"""The pool of KV pages, which is also the prefix cache."""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from typing import Protocol

from cluster.prefixes import extend_keys


class PageHolder(Protocol):
    """What the pool reads and writes of a sequence. `workers.scheduling.sequence` explains the fields."""

    tokens: list[int]
    salt: bytes
    pages: "array[int]"
    keys: list[bytes]
    computed: int
    published: int

    @property
    def known(self) -> int: ...

    @property
    def skippable(self) -> int: ...


class PagePool:
    """A page is empty, held by sequences, or idle. An idle page stays under its key until room is needed.

    Only a full, written page gets a key, and only pages with a key are shared, so no shared page is written.
    A page may be handed out again the moment it is released, because everything that touches pages (steps,
    copies out, copies in) runs in the order it was planned, and transfers touch only their own buffers.
    """

    def __init__(self, total: int, page_size: int, cache_pages: int = 0) -> None:
        """At most `cache_pages` stay idle, and 0 turns the cache off."""
        self.total = total
        self.page_size = page_size
        self._cache_pages = cache_pages
        # This is a stack, because reusing the latest page keeps a CPU's resident memory small.
        self._empty = list(range(total - 1, -1, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders = [0] * total
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def held(self) -> int:
        return self.total - self.free

    @property
    def cached(self) -> int:
        return len(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def uncached(self, sequence: PageHolder) -> int:
        """The tokens that a sequence with no pages would have to compute."""
        return sequence.known - len(self._hits(sequence)) * self.page_size

    def cost(self, sequence: PageHolder, tokens: int) -> int:
        """The free pages that `reuse` and `grow` would take, for a sequence with no pages."""
        return self.pages_for(tokens) - sum(page not in self._idle for page in self._hits(sequence))

    def unshared(self, sequence: PageHolder) -> int:
        """Counts the pages that only this sequence holds. Shared pages are a prefix, so it bisects."""
        pages, holders = sequence.pages, self._holders
        if not pages or holders[pages[0]] == 1:
            return len(pages)
        return len(pages) - bisect_left(pages, True, key=lambda page: holders[page] == 1)

    def is_held(self, key: bytes) -> bool:
        page = self._page_of.get(key)
        return page is not None and self._holders[page] > 0

    def reuse(self, sequence: PageHolder) -> int:
        """Gives the sequence the cached pages that follow its computed tokens. Returns the tokens saved."""
        if not (hits := self._hits(sequence)):
            return 0
        for index, page in enumerate(hits, sequence.computed // self.page_size):
            self._idle.pop(page, None)
            self._holders[page] += 1
            if index < len(sequence.pages):
                self._drop_holder(sequence.pages[index])
                sequence.pages[index] = page
            else:
                sequence.pages.append(page)
        before, sequence.computed = sequence.computed, (index + 1) * self.page_size
        return sequence.computed - before

    def grow(self, sequence: PageHolder, tokens: int) -> bool:
        """Gives the sequence pages for `tokens` in all. If too few are free, it gives none."""
        missing = self.pages_for(tokens) - len(sequence.pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            page = self._empty.pop() if self._empty else self._evict()
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def publish(self, sequence: PageHolder) -> None:
        """Adds the sequence's full pages to the prefix cache. Their writes must already be planned."""
        full = min(sequence.computed, len(sequence.tokens)) // self.page_size
        if full > sequence.published and self._cache_pages:
            extend_keys(sequence.keys, sequence.tokens, sequence.salt, self.page_size)
            for index in range(sequence.published, full):
                key, page = sequence.keys[index], sequence.pages[index]
                if self._page_of.setdefault(key, page) == page:
                    self._key_of[page] = key
            sequence.published = full

    def release(self, sequence: PageHolder) -> None:
        """Takes back a sequence's pages. Its last page, useless without the rest, is evicted first."""
        while sequence.pages:
            self._drop_holder(sequence.pages.pop())
        sequence.computed = sequence.published = 0
        while len(self._idle) > self._cache_pages:
            self._empty.append(self._evict())

    def slots(self, sequence: PageHolder, start: int, stop: int) -> list[int]:
        size, pages = self.page_size, sequence.pages
        return [pages[position // size] * size + position % size for position in range(start, stop)]

    def _hits(self, sequence: PageHolder) -> list[int]:
        hits: list[int] = []
        if self._cache_pages:
            extend_keys(sequence.keys, sequence.tokens, sequence.salt, self.page_size)
            for index in range(sequence.computed // self.page_size, sequence.skippable // self.page_size):
                if (page := self._page_of.get(sequence.keys[index])) is None:
                    break
                hits.append(page)
        return hits

    def _drop_holder(self, page: int) -> None:
        self._holders[page] -= 1
        if self._holders[page]:
            return
        if page in self._key_of:
            self._idle[page] = None
        else:
            self._empty.append(page)

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
