"""The tensors that hold a rank's pages, and the copies between their slots and chunks of KV."""

from collections.abc import Sequence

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
        self,
        spec: CacheSpec,
        pages: int,
        page_size: int,
        kernels: Kernels,
        device: torch.device,
        sparse_pages: Sequence[int] = (),
    ) -> None:
        self.spec, self._kernels, self.device = spec, kernels, device
        counts = {None: pages} | dict(zip(spec.retentions, sparse_pages, strict=True))
        self.tensors = [  # one for each group
            torch.empty(
                group.pool_shape(counts[group.layer.retention], page_size),
                dtype=CACHE_DTYPES[group.layer.dtype],
                device=device,
            )
            for group in spec.groups
        ]
        layers = {group.layer: iter(tensor) for group, tensor in zip(spec.groups, self.tensors, strict=True)}
        self.layers = tuple(next(layers[layer]) for layer in spec.layers)

    def zero_page(self, page: int) -> None:
        for group, tensor in zip(self.spec.groups, self.tensors, strict=True):
            tensor.select(2 if group.layer.kind == "kv" else 1, page).zero_()

    def gather(self, slots: NDArray[np.int32], out: Tensor | None = None, group: int = 0) -> Tensor:
        """Copies a group's entries into the chunk `out`, or into a new one, on the current stream."""
        spec, tensor = self.spec.groups[group], self.tensors[group]
        shape = spec.chunk_shape(len(spec.layer.own_heads), len(slots))
        if out is None:
            out = tensor.new_empty(shape)
        wanted = shape, tensor.dtype, tensor.device
        if (out.shape, out.dtype, out.device) != wanted or not out.is_contiguous():
            raise ValueError(f"gathering {len(slots)} slots needs a contiguous buffer of {wanted}")
        [places] = upload([slots], tensor.device)
        if spec.layer.kind == "kv":
            self._kernels.gather(tensor, places, out)
        else:
            torch.index_select(self._as_chunk(group), 2, places, out=out.view(torch.uint8))
        return out

    def scatter(self, slots: NDArray[np.int32], first_head: int, chunk: Tensor, group: int = 0) -> None:
        """Stores a chunk from this rank's head `first_head` on. The caller keeps it until that has run."""
        spec, tensor = self.spec.groups[group], self.tensors[group]
        fits = 0 <= first_head <= len(spec.layer.own_heads) - len(chunk) and chunk.dtype == tensor.dtype
        if not fits or chunk.shape != spec.chunk_shape(len(chunk), len(slots)):
            raise ValueError(
                f"{chunk.dtype} {list(chunk.shape)} at head {first_head} does not fit this cache"
            )
        chunk = chunk.to(tensor.device, non_blocking=True).contiguous()
        [places] = upload([slots], tensor.device)
        if spec.layer.kind == "kv":
            self._kernels.scatter(tensor, places, first_head, chunk)
        else:
            heads = self._as_chunk(group).narrow(0, first_head, len(chunk))
            heads.index_copy_(2, places.long(), chunk.view(torch.uint8))

    def _as_chunk(self, group: int) -> Tensor:
        """Latents or states as `[heads, layers, slots, bytes]`. torch cannot index every type of cache."""
        pool = self.tensors[group].view(torch.uint8)
        if self.spec.groups[group].layer.kind == "state":
            return pool.permute(2, 0, 1, 3)
        return pool.flatten(1, 2).unsqueeze(0)
