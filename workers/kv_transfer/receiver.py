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

from cluster.timeouts import TRANSFER_TIMEOUT_S
from protos import worker_pb2_grpc
from protos.rank_pb2 import ChunkReceived, TransferEvent
from protos.worker_pb2 import ChannelReply, ChannelRequest, ChannelTerms, KvChunk
from workers.kv_transfer.channel import RECEIVER, Channel, ChannelError, TransferEndpoint, first_line
from workers.process.groups import host_store

log = logging.getLogger(__name__)


class KvReceiver(worker_pb2_grpc.KvTransferServicer):
    def __init__(
        self, end: TransferEndpoint, staging_tokens: int, notify: Callable[[TransferEvent], None]
    ) -> None:
        self._end = end
        self._notify = notify
        self._capacity = self._free = staging_tokens * len(end.heads)  # heads times tokens
        self._freed = threading.Condition()
        self._travelling: dict[threading.Event, KvChunk] = {}  # by the link's `broken`
        self._buffer_ids = itertools.count()
        self._buffers: dict[int, tuple[KvChunk, torch.Tensor]] = {}

    def take(self, buffer_id: int) -> tuple[int, torch.Tensor]:
        """An arrived piece's first head, within this rank, and its KV."""
        chunk, kv = self._buffers.pop(buffer_id)
        if kv.is_cuda:
            kv.record_stream(torch.cuda.current_stream())
        self._release(chunk)
        return chunk.first_head - self._end.heads.start, kv

    def OpenChannel(
        self, requests: Iterator[ChannelRequest], context: grpc.ServicerContext
    ) -> Iterator[ChannelReply]:
        broken = threading.Event()
        context.add_callback(lambda: self._break(broken))
        try:
            offer = next(requests, ChannelRequest()).offer
            if offer.worker_id != self._end.worker_id:
                raise ChannelError(f"this is {self._end.worker_id}, not {offer.worker_id[:40]!r}")
            with self._end.nccl_offer() as gpu:
                # NCCL refuses two ranks on one GPU.
                nccl = bool(gpu and offer.gpu_uuid) and gpu != offer.gpu_uuid
                store = host_store(self._end.host, TRANSFER_TIMEOUT_S)
                yield ChannelReply(terms=ChannelTerms(store_port=store.port, nccl=nccl))
                with closing(Channel(self._end, store, RECEIVER, nccl, broken)) as wire:
                    for number, request in enumerate(requests):
                        self._check(request.chunk, number)
                        yield from self._receive(wire, request.chunk, broken)
        except grpc.RpcError as error:
            error.__traceback__ = None  # gRPC keeps the error, and through this frame the store's sockets.
            log.info("a prefill worker closed its link")
        except RuntimeError as error:
            cause = first_line(error)
            log.warning("an incoming KV link failed: %s", cause)
            context.abort(grpc.StatusCode.ABORTED, cause)

    def _check(self, chunk: KvChunk, number: int) -> None:
        heads = self._end.heads
        if chunk.sequence_number != number:
            raise ChannelError(f"piece {chunk.sequence_number} came in place of piece {number}")
        if not heads.start <= chunk.first_head <= heads.stop - chunk.head_count:
            raise ChannelError("the piece has heads that this rank does not hold")
        if not 0 < _size(chunk) <= self._capacity:
            raise ChannelError(f"a piece of {chunk.token_count} tokens does not fit the staging buffers")
        if chunk.next_token >= self._end.spec.vocab_size:
            raise ChannelError("the piece's token is outside the vocabulary")

    def _receive(self, wire: Channel, chunk: KvChunk, broken: threading.Event) -> Iterator[ChannelReply]:
        """After any error the stream ends, and `_break` releases the piece's share."""
        spec, buffer_id = self._end.spec, next(self._buffer_ids)
        with self._freed:
            self._freed.wait_for(lambda: self._free >= _size(chunk) or broken.is_set())
            if broken.is_set():
                raise ChannelError("the sender left while it waited for a buffer")
            self._free -= _size(chunk)
            self._travelling[broken] = chunk
        yield ChannelReply(ready=chunk.sequence_number)
        kv = wire.receive((chunk.head_count, spec.layers, 2, chunk.token_count, spec.head_dim))
        with self._freed:
            if broken.is_set():
                raise ChannelError("the sender left in the middle of a transfer")
            self._buffers[buffer_id] = (self._travelling.pop(broken), kv)
        del kv  # It must go when the engine takes it.
        self._notify(
            TransferEvent(received=ChunkReceived(rank=self._end.rank, buffer_id=buffer_id, chunk=chunk))
        )
        yield ChannelReply(received=chunk.sequence_number)

    def _break(self, broken: threading.Event) -> None:
        with self._freed:
            broken.set()
            self._freed.notify_all()
            if chunk := self._travelling.pop(broken, None):
                self._release(chunk)

    def _release(self, chunk: KvChunk) -> None:
        with self._freed:
            self._free += _size(chunk)
            self._freed.notify_all()


def _size(chunk: KvChunk) -> int:
    return chunk.head_count * chunk.token_count
