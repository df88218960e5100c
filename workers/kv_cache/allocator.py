"""The pages of one pool: who holds them, and which idle ones the prefix cache remembers."""

from collections import OrderedDict


class PageWatcher:
    """Hears of a pool's cached pages. The cache tiers override it."""

    def published(self, page: int) -> None:
        """The page has got its key. Its last write is planned, and may not have been launched."""

    def worth_keeping(self, page: int, key: bytes) -> None:
        """A later request is likely to want the page."""

    def evicted(self, page: int, key: bytes) -> None:
        """The page has lost its key. It holds its KV until something writes to it."""


class PageAllocator:
    """A page is empty, held by sequences, or idle. An idle page stays under its key until room is needed."""

    def __init__(self, pages: range, most_idle: int) -> None:
        self.watcher = PageWatcher()
        self._most_idle = most_idle
        # This is a stack, because reusing the latest page keeps a CPU's resident memory small.
        self._empty = list(reversed(pages))
        self.idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.holders = [0] * pages.stop
        self.page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self.idle)

    def take(self) -> int:
        page = self._empty.pop() if self._empty else self._evict()
        self.holders[page] = 1
        return page

    def share(self, page: int) -> None:
        """Adds a holder to a page that has a key."""
        self.idle.pop(page, None)
        self.holders[page] += 1

    def publish(self, key: bytes, page: int) -> None:
        if key not in self.page_of:
            self.page_of[key], self._key_of[page] = page, key
            self.watcher.published(page)

    def keep(self, page: int) -> None:
        if key := self._key_of.get(page):
            self.watcher.worth_keeping(page, key)

    def drop(self, page: int, *, evict_first: bool = False) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        if page not in self._key_of:
            self._empty.append(page)
            return
        self.idle[page] = None
        if evict_first:
            self.idle.move_to_end(page, last=False)
        if len(self.idle) > self._most_idle:
            self._empty.append(self._evict())

    def _evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        del self.page_of[key := self._key_of.pop(page)]
        self.watcher.evicted(page, key)
        return page
