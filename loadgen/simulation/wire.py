"""KV transfer in a simulation. A chunk waits for a staging buffer, and then for the links at both ends."""

import itertools
from collections.abc import Callable

from loadgen.simulation.clock import VirtualClock
from loadgen.simulation.cost.model import WorkerCost
from protos.rank_pb2 import ChunkReceived, ChunkSent, Send, TransferEvent
from workers.kv_cache.staging_space import header_of


class Port:
    """One worker's end of the wire. Its link carries one chunk at a time, at the link's whole speed."""

    def __init__(
        self,
        node: str,
        cost: WorkerCost,
        staging_tokens: int,
        notify: Callable[[TransferEvent], None],
        clock: VirtualClock,
    ) -> None:
        self._node = node
        self._cost = cost
        self._free_tokens = staging_tokens
        self._notify = notify
        self._clock = clock
        self.fails_next = False  # A fault: the next chunk to or from this port is lost.
        self._closed = False
        self._link_free_at = 0.0
        self._offered: list[tuple[Port, Send]] = []  # These wait for a staging buffer.
        self._buffer_ids = itertools.count()
        self._buffers: dict[int, int] = {}  # The tokens in each.

    def offer(self, source: "Port", send: Send) -> None:
        self._offered.append((source, send))
        self._accept()

    def take(self, buffer_id: int) -> None:
        self._free_tokens += self._buffers.pop(buffer_id)
        self._accept()

    def close(self) -> None:
        self._closed = True
        self._accept()

    def _staged_tokens(self, send: Send) -> int:
        cache = self._cost.cache
        return len(send.slots) * cache.staged_tokens(cache.groups[send.group])

    def _accept(self) -> None:
        """Each source has its own channel, so a chunk that does not fit holds up only that source's."""
        offered, self._offered = self._offered, []
        for source, send in offered:
            tokens = self._staged_tokens(send)
            if self._closed:
                self._clock.after(0, self._arrive, source, send)
            elif tokens > self._free_tokens or any(source is earlier for earlier, _ in self._offered):
                self._offered.append((source, send))
            else:
                self._free_tokens -= tokens
                # The worker with fewer ranks has fewer links, and sets the pace.
                seconds = max(
                    end._cost.transfer_seconds(len(send.slots), source._node == self._node, send.group)
                    for end in (source, self)
                )
                ends_at = max(self._clock.now, source._link_free_at, self._link_free_at) + seconds
                source._link_free_at = self._link_free_at = ends_at
                self._clock.at(ends_at, self._arrive, source, send)

    def _arrive(self, source: "Port", send: Send) -> None:
        sent = ChunkSent(send_id=send.send_id)
        if self._closed:
            sent.failure = f"the KV channel to {send.destination.worker_id} failed: it has left"
        elif self.fails_next or source.fails_next or source._closed:
            self.fails_next = source.fails_next = False
            sent.failure = f"the KV channel to {send.destination.worker_id} failed: a chunk was lost"
            self._free_tokens += self._staged_tokens(send)
            self._accept()
        else:
            chunk = header_of(send)
            self._buffers[buffer_id := next(self._buffer_ids)] = self._staged_tokens(send)
            self._notify(TransferEvent(received=ChunkReceived(buffer_id=buffer_id, chunk=chunk)))
        source._notify(TransferEvent(sent=sent))
