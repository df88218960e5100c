"""A decode rank's links.

Each link runs on the gRPC thread of its stream, and receives into buffers, never into pages. A buffer
counts against the staging cap until the engine's thread takes it; a link waits while the cap is reached. A
link whose stream ends gives up its share at once, though torch may hold its thread until its own timeout.
"""

import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing

import grpc
import torch

from protos import worker_pb2_grpc
from protos.rank_pb2 import Arrival, Notice
from protos.worker_pb2 import LinkReply, LinkRequest, LinkTerms, Piece
from workers.groups import host_store
from workers.links.wire import RECEIVER, TRANSFER_TIMEOUT_S, LinkEnd, LinkError, Wire, first_line

log = logging.getLogger(__name__)


class Inbound(worker_pb2_grpc.LinkServicer):
    def __init__(self, end: LinkEnd, staging_tokens: int, notify: Callable[[Notice], None]) -> None:
        self._end = end
        self._notify = notify
        self._capacity = self._free = staging_tokens * len(end.heads)  # heads times tokens
        self._freed = threading.Condition()
        self._travelling: dict[threading.Event, Piece] = {}  # by the link's `broken`
        self._buffer_ids = itertools.count()
        self._buffers: dict[int, tuple[Piece, torch.Tensor]] = {}

    def take(self, buffer_id: int) -> tuple[int, torch.Tensor]:
        """An arrived piece's first head, within this rank, and its KV."""
        piece, kv = self._buffers.pop(buffer_id)
        if kv.is_cuda:
            kv.record_stream(torch.cuda.current_stream())
        self._release(piece)
        return piece.first_head - self._end.heads.start, kv

    def Carry(self, requests: Iterator[LinkRequest], context: grpc.ServicerContext) -> Iterator[LinkReply]:
        broken = threading.Event()
        context.add_callback(lambda: self._break(broken))
        try:
            offer = next(requests, LinkRequest()).offer
            if offer.worker_id != self._end.worker_id:
                raise LinkError(f"this is {self._end.worker_id}, not {offer.worker_id[:40]!r}")
            with self._end.nccl_offer() as gpu:
                # NCCL refuses two ranks on one GPU.
                nccl = bool(gpu and offer.gpu_uuid) and gpu != offer.gpu_uuid
                store = host_store(self._end.host, TRANSFER_TIMEOUT_S)
                yield LinkReply(terms=LinkTerms(store_port=store.port, nccl=nccl))
                with closing(Wire(self._end, store, RECEIVER, nccl, broken)) as wire:
                    for number, request in enumerate(requests):
                        self._check(request.piece, number)
                        yield from self._receive(wire, request.piece, broken)
        except grpc.RpcError as error:
            error.__traceback__ = None  # gRPC keeps the error, and through this frame the store's sockets.
            log.info("a prefill worker closed its link")
        except RuntimeError as error:
            cause = first_line(error)
            log.warning("an incoming KV link failed: %s", cause)
            context.abort(grpc.StatusCode.ABORTED, cause)

    def _check(self, piece: Piece, number: int) -> None:
        heads = self._end.heads
        if piece.sequence_number != number:
            raise LinkError(f"piece {piece.sequence_number} came in place of piece {number}")
        if not heads.start <= piece.first_head <= heads.stop - piece.head_count:
            raise LinkError("the piece has heads that this rank does not hold")
        if not 0 < _size(piece) <= self._capacity:
            raise LinkError(f"a piece of {piece.token_count} tokens does not fit the staging buffers")
        if piece.next_token >= self._end.spec.vocab_size:
            raise LinkError("the piece's token is outside the vocabulary")

    def _receive(self, wire: Wire, piece: Piece, broken: threading.Event) -> Iterator[LinkReply]:
        """After any error the stream ends, and `_break` releases the piece's share."""
        spec, buffer_id = self._end.spec, next(self._buffer_ids)
        with self._freed:
            self._freed.wait_for(lambda: self._free >= _size(piece) or broken.is_set())
            if broken.is_set():
                raise LinkError("the sender left while it waited for a buffer")
            self._free -= _size(piece)
            self._travelling[broken] = piece
        yield LinkReply(ready=piece.sequence_number)
        kv = wire.receive((piece.head_count, spec.layers, 2, piece.token_count, spec.head_dim))
        with self._freed:
            if broken.is_set():
                raise LinkError("the sender left in the middle of a transfer")
            self._buffers[buffer_id] = (self._travelling.pop(broken), kv)
        del kv  # It must go when the engine takes it.
        self._notify(Notice(arrival=Arrival(rank=self._end.rank, buffer_id=buffer_id, piece=piece)))
        yield LinkReply(received=piece.sequence_number)

    def _break(self, broken: threading.Event) -> None:
        with self._freed:
            broken.set()
            self._freed.notify_all()
            if piece := self._travelling.pop(broken, None):
                self._release(piece)

    def _release(self, piece: Piece) -> None:
        with self._freed:
            self._free += _size(piece)
            self._freed.notify_all()


def _size(piece: Piece) -> int:
    return piece.head_count * piece.token_count
