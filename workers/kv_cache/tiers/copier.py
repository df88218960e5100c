"""One rank's part of the cache tiers: it copies its own heads between its pages and host memory.

Between two steps, the engine's thread only gathers pages into the staging buffer, or scatters them from it. A
thread of the copier's own does the rest, on a GPU in a stream beside the steps.
"""

import mmap
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cluster.errors import SetupError
from protos.rank_pb2 import PageCopy
from workers.kv_cache.staging import StagingBuffer
from workers.kv_cache.tensors import KvCache
from workers.kv_cache.tiers.layout import TierLayout

Ended = Callable[[str], None]  # It takes the failure, or the empty string.


class PageCopier:
    def __init__(
        self, cache: KvCache, staging: StagingBuffer, layout: TierLayout, memory: mmap.mmap, page_size: int
    ) -> None:
        self._cache, self._staging, self._pools, self._page_size = cache, staging, layout.pools, page_size
        self._host = torch.frombuffer(memory, dtype=torch.uint8)
        self._thread = ThreadPoolExecutor(1, "kv-tiers")
        self._stream = torch.cuda.Stream(staging.device) if staging.device.type == "cuda" else None
        if self._stream:
            self._pin()

    def save(self, copy: PageCopy, ended: Ended) -> None:
        for group, chunk in self._chunks(copy):
            self._cache.gather(self._slots(copy.pages, group), chunk, group)
        self._start(copy, ended, to_host=True)

    def fetch(self, copy: PageCopy, ended: Ended) -> None:
        self._start(copy, ended, to_host=False)

    def restore(self, copy: PageCopy) -> None:
        wanted = [place for place, page in enumerate(copy.pages) if page >= 0]
        for group, chunk in self._chunks(copy) if wanted else ():
            if len(wanted) == len(copy.pages):
                self._cache.scatter(self._slots(copy.pages, group), 0, chunk, group)
                continue
            parts = chunk.chunk(len(copy.pages), dim=-2)
            for place in wanted:
                self._cache.scatter(self._slots([copy.pages[place]], group), 0, parts[place], group)

    def _pin(self) -> None:
        """Also makes each kind of copy once, because loading a kernel may wait for the whole device."""
        if int(torch.cuda.cudart().cudaHostRegister(self._host.data_ptr(), len(self._host), 0)):
            raise SetupError("the cache tiers' host memory could not be pinned: lower --kv-host-gib")
        for number, pool in enumerate(self._pools):
            for to_host in (True, False) if pool.slots else ():
                self._move(PageCopy(pool=number, pages=[0, 0], slots=[0, 0]), None, to_host)

    def _start(self, copy: PageCopy, ended: Ended, *, to_host: bool) -> None:
        # The engine's stream may still hold this copy's gather, or the scatter of the one before it.
        queued = torch.cuda.default_stream(self._stream.device).record_event() if self._stream else None
        moving = self._thread.submit(self._move, copy, queued, to_host)
        moving.add_done_callback(lambda _: ended(repr(moving.exception()) if moving.exception() else ""))

    def _move(self, copy: PageCopy, queued: torch.cuda.Event | None, to_host: bool) -> None:
        pairs = (pair if to_host else pair[::-1] for pair in self._pairs(copy))
        if not self._stream:
            for target, source in pairs:  # torch's own copy would start a second team of threads.
                np.copyto(target.numpy(), source.numpy())
            return
        with torch.cuda.stream(self._stream):
            if queued:
                self._stream.wait_event(queued)
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        self._stream.synchronize()

    def _pairs(self, copy: PageCopy) -> Iterator[tuple[Tensor, Tensor]]:
        """This rank's part of each page, in host memory and in the staging buffer."""
        pool, before = self._pools[copy.pool], 0
        for group, chunk in self._chunks(copy):
            spec = self._cache.spec.groups[group]
            heads, head_bytes = spec.layer.own_heads, spec.head_bytes * spec.entries_in_page(self._page_size)
            staged = chunk.view(torch.uint8).flatten(0, -3).flatten(1).unflatten(1, (len(copy.slots), -1))
            for place, slot in enumerate(copy.slots):
                start = pool.start + slot * pool.page_bytes + before + heads.start * head_bytes
                yield (
                    self._host[start : start + len(heads) * head_bytes].view(len(staged), -1),
                    staged[:, place],
                )
            before += spec.layer.heads * head_bytes

    def _chunks(self, copy: PageCopy) -> Iterator[tuple[int, Tensor]]:
        cache, offset = self._cache.spec, copy.offset
        for group in self._pools[copy.pool].groups:
            entries = len(copy.pages) * cache.groups[group].entries_in_page(self._page_size)
            yield group, self._staging.chunk(offset, entries, group)
            offset += entries * cache.staged_tokens(cache.groups[group])

    def _slots(self, pages: Sequence[int], group: int) -> NDArray[np.int32]:
        entries = self._cache.spec.groups[group].entries_in_page(self._page_size)
        return (np.array(pages)[:, None] * entries + np.arange(entries)).astype(np.int32).reshape(-1)
