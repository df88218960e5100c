"""Reads a checkpoint into the system's page cache, in parallel and a little ahead of the loader.

The loader maps a tensor and copies it on one thread, so on a network volume it would wait for one small read
after another. Here a pool of threads reads large blocks of the tensors that come next. It stays within a
window, so that a checkpoint larger than memory is not evicted before its use.

No byte is copied into this process. The ranks on a machine share the page cache, so each block leaves the
volume once, and a block that is already cached costs next to nothing.
"""

import json
import logging
import os
import re
import sys
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from cluster.model.host_memory import available_host_bytes

log = logging.getLogger(__name__)

THREADS = 16
BLOCK_BYTES = 16 << 20
WINDOW_BYTES = 2 << 30
PROGRESS_S = 10.0


class StoredTensor(NamedTuple):
    name: str
    path: Path
    offsets: range


class ReadAhead:
    """`files` are safetensors files whose headers are known to be valid. One thread calls `wait_for`."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._tensors = sorted((each for path in files for each in _stored_tensors(path)), key=_load_order)
        self._places = {tensor.name: place for place, tensor in enumerate(self._tensors)}
        self._ends = list(accumulate(len(tensor.offsets) for tensor in self._tensors))
        self._window = min(WINDOW_BYTES, available_host_bytes() // 4)
        self._pool = ThreadPoolExecutor(THREADS, "read-ahead")
        self._reads: dict[int, list[Future[None]]] = {}
        self._loaded: set[str] = set()
        self._loaded_bytes = 0
        self._began = self._logged = time.monotonic()

    def wait_for(self, name: str) -> None:
        """Returns once the tensor is in the page cache, and starts reading the ones that follow it."""
        if name in self._loaded:
            return
        place = self._places[name]
        for upcoming in range(place, bisect_right(self._ends, self._ends[place] + self._window)):
            if upcoming not in self._reads:
                self._reads[upcoming] = self._start_reading(self._tensors[upcoming])
        if len(self._reads) == len(self._tensors):
            self._pool.shutdown(wait=False)  # The threads finish what is queued, and end.
        wait(self._reads[place])
        self._loaded.add(name)
        self._loaded_bytes += len(self._tensors[place].offsets)
        self._log_progress()

    def _start_reading(self, tensor: StoredTensor) -> list[Future[None]]:
        starts = range(0, len(tensor.offsets), BLOCK_BYTES)
        return [self._pool.submit(_cache, tensor.path, tensor.offsets[at:][:BLOCK_BYTES]) for at in starts]

    def _log_progress(self) -> None:
        if (now := time.monotonic()) - self._logged >= PROGRESS_S:
            self._logged, done, total = now, self._loaded_bytes / 1e9, self._ends[-1] / 1e9
            rate = done / (now - self._began)
            log.info("has read %.1f of %.1f GB of weights, at %.2f GB/s", done, total, rate)


def _stored_tensors(path: Path) -> Iterator[StoredTensor]:
    """A file holds its header's length in eight bytes, then the header as JSON, and then the data."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data = file.tell()
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        yield StoredTensor(name, path, range(data + start, data + stop))


def _load_order(tensor: StoredTensor) -> tuple[int, str]:
    """A model loads its embedding, its head and then its layers. A file has layer 10 before layer 2."""
    stage = 0 if "embed" in tensor.name else 1 if "lm_head" in tensor.name else 2
    return stage, re.sub(r"\d+", lambda number: number[0].zfill(6), tensor.name)


def _cache(path: Path, offsets: range) -> None:
    """An error is left for the loader, which meets it too and names the tensor."""
    with suppress(OSError), path.open("rb") as file, Path(os.devnull).open("wb") as nowhere:
        if sys.platform != "linux":  # Only Linux can send a file to anything but a socket.
            os.pread(file.fileno(), len(offsets), offsets.start)
            return
        while offsets and (sent := os.sendfile(nowhere.fileno(), file.fileno(), offsets.start, len(offsets))):
            offsets = offsets[sent:]
