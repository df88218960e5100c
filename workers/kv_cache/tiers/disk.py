"""Runs the disk tier's I/O on threads, and remembers what the disk has.

Each kind of job has threads of its own, so that none waits behind another kind. The layout's `in_transit`
bounds the reads and the writes, and a lookup is skipped while an earlier one is overdue.
"""

import logging
import math
import threading
import time
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import dropwhile, takewhile

from cluster.prefixes import extend_keys
from cluster.rate import Rate
from cluster.timeouts import DISK_LOOKUP_S, DISK_RETRY_S, DISK_STALL_S
from workers.kv_cache.tiers.files import PageFiles
from workers.kv_cache.tiers.interface import Post
from workers.kv_cache.tiers.layout import Entry, TierLayout

log = logging.getLogger(__name__)

READ_THREADS, WRITE_THREADS = 4, 2
PAGES_IN_A_READ = 8
MAX_KNOWN_PAGES = 1 << 18
MAX_WAITING_TOUCHES = 64  # requests


class DiskPages:
    """Other workers change the disk too, so `has` is only as fresh as the latest lookup of that page."""

    def __init__(
        self,
        files: PageFiles,
        layout: TierLayout,
        memory: memoryview,
        post: Post,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._files, self._pools, self._memory, self._post, self._clock = (
            files,
            layout.pools,
            memory,
            post,
            clock,
        )
        self._known: OrderedDict[Entry, None] = OrderedDict()
        self._looking = ThreadPoolExecutor(1, "kv-disk-lookup")
        self._touching = ThreadPoolExecutor(1, "kv-disk-touch")
        self._touches = threading.BoundedSemaphore(MAX_WAITING_TOUCHES)
        self._reading = ThreadPoolExecutor(READ_THREADS, "kv-disk-read")
        self._writing = ThreadPoolExecutor(WRITE_THREADS, "kv-disk-write")
        self._overdue: Future[None] | None = None
        self._reads = self._writes = 0
        self._written_at = -math.inf
        self._speed, self._progress_at, self._warned_at = Rate(), -math.inf, -math.inf

    def has(self, entry: Entry) -> bool:
        return entry in self._known

    def is_stalled(self) -> bool:
        return bool(self._reads) and self._clock() - self._progress_at > DISK_STALL_S

    def has_stopped_writing(self) -> bool:
        return bool(self._writes) and self._clock() - self._written_at > DISK_STALL_S

    def seconds_to_read(self, size: int) -> float:
        """An old measurement is dropped, or a disk that was slow once would never be tried again."""
        if self._clock() - self._progress_at > DISK_RETRY_S:
            self._speed = Rate()
        return self._speed.seconds_for(size)

    def look_up(self, tokens: Sequence[int], salt: bytes, page_size: int) -> None:
        if self._overdue and not self._overdue.done():
            return
        keys: list[bytes] = []
        extend_keys(keys, tokens, salt, page_size)
        if keys and wait([lookup := self._looking.submit(self._look_up, keys)], DISK_LOOKUP_S).not_done:
            self._overdue = lookup

    def read(self, pages: Sequence[tuple[Entry, int]], ended: Callable[[int, bool], None]) -> None:
        """Fills slots. `ended` takes each page's place in `pages`, and whether it was there and whole."""
        if not self._reads:
            self._progress_at = self._clock()
        for start in range(0, len(pages), PAGES_IN_A_READ):
            self._reads += 1
            part = pages[start : start + PAGES_IN_A_READ]
            self._reading.submit(self._read, part, partial(self._was_read, part, start, ended))

    def write(self, pages: Sequence[tuple[Entry, int]], ended: Callable[[], None]) -> None:
        if not self._writes:
            self._written_at = self._clock()
        self._writes += 1
        self._writing.submit(self._write, pages, partial(self._was_written, ended))

    # These run on the threads.

    def _look_up(self, keys: list[bytes]) -> None:
        """A request waits for this, so it looks at few files. It may miss a gap, which a read then finds."""
        has, border = self._files.touch, len(keys)
        if self._pools[0].page_bytes:
            border = bisect_left(keys, True, key=lambda key: not has((0, key))) if has((0, keys[0])) else 0
        facts = [((0, key), index < border) for index, key in enumerate(keys)]
        for pool in range(1, len(self._pools)):  # Only the last window or state is likely to be wanted.
            entries = dropwhile(
                lambda entry: not has(entry), [(pool, key) for key in reversed(keys[:border])]
            )
            facts += [(entry, True) for entry in takewhile(has, entries)]
        self._post(partial(self._learn, facts))
        if border and self._touches.acquire(blocking=False):
            self._touching.submit(self._touch, keys[:border])

    def _touch(self, keys: list[bytes]) -> None:
        """Marks a prefix as used. Its last page, useless without the rest, will be evicted first."""
        pools = [number for number, pool in enumerate(self._pools) if pool.page_bytes]
        entries = [(pool, key) for key in reversed(keys) for pool in pools]
        self._post(partial(self._learn, [(entry, self._files.touch(entry)) for entry in entries]))
        self._touches.release()

    def _read(self, pages: Sequence[tuple[Entry, int]], ended: Callable[[list[bool], float], None]) -> None:
        whole = [self._files.read(entry, self._slot(entry, slot)) for entry, slot in pages]
        self._post(partial(ended, whole, self._clock()))

    def _write(self, pages: Sequence[tuple[Entry, int]], ended: Callable[[], None]) -> None:
        try:
            written = [(entry, self._files.write(entry, self._slot(entry, slot))) for entry, slot in pages]
            self._post(partial(self._learn, written))
        except OSError as error:
            if self._clock() - self._warned_at > DISK_RETRY_S:
                self._warned_at = self._clock()
                log.warning("pages are not being saved to --kv-disk: %s", error)
        finally:
            self._post(ended)

    def _slot(self, entry: Entry, slot: int) -> memoryview:
        pool = self._pools[entry[0]]
        return self._memory[pool.start + slot * pool.page_bytes :][: pool.page_bytes]

    # These are posted to the engine's thread.

    def _was_read(
        self,
        pages: Sequence[tuple[Entry, int]],
        start: int,
        ended: Callable[[int, bool], None],
        whole: list[bool],
        at: float,
    ) -> None:
        """Reads overlap, so each is charged only the time since the one before it ended."""
        self._reads -= 1
        size = sum(self._pools[entry[0]].page_bytes for entry, _ in pages)
        self._speed.add(size, max(0, at - self._progress_at))
        self._progress_at = max(at, self._progress_at)
        self._learn([(entry, succeeded) for (entry, _), succeeded in zip(pages, whole, strict=True)])
        for place, succeeded in enumerate(whole, start):
            ended(place, succeeded)

    def _was_written(self, ended: Callable[[], None]) -> None:
        self._writes, self._written_at = self._writes - 1, self._clock()
        ended()

    def _learn(self, facts: Sequence[tuple[Entry, bool]]) -> None:
        for entry, is_there in facts:
            self._known.pop(entry, None)
            if is_there:
                self._known[entry] = None
        while len(self._known) > MAX_KNOWN_PAGES:
            self._known.popitem(last=False)
