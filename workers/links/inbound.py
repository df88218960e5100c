"""A decode rank's links.

Each link runs on the gRPC thread of its stream, and receives into buffers, never into pages. A buffer
counts against the staging cap until the engine's thread takes it; a link waits while the cap is reached.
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
from workers.links.wire import RECEIVER, TRANSFER_TIMEOUT_S, LinkEnd, LinkError, Wire

log = logging.getLogger(__name__)


class Inbound(worker_pb2_grpc.LinkServicer):
    def __init__(self, end: LinkEnd, staging_tokens: int, notify: Callable[[Notice], None]) -> None:
        self._end = end
        self._notify = notify
        self._capacity = self._free = staging_tokens * len(end.heads)  # heads times tokens
        self._freed = threading.Condition()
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
        context.add_callback(broken.set)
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
                        yield from self._receive(wire, request.piece)
        except grpc.RpcError:
            log.info("a prefill worker closed its link")
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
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

    def _receive(self, wire: Wire, piece: Piece) -> Iterator[LinkReply]:
        spec, buffer_id = self._end.spec, next(self._buffer_ids)
        with self._freed:
            self._freed.wait_for(lambda: self._free >= _size(piece))
            self._free -= _size(piece)
        try:
            yield LinkReply(ready=piece.sequence_number)
            shape = (piece.head_count, spec.layers, 2, piece.token_count, spec.head_dim)
            self._buffers[buffer_id] = (piece, wire.receive(shape))
        except BaseException:
            self._release(piece)
            raise
        self._notify(Notice(arrival=Arrival(rank=self._end.rank, buffer_id=buffer_id, piece=piece)))
        yield LinkReply(received=piece.sequence_number)

    def _release(self, piece: Piece) -> None:
        with self._freed:
            self._free += _size(piece)
            self._freed.notify_all()


def _size(piece: Piece) -> int:
    return piece.head_count * piece.token_count
