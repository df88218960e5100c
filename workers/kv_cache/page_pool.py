"""The pool of KV pages, which is also the prefix cache."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Protocol

from cluster.prefixes import extend_keys
from workers.kv_cache.allocator import PageAllocator
from workers.kv_cache.sparse_pool import SparseLimits, SparsePool

# A chat template may end a prompt with a few tokens that the next turn's prompt does not repeat.
TEMPLATE_TAIL_TOKENS = 8


class PageHolder(Hashable, Protocol):
    """What the pool reads and writes of a sequence. `workers.scheduling.sequence` explains the fields."""

    tokens: list[int]
    salt: bytes
    prompt_len: int
    pages: "array[int]"
    keys: list[bytes]
    computed: int
    published: int
    loading: bool

    @property
    def known(self) -> int: ...

    @property
    def skippable(self) -> int: ...


class PagePool:
    """A sequence has a page here for all of its tokens, and its `sparse` pools follow along.

    Only a full, written page gets a key, and only pages with a key are shared, so no shared page is written.
    A page may be handed out again the moment it is released, because everything that touches pages (steps,
    copies out, copies in) runs in the order it was planned, and transfers touch only their own buffers.
    """

    def __init__(
        self, total: int, page_size: int, cache_pages: int = 0, sparse: Sequence[SparseLimits] = ()
    ) -> None:
        """At most `cache_pages` stay idle, and 0 turns the cache off."""
        self.total = total
        self.page_size = page_size
        self.sparse = [SparsePool(limits, page_size) for limits in sparse]
        self._caches = cache_pages > 0
        self._pages = PageAllocator(range(total), cache_pages)
        self.allocators = [self._pages, *(pool.allocator for pool in self.sparse)]

    @property
    def free(self) -> int:
        return self._pages.free

    @property
    def held(self) -> int:
        return self.total - self.free

    @property
    def cached(self) -> int:
        return len(self._pages.idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def uncached(self, sequence: PageHolder) -> int:
        """The tokens that a sequence with no pages would have to compute."""
        return sequence.known - len(self._usable(sequence, self._hits(sequence))) * self.page_size

    def cost(self, sequence: PageHolder, tokens: int) -> int:
        """The free pages that `reuse` and `grow` would take, for a sequence with no pages."""
        hits = self._usable(sequence, self._hits(sequence))
        return self.pages_for(tokens) - sum(page not in self._pages.idle for page in hits)

    def unshared(self, sequence: PageHolder) -> int:
        """Counts the pages that only this sequence holds. Shared pages are a prefix, so it bisects."""
        pages, holders = sequence.pages, self._pages.holders
        if not pages or holders[pages[0]] == 1:
            return len(pages)
        return len(pages) - bisect_left(pages, True, key=lambda page: holders[page] == 1)

    def is_held(self, key: bytes) -> bool:
        page = self._pages.page_of.get(key)
        return page is not None and self._pages.holders[page] > 0

    def can_promise(self, *wanted: tuple[PageHolder | None, int]) -> bool:
        """Whether the sparse pools have room for these sequences at these lengths. None is a new one."""
        return all(
            pool.can_promise(sum(pool.shortfall(owner, self.pages_for(tokens)) for owner, tokens in wanted))
            for pool in self.sparse
        )

    def promise(self, sequence: PageHolder, tokens: int) -> None:
        for pool in self.sparse:
            pool.promise(sequence, self.pages_for(tokens))
            pool.mark(sequence, (sequence.prompt_len - TEMPLATE_TAIL_TOKENS) // self.page_size)

    def reuse(self, sequence: PageHolder) -> int:
        """Gives the sequence the cached pages that follow its computed tokens. Returns the tokens saved."""
        if not (found := self._hits(sequence)):
            return 0
        first, hits = sequence.computed // self.page_size, self._usable(sequence, found)
        for pool in self.sparse:
            pool.mark(sequence, first + len(found))  # Requests part ways here, so more may do so.
            if hits:
                pool.reuse(sequence, sequence.keys, first + len(hits))
        if not hits:
            return 0
        for page in hits:
            self._pages.share(page)
        for page in sequence.pages[first : first + len(hits)]:
            self._pages.drop(page)
        sequence.pages[first : first + len(hits)] = array("i", hits)
        before, sequence.computed = sequence.computed, (first + len(hits)) * self.page_size
        return sequence.computed - before

    def grow(self, sequence: PageHolder, tokens: int) -> bool:
        """Gives the sequence pages for `tokens` in all. If too few are free, it gives none."""
        missing = self.pages_for(tokens) - len(sequence.pages)
        if missing > self.free or not self.can_promise((sequence, tokens)):
            return False
        self.promise(sequence, tokens)
        sequence.pages.extend([self._pages.take() for _ in range(missing)])
        return True

    def cover(self, runs: Sequence[tuple[PageHolder, int]]) -> None:
        """Gives sequences the sparse pages that they need to compute that many more tokens."""
        for pool in self.sparse:
            for sequence, count in runs:
                pool.cover(sequence, sequence.computed, sequence.computed + count)
            for sequence, count in runs if self._caches and pool.retention.recurrent else ():
                if count > 1:
                    pool.save_states(sequence, sequence.computed, sequence.computed + count)

    def publish(self, sequence: PageHolder) -> None:
        """Adds the sequence's full pages to the prefix cache. Their writes must already be planned."""
        full = min(sequence.computed, len(sequence.tokens)) // self.page_size
        if full > sequence.published and self._caches:
            extend_keys(sequence.keys, sequence.tokens, sequence.salt, self.page_size)
            for index in range(sequence.published, full):
                self._pages.publish(sequence.keys[index], sequence.pages[index])
                self._pages.keep(self._pages.page_of[sequence.keys[index]])
            for pool in self.sparse:
                pool.publish(sequence, sequence.keys, range(sequence.published, full))
        sequence.published = full
        for pool in self.sparse:
            pool.slide(sequence, sequence.computed)

    def release(self, sequence: PageHolder) -> None:
        """Takes back a sequence's pages. Its last page, useless without the rest, is evicted first."""
        while sequence.pages:
            self._pages.drop(sequence.pages.pop())
        for pool in self.sparse:
            pool.release(sequence)
        sequence.computed = sequence.published = 0
        sequence.loading = False

    def handed_off(self, sequence: PageHolder, pool: int | None, held: int) -> range:
        """The positions whose entries go to a decode worker that holds the prompt's first `held` tokens.

        `pool` is the number of a sparse pool, or None for this one.
        """
        stop = sequence.prompt_len
        if pool is None:
            return range(held, stop)
        retention = self.sparse[pool].retention
        if retention.recurrent:
            return range(stop - 1, stop)
        return range(max(held, retention.first_kept_page(stop, self.page_size) * self.page_size), stop)

    def expect(self, sequence: PageHolder) -> None:
        """Swaps a reservation's sparse pages for those that its hand-off fills."""
        for number, pool in enumerate(self.sparse):
            pool.slide(sequence, sequence.prompt_len)
            pool.cover(
                sequence, self.handed_off(sequence, number, sequence.computed).start, sequence.prompt_len
            )

    def slots(self, sequence: PageHolder, start: int, stop: int, pool: int | None = None) -> list[int]:
        size, pages = self.page_size, sequence.pages if pool is None else self.sparse[pool].table(sequence)
        if pool is not None and self.sparse[pool].retention.recurrent:
            return [pages[start // size]]
        return [pages[position // size] * size + position % size for position in range(start, stop)]

    def _hits(self, sequence: PageHolder) -> list[int]:
        hits: list[int] = []
        if self._caches:
            extend_keys(sequence.keys, sequence.tokens, sequence.salt, self.page_size)
            for index in range(sequence.computed // self.page_size, sequence.skippable // self.page_size):
                if (page := self._pages.page_of.get(sequence.keys[index])) is None:
                    break
                hits.append(page)
        return hits

    def _usable(self, sequence: PageHolder, hits: list[int]) -> list[int]:
        first, keys = sequence.computed // self.page_size, sequence.keys
        border = self.common_border(
            first, first + len(hits), lambda pool, index: keys[index] in self.allocators[pool].page_of
        )
        return hits[: border - first]

    def common_border(self, first: int, border: int, has: Callable[[int, int], bool]) -> int:
        """Cuts a hit back to a border from which every sparse pool can go on too, or else to `first`.

        `has` takes a pool's place in `allocators`, and a page's place in the sequence.
        """
        agreed = not self.sparse
        while not agreed and border > first:
            pools = enumerate(self.sparse, 1)
            reached = min(pool.longest_hit(partial(has, number), border, first) for number, pool in pools)
            border, agreed = reached, reached == border
        return max(first, border)
