"""The pool of KV pages, which is also the prefix cache."""

from collections import OrderedDict

from cluster.prefixes import extend_keys
from workers.scheduling.sequence import Sequence


class PagePool:
    """A page is empty, held by sequences, or idle: held by none, but kept under its key until room is needed.

    Only a full, written page gets a key, and only pages with a key are shared, so no shared page is written.
    A page may be handed out again the moment it is released, because everything that touches pages (steps,
    copies out, copies in) runs in the order it was planned, and transfers touch only their own buffers.
    """

    def __init__(self, total: int, page_size: int, cache_pages: int = 0) -> None:
        """At most `cache_pages` stay idle, and 0 turns the cache off."""
        self.total = total
        self.page_size = page_size
        self._cache_pages = cache_pages
        # A stack: reusing the latest page keeps the part of the pool that was ever touched small.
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

    def uncached(self, sequence: Sequence) -> int:
        """The tokens that a sequence with no pages would have to compute."""
        return sequence.known - len(self._hits(sequence)) * self.page_size

    def cost(self, sequence: Sequence, tokens: int) -> int:
        """The free pages that `reuse` and `grow` would take, for a sequence with no pages."""
        return self.pages_for(tokens) - sum(page not in self._idle for page in self._hits(sequence))

    def reuse(self, sequence: Sequence) -> int:
        """Moves `computed` past the pages that the cache has next, and returns by how many tokens."""
        if not (hits := self._hits(sequence)):
            return 0
        for index, page in enumerate(hits, sequence.computed // self.page_size):
            self._idle.pop(page, None)
            self._holders[page] += 1
            if index < len(sequence.pages):
                self._let_go(sequence.pages[index])
                sequence.pages[index] = page
            else:
                sequence.pages.append(page)
        before, sequence.computed = sequence.computed, (index + 1) * self.page_size
        return sequence.computed - before

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Gives `sequence` room for `tokens` in all, or nothing."""
        missing = self.pages_for(tokens) - len(sequence.pages)
        if missing > self.free:
            return False
        for _ in range(missing):
            page = self._empty.pop() if self._empty else self._evict()
            self._holders[page] = 1
            sequence.pages.append(page)
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offers its full pages to others. Call it only once the writes are planned, and so will happen."""
        full = min(sequence.computed, len(sequence.tokens)) // self.page_size
        if full > sequence.published and self._cache_pages:
            extend_keys(sequence.keys, sequence.tokens, sequence.salt, self.page_size)
            for index in range(sequence.published, full):
                key, page = sequence.keys[index], sequence.pages[index]
                if self._page_of.setdefault(key, page) == page:
                    self._key_of[page] = key
            sequence.published = full

    def release(self, sequence: Sequence) -> None:
        """Idempotent. The last page is the first to be evicted, since it is no use without the others."""
        while sequence.pages:
            self._let_go(sequence.pages.pop())
        sequence.computed = sequence.published = 0
        while len(self._idle) > self._cache_pages:
            self._empty.append(self._evict())

    def slots(self, sequence: Sequence, start: int, stop: int) -> list[int]:
        size, pages = self.page_size, sequence.pages
        return [pages[position // size] * size + position % size for position in range(start, stop)]

    def _hits(self, sequence: Sequence) -> list[int]:
        hits: list[int] = []
        if self._cache_pages:
            extend_keys(sequence.keys, sequence.tokens, sequence.salt, self.page_size)
            for index in range(sequence.computed // self.page_size, sequence.skippable // self.page_size):
                if (page := self._page_of.get(sequence.keys[index])) is None:
                    break
                hits.append(page)
        return hits

    def _let_go(self, page: int) -> None:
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
