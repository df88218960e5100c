"""The one buffer on a rank that holds KV between its pages and its channels."""

import torch
from torch import Tensor

from cluster.model.cache_spec import CacheSpec
from workers.kernels.select import CACHE_DTYPES


class StagingBuffer:
    """It is allocated before the KV pool is sized, and every chunk is a view of it."""

    def __init__(self, spec: CacheSpec, tokens: int, device: torch.device) -> None:
        self.tokens, self.device = tokens, device
        self._spec = spec
        self._bytes = torch.empty(tokens * spec.bytes_per_token, dtype=torch.uint8, device=device)
        # The system backs the host's copy with memory only once a channel goes through it.
        self._host_bytes = (
            self._bytes if device.type == "cpu" else torch.empty_like(self._bytes, device="cpu")
        )

    def chunk(self, offset: int, tokens: int) -> Tensor:
        """The chunk at `offset`, in the type and shape that the cache gathers and scatters."""
        spec = self._spec
        chunk = self.heads(offset, tokens, spec.heads).view(CACHE_DTYPES[spec.dtype])
        return chunk.view(spec.chunk_shape(len(spec.heads), tokens))

    def heads(self, offset: int, tokens: int, heads: range, *, on_host: bool = False) -> Tensor:
        """A run of that chunk's heads as bytes, since gloo and NCCL do not carry every type of cache."""
        head_bytes = tokens * self._spec.bytes_per_head_token
        start = offset * self._spec.bytes_per_token + (heads.start - self._spec.heads.start) * head_bytes
        return (self._host_bytes if on_host else self._bytes).narrow(0, start, len(heads) * head_bytes)
