"""Memory on huge pages, for what every step reads from end to end."""

import mmap
from contextlib import suppress

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20
REGION_BYTES = 32 * HUGE_PAGE
CACHE_LINE = 64


class Arena:
    """Lays tensors end to end, since most are too small to fill huge pages alone.

    A region goes back to the system once the arena has moved on and its last tensor is dropped. Its unused
    end is never touched, so it takes no memory.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, count: int, dtype: torch.dtype) -> Tensor:
        size = count * dtype.itemsize
        if size > len(self._free):
            self._free = _new_region(max(size, REGION_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % CACHE_LINE :]
        return taken.view(dtype)


def _new_region(size: int) -> Tensor:
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has the advice, and not every kernel takes it.
        region.madvise(mmap.MADV_HUGEPAGE)
    whole = torch.frombuffer(region, dtype=torch.uint8)
    start = -whole.data_ptr() % HUGE_PAGE
    return whole[start : start + size]
