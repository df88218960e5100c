"""A buffer on a rank that holds KV between its pages and its channels, or its cache tiers."""

import torch
from torch import Tensor

from cluster.model.cache_spec import CacheSpec
from workers.kernels.select import CACHE_DTYPES


class StagingBuffer:
    """It is allocated before the KV pool is sized, and every chunk is a view of it."""

    def __init__(self, spec: CacheSpec, budget: int, device: torch.device) -> None:
        self.spec, self.tokens, self.device = spec, spec.staging_tokens(budget), device
        self._bytes = torch.empty(self.tokens * spec.staged_token_bytes, dtype=torch.uint8, device=device)
        # The system backs the host's copy with memory only once a channel goes through it.
        self._host_bytes = (
            self._bytes if device.type == "cpu" else torch.empty_like(self._bytes, device="cpu")
        )

    def chunk(self, offset: int, entries: int, group: int = 0) -> Tensor:
        """The chunk at `offset`, in the type and shape that the cache gathers and scatters."""
        spec = self.spec.groups[group]
        chunk = self.heads(offset, entries, spec.layer.own_heads, group).view(CACHE_DTYPES[spec.layer.dtype])
        return chunk.view(spec.chunk_shape(len(spec.layer.own_heads), entries))

    def heads(
        self, offset: int, entries: int, heads: range, group: int = 0, *, on_host: bool = False
    ) -> Tensor:
        """A run of that chunk's heads as bytes, since gloo and NCCL do not carry every type of cache."""
        spec = self.spec.groups[group]
        head_bytes = entries * spec.head_bytes
        start = (
            offset * self.spec.staged_token_bytes + (heads.start - spec.layer.own_heads.start) * head_bytes
        )
        return (self._host_bytes if on_host else self._bytes).narrow(0, start, len(heads) * head_bytes)
