"""Rank 0's end of a connection: the gRPC stream and all the channels between two workers.

If any of them fails, the whole connection is closed. Callers hold `LaunchOrder.lock`.
"""

import itertools
import math
import queue
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cluster.timeouts import IDLE_CONNECTION_S
from protos.admin_pb2 import KvChannel
from protos.rank_pb2 import Connect, Operation, Transfer
from protos.worker_pb2 import (
    FALLBACK_NCCL_FAILED,
    FALLBACK_NO_ROOM,
    FALLBACK_NONE,
    FALLBACK_SHARED_GPU,
    Fallback,
    KvChunk,
    PeerMessage,
)
from workers.kv_transfer.endpoint import Endpoint
from workers.kv_transfer.order import Answers, LaunchOrder

# Host memory is no surprise on a CPU or under `--kv-transfer host`, so FALLBACK_DISABLED has no text.
FALLBACK_TEXT = {
    FALLBACK_SHARED_GPU: "the workers share a GPU",
    FALLBACK_NO_ROOM: "a worker has no room for another NCCL channel",
    FALLBACK_NCCL_FAILED: "NCCL could not connect, which NCCL_DEBUG=WARN explains in the workers' logs",
}

_ids = itertools.count()


@dataclass(slots=True)
class _Chunk:
    settle: Callable[[str], None]  # It takes the failure, or the empty string.
    confirmed: bool  # by the peer
    ended: bool = False  # on this worker's channels


class Connection:
    def __init__(
        self,
        order: LaunchOrder,
        endpoint: Endpoint,
        peer_id: str,
        on_change: Callable[["Connection"], None],
        *,
        busy: bool,
    ) -> None:
        """`on_change` is called when the connection has opened, and when it has closed."""
        self.peer_id = peer_id
        self.outbox: queue.SimpleQueue[PeerMessage | None] = queue.SimpleQueue()  # None ends the stream.
        self.peer_tp = 0
        self.store_address = ""
        self.fallback: Fallback | None = None  # None until the workers have agreed on terms
        self.launched = self.connected = False  # The ranks have been told to make the channels, and have.
        self.failure = ""
        self._order, self._endpoint = order, endpoint
        self._on_change = on_change
        self._id = next(_ids)
        self._used_at = time.monotonic() if busy else -math.inf
        self._chunks: deque[_Chunk] = deque()

    @property
    def nccl(self) -> bool:
        return self.fallback == FALLBACK_NONE

    @property
    def fallback_text(self) -> str:
        return FALLBACK_TEXT.get(self.fallback or FALLBACK_NONE, "")

    @property
    def is_open(self) -> bool:
        return self.connected and not self.failure

    @property
    def connecting(self) -> bool:
        """Whether it is making its channels, or was when it failed."""
        return self.launched and not self.connected

    @property
    def in_flight(self) -> bool:
        return bool(self._chunks) or self.connecting

    @property
    def idle(self) -> bool:
        return self.is_open and not self._chunks and time.monotonic() - self._used_at > IDLE_CONNECTION_S

    @property
    def channels_per_rank(self) -> int:
        """On this worker's busiest rank."""
        endpoint = self._endpoint
        return max(Counter(endpoint.ends(route)[0] for route in endpoint.routes(self.peer_tp)).values())

    def channels(self) -> list[KvChannel]:
        endpoint, transport = self._endpoint, "nccl" if self.nccl else "host"
        fallback = self.fallback_text
        return [
            KvChannel(peer=self.peer_id, rank=rank, peer_rank=other, transport=transport, fallback=fallback)
            for rank, other in map(endpoint.ends, endpoint.routes(self.peer_tp))
        ]

    def connect(self) -> None:
        """Has the ranks make the channels."""
        self.launched = True
        connect = Connect(
            connection_id=self._id,
            peer_tp=self.peer_tp,
            store_address=self.store_address,
            nccl=self.nccl,
            sends=self._endpoint.sends,
        )
        launch = self._order.between_steps if self.nccl else self._order.at_once
        launch(Operation(connect=connect), self._from_each_channel(self._connected))

    def transfer(self, offset: int, header: KvChunk, settle: Callable[[str], None]) -> None:
        """Has the ranks send or receive a chunk. `settle` is called once, when they have let go of it."""
        # A send follows its gather, which is in the orders. A receive through host memory need not wait.
        ordered = self.nccl or self._endpoint.sends
        # An NCCL receive proves nothing until the sender confirms it, since an aborted send can end it too.
        self._chunks.append(chunk := _Chunk(settle, confirmed=not ordered))
        self._used_at = time.monotonic()
        transfer = Transfer(
            connection_id=self._id,
            peer_tp=self.peer_tp,
            offset=offset,
            token_count=header.token_count,
            group=header.group,
            sends=self._endpoint.sends,
        )
        launch = self._order.between_steps if ordered else self._order.at_once
        launch(Operation(transfer=transfer), self._from_each_channel(partial(self._transferred, chunk)))

    def confirmed(self) -> None:
        """The peer has confirmed the oldest chunk that awaited it."""
        if chunk := next((chunk for chunk in self._chunks if not chunk.confirmed), None):
            chunk.confirmed = True
            self._settle()

    def close(self, cause: str) -> None:
        if self.failure:
            return
        self.failure = f"the KV connection to {self.peer_id} was closed: {cause}"
        self.outbox.put(PeerMessage(close=cause))
        self.outbox.put(None)
        if self.launched:
            self._order.at_once(Operation(close=self._id))
        self._on_change(self)
        self._settle()

    def _from_each_channel(self, on_end: Callable[[], None]) -> Answers:
        return Answers(len(self._endpoint.routes(self.peer_tp)), on_end, self.close)

    def _connected(self) -> None:
        if not self.failure:
            self.connected = True
            self._on_change(self)

    def _transferred(self, chunk: _Chunk) -> None:
        chunk.ended = True
        if self.nccl and self._endpoint.sends:
            self.outbox.put(PeerMessage(confirm=True))
        self._settle()

    def _settle(self) -> None:
        """The receiver confirms last, so a chunk that the sender counts as delivered always was."""
        while self._chunks and self._chunks[0].ended and (self._chunks[0].confirmed or self.failure):
            if not self._endpoint.sends:
                self.outbox.put(PeerMessage(confirm=True))
            self._chunks.popleft().settle(self.failure)
