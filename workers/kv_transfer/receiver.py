"""The receiving side of KV transfer, on rank 0 of a worker that can decode.

Each connection has a thread that reads its stream. Chunks get room in the staging buffer in the order of
their announcement, and are received there, never into pages. Each sender's window bounds those that wait.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import grpc
import torch.distributed as dist

from cluster import rpc
from cluster.errors import InvalidRequest
from cluster.timeouts import TRANSFER_TIMEOUT_S
from protos import worker_pb2_grpc
from protos.rank_pb2 import ChunkReceived, Copy, Operation, Store, TransferEvent
from protos.worker_pb2 import (
    FALLBACK_DISABLED,
    FALLBACK_SHARED_GPU,
    Fallback,
    KvChunk,
    Offer,
    PeerMessage,
    Terms,
)
from workers.kv_cache.staging_space import StagingSpace
from workers.kv_transfer.connection import Connection
from workers.kv_transfer.endpoint import RECEIVING
from workers.kv_transfer.order import Answers, LaunchOrder
from workers.kv_transfer.peers import NcclPolicy, Peers
from workers.process.groups import host_store


class KvReceiver(Peers, worker_pb2_grpc.KvTransferServicer):
    sends = RECEIVING

    def __init__(self, order: LaunchOrder, nccl: NcclPolicy, notify: Callable[[TransferEvent], None]) -> None:
        super().__init__(order, nccl, notify)
        self._space = StagingSpace(self._endpoint.staging.tokens)
        self._announced: deque[tuple[Connection, KvChunk]] = deque()  # These wait for room.
        self._stores: dict[Connection, dist.Store] = {}

    def store(self, stores: Sequence[Store]) -> None:
        for store in stores:
            release = partial(self._release, store.buffer_id)
            if store.slots:
                scatter = Copy(offset=store.buffer_id, slots=store.slots, group=store.group)
                self._order.between_steps(Operation(scatter=scatter), Answers(self._endpoint.tp, release))
            else:
                release()

    def Connect(
        self, messages: Iterator[PeerMessage], context: grpc.ServicerContext
    ) -> Iterator[PeerMessage]:
        first = next(messages, PeerMessage())
        store = host_store(self._endpoint.host, TRANSFER_TIMEOUT_S)
        with self._order.lock:
            connection = self._add(first.offer.prefill_id[:40], busy=first.offer.busy)
            connection.store_address = rpc.address(self._endpoint.host, store.port)
            self._stores[connection] = store
        listen = partial(self._listen, connection, itertools.chain([first], messages))
        threading.Thread(target=listen, name="kv-receiver", daemon=True).start()
        return iter(connection.outbox.get, None)

    def _answer(self, connection: Connection, offer: Offer) -> None:
        endpoint = self._endpoint
        if offer.decode_id != endpoint.worker_id:
            raise InvalidRequest(f"this is {endpoint.worker_id}, not {offer.decode_id[:40]!r}")
        connection.peer_tp = len(offer.gpu_ids)
        connection.fallback = fallback = self._fallback(connection, offer)
        refused = bool(fallback) and (offer.nccl_only or self._nccl.required)
        terms = Terms(
            tp=endpoint.tp, store_address=connection.store_address, fallback=fallback, refused=refused
        )
        connection.outbox.put(PeerMessage(terms=terms))
        if refused:
            self._refuse(connection, fallback)

    def _fallback(self, connection: Connection, offer: Offer) -> Fallback:
        theirs, ours = offer.gpu_ids, self._nccl.gpu_ids
        routes = self._endpoint.routes(len(theirs))
        if not all([*theirs, *ours]):
            return FALLBACK_DISABLED
        if any(theirs[route.source] == ours[route.target] for route in routes):
            return FALLBACK_SHARED_GPU
        return self._claim_nccl(connection, evict=offer.busy)

    def _handle(self, connection: Connection, message: PeerMessage) -> None:
        kind = message.WhichOneof("kind")
        if kind == "offer" and not connection.peer_tp:
            self._answer(connection, message.offer)
        elif kind == "connect" and connection.peer_tp and not connection.launched:
            connection.fallback = connection.fallback or message.connect
            if connection.fallback and self._nccl.required:
                self._refuse(connection, connection.fallback)
                return
            connection.connect()
            self._wake_engine()
        elif kind == "chunk" and connection.launched:
            self._check(message.chunk)
            self._announced.append((connection, message.chunk))
            self.receive_what_fits()
        else:
            raise InvalidRequest(f"the prefill worker sent {kind} out of turn")

    def _check(self, chunk: KvChunk) -> None:
        if chunk.group >= len(self._endpoint.staging.spec.groups):
            raise InvalidRequest(f"the cache has no group {chunk.group}")
        if not 0 < self._staged_tokens(chunk) <= self._space.capacity:
            raise InvalidRequest(f"a chunk of {chunk.token_count} tokens does not fit the staging buffer")
        if chunk.next_token >= self._endpoint.spec.vocab_size:
            raise InvalidRequest("the chunk's token is outside the vocabulary")

    def _staged_tokens(self, chunk: KvChunk) -> int:
        cache = self._endpoint.staging.spec
        return chunk.token_count * cache.staged_tokens(cache.groups[chunk.group])

    def receive_what_fits(self) -> None:
        while self._announced:
            connection, chunk = self._announced[0]
            # Otherwise a steady flow of receives would keep a flexible worker from ever starting a round.
            if connection.nccl and self.other_side and self.other_side.awaits_round:
                return
            if (offset := self._space.allocate(self._staged_tokens(chunk))) is None:
                return
            self._announced.popleft()
            connection.transfer(offset, chunk, partial(self._settle, offset, chunk))
            if connection.nccl:
                self._wake_engine()

    def _settle(self, offset: int, chunk: KvChunk, failure: str) -> None:
        if failure:
            self._release(offset)
            self._wake_sender()
        else:
            self._notify(TransferEvent(received=ChunkReceived(buffer_id=offset, chunk=chunk)))

    def _release(self, offset: int) -> None:
        self._space.release(offset)
        self.receive_what_fits()

    def _wake_sender(self) -> None:
        """A round of sends may have been waiting for what has just ended."""
        if self.other_side:
            self._wake_engine()

    def _changed(self, connection: Connection) -> None:
        super()._changed(connection)
        self._wake_sender()
        if connection.failure:
            del self._stores[connection]
            self._announced = deque(each for each in self._announced if each[0] is not connection)
            self.receive_what_fits()
