"""The cap on KV that a decode rank has received, or is receiving, and has not yet stored in its pages."""

import itertools
import threading

from torch import Tensor

from protos.worker_pb2 import KvChunk
from workers.kv_transfer.channel import ChannelError


class StagingBuffers:
    """Every channel's thread and the engine's thread use it. A channel is known by its `broken` event."""

    def __init__(self, heads: int, tokens: int) -> None:
        self._capacity = self._free = heads * tokens
        self._freed = threading.Condition()
        self._in_transfer: dict[threading.Event, KvChunk] = {}
        self._buffer_ids = itertools.count()
        self._buffers: dict[int, tuple[KvChunk, Tensor]] = {}

    def can_hold(self, chunk: KvChunk) -> bool:
        return 0 < _size(chunk) <= self._capacity

    def reserve(self, chunk: KvChunk, broken: threading.Event) -> None:
        """Waits until there is room for the chunk."""
        with self._freed:
            self._freed.wait_for(lambda: self._free >= _size(chunk) or broken.is_set())
            if broken.is_set():
                raise ChannelError("the sender left while it waited for a buffer")
            self._free -= _size(chunk)
            self._in_transfer[broken] = chunk

    def fill(self, kv: Tensor, broken: threading.Event) -> int:
        """Keeps the KV of the chunk that the channel reserved, and returns the buffer's id."""
        with self._freed:
            if broken.is_set():
                raise ChannelError("the sender left in the middle of a transfer")
            self._buffers[buffer_id := next(self._buffer_ids)] = self._in_transfer.pop(broken), kv
            return buffer_id

    def take(self, buffer_id: int) -> tuple[KvChunk, Tensor]:
        chunk, kv = self._buffers.pop(buffer_id)
        self._release(chunk)
        return chunk, kv

    def abandon(self, broken: threading.Event) -> None:
        """Marks a channel as broken, and frees the room that it had reserved."""
        with self._freed:
            broken.set()
            self._freed.notify_all()
            if chunk := self._in_transfer.pop(broken, None):
                self._release(chunk)

    def _release(self, chunk: KvChunk) -> None:
        with self._freed:
            self._free += _size(chunk)
            self._freed.notify_all()


def _size(chunk: KvChunk) -> int:
    return chunk.head_count * chunk.token_count
