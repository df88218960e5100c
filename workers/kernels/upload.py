"""Copying a step's small integer arrays to the device in one go."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# Triton compiles a kernel anew for each alignment of its pointers and strides, so all arrays get the same.
ALIGNMENT = 16
# torch rounds pinned blocks up to powers of two. Two steps in flight hold a few of them each, and dozens
# of small ones if they draft.
LARGEST_PINNED_POWER, PINNED_OF_A_SIZE = 23, 4
LARGEST_SMALL_POWER, SMALL_PINNED_OF_A_SIZE = 17, 96


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def reserve_pinned_memory() -> None:
    """Fills torch's cache of pinned memory, because pinning more under traffic may wait for the device."""
    sizes = [1 << power for power in range(2, LARGEST_PINNED_POWER + 1) for _ in range(PINNED_OF_A_SIZE)]
    sizes += [
        1 << power for power in range(2, LARGEST_SMALL_POWER + 1) for _ in range(SMALL_PINNED_OF_A_SIZE)
    ]
    held = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes]
    held.clear()


def upload(
    arrays: Sequence[NDArray[np.int32]], device: torch.device, into: Tensor | None = None
) -> list[Tensor]:
    """Returns the arrays as views of one device buffer, which is new or `into`. It does not block.

    An array's place depends only on the sizes of those before it. A CPU without `into` copies nothing.
    """
    if into is None and device.type == "cpu":
        return [torch.from_numpy(np.ascontiguousarray(array, np.int32)) for array in arrays]
    ends = list(accumulate(aligned(array.size) for array in arrays))
    starts = [0, *ends[:-1]]
    # torch keeps pinned memory from reuse until the copy out of it has ended, however many steps are queued.
    host = torch.empty(ends[-1], dtype=torch.int32, pin_memory=device.type == "cuda")
    flat = host.numpy()
    for start, array in zip(starts, arrays, strict=True):
        flat[start : start + array.size] = array.ravel()
    if into is None:
        buffer = host.to(device, non_blocking=True)
    else:
        buffer = into[: len(host)].copy_(host, non_blocking=True)
    return [
        buffer[start : start + array.size].view(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]
