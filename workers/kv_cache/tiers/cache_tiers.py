"""A worker's tiers behind the one interface, and the choice between loading a prefix and computing it."""

from collections.abc import Callable, Iterable, Sequence

from cluster.control.counters import Counters
from cluster.rate import Rate
from workers.kv_cache.page_pool import PageHolder, PagePool
from workers.kv_cache.tiers.disk import DiskPages
from workers.kv_cache.tiers.host import HostPages
from workers.kv_cache.tiers.interface import Post, Tiers
from workers.kv_cache.tiers.layout import Entry
from workers.kv_cache.tiers.loader import DEVICE, DISK, Loader
from workers.kv_cache.tiers.saver import Saver

# This is an assumption, below what PCIe 4 or one core's copy gives. It is far quicker than any model.
HOST_BYTES_PER_S = 5e9
# A load this brief is made in any case, because the timings behind the comparison are not that exact.
BRIEF_S = 0.02


class CacheTiers(Tiers):
    def __init__(
        self, pool: PagePool, counters: Counters, host: HostPages, disk: DiskPages | None, post: Post
    ) -> None:
        self._pool, self._host, self._disk, self._post = pool, host, disk, post
        numbers = [number for number, layout in enumerate(host.pools) if layout.page_bytes]
        self._savers = {number: Saver(pool, number, host, disk) for number in numbers}
        self._loader = Loader(pool, host, disk, self._savers, counters)
        self._computing = Rate()
        self._following: dict[PageHolder, Entry] = {}  # These wait for a page that another's load brings.

    @property
    def unsaved(self) -> int:
        if self._disk and self._disk.has_stopped_writing():  # The worker must still be able to drain.
            return 0
        return sum(saver.unsaved for saver in self._savers.values())

    def look_up(self, tokens: Sequence[int], salt: bytes) -> None:
        if self._disk:
            self._disk.look_up(tokens, salt, self._pool.page_size)

    def begin_load(self, sequence: PageHolder) -> None:
        self._loader.forget(sequence)
        self._following.pop(sequence, None)
        found = self._loader.find(sequence)
        entries = ((pool, sequence.keys[index]) for (pool, index), tier in found.items() if tier != DEVICE)
        if (first := next(entries, None)) and self._loader.brings(first):
            self._following[sequence], sequence.loading = first, True
        elif found and self._is_quicker(found):
            self._loader.begin(sequence, found)

    def end_loads(self) -> list[tuple[PageHolder, int]]:
        ended = self._loader.end_loads()
        for sequence, entry in list(self._following.items()):
            if not sequence.loading:
                del self._following[sequence]
            elif not self._loader.brings(entry):
                sequence.loading = False
                ended.append((sequence, self._pool.reuse(sequence)))
                self.begin_load(sequence)
        return ended

    def launch(self, overwritten: Callable[[], Iterable[int]]) -> None:
        """Evicted pages cannot wait, so they get the staging buffer first. Writes to disk come last."""
        for saver in self._savers.values():
            saver.save_evicted(lambda: {*overwritten(), *self._loader.restored_pages()})
        if self._loader.launch() or not all(map(self._loader.brings, self._following.values())):
            self._post(lambda: None)
        for saver in self._savers.values():
            saver.write_through()

    def observe(self, prompt_tokens: int, seconds: float) -> None:
        if prompt_tokens:
            self._computing.add(prompt_tokens, seconds)

    def _is_quicker(self, found: dict[tuple[int, int], str]) -> bool:
        """What has not been measured is taken to favour loading, which then measures it."""
        sizes = [
            (tier, self._host.pools[pool].page_bytes) for (pool, _), tier in found.items() if tier != DEVICE
        ]
        load_s = sum(size for _, size in sizes) / HOST_BYTES_PER_S
        if self._disk and (disk_bytes := sum(size for tier, size in sizes if tier == DISK)):
            if self._disk.is_stalled():
                return False
            load_s += self._disk.seconds_to_read(disk_bytes)
        tokens = self._pool.page_size * sum(pool == 0 for pool, _ in found)
        compute_s = self._computing.seconds_for(tokens)
        return not compute_s or load_s < max(BRIEF_S, compute_s)
