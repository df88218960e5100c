"""The tensor that holds a rank's pages, and the copies between its slots and chunks of KV."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cluster.model.cache_spec import CacheSpec
from workers.kernels.interface import Kernels
from workers.kernels.select import CACHE_DTYPES
from workers.kernels.upload import upload


class KvCache:
    """Only the engine's thread uses it. On a CPU, the system backs a page with memory once it is written."""

    def __init__(
        self, spec: CacheSpec, pages: int, page_size: int, kernels: Kernels, device: torch.device
    ) -> None:
        self.spec, self._kernels = spec, kernels
        dtype = CACHE_DTYPES[spec.dtype]
        self.tensor = torch.empty(spec.pool_shape(pages, page_size), dtype=dtype, device=device)
        self.layers = self.tensor.unbind()

    def zero_page(self, page: int) -> None:
        self.tensor[:, :, page] = 0

    def gather(self, slots: NDArray[np.int32], out: Tensor | None = None) -> Tensor:
        """Copies the slots' KV into the chunk `out`, or into a new one, on the current stream."""
        shape = self.spec.chunk_shape(len(self.spec.heads), len(slots))
        if out is None:
            out = self.tensor.new_empty(shape)
        wanted = shape, self.tensor.dtype, self.tensor.device
        if (out.shape, out.dtype, out.device) != wanted or not out.is_contiguous():
            raise ValueError(f"gathering {len(slots)} slots needs a contiguous buffer of {wanted}")
        self._kernels.gather(self.tensor, upload([slots], self.tensor.device)[0], out)
        return out

    def scatter(self, slots: NDArray[np.int32], first_head: int, chunk: Tensor) -> None:
        """Stores a chunk from this rank's head `first_head` on. The caller keeps it until that has run."""
        fits = 0 <= first_head <= len(self.spec.heads) - len(chunk) and chunk.dtype == self.tensor.dtype
        if not fits or chunk.shape != self.spec.chunk_shape(len(chunk), len(slots)):
            raise ValueError(
                f"{chunk.dtype} {list(chunk.shape)} at head {first_head} does not fit this cache"
            )
        chunk = chunk.to(self.tensor.device, non_blocking=True).contiguous()
        self._kernels.scatter(self.tensor, upload([slots], self.tensor.device)[0], first_head, chunk)
