"""The receiving side of KV transfer, on a decode rank.

Each channel runs on the gRPC thread of its stream, and receives into staging buffers, never into pages. When
a stream ends, its buffer is freed at once, though torch may hold the thread until its own timeout.
"""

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
from workers.kv_transfer.staging import StagingBuffers
from workers.process.groups import host_store

log = logging.getLogger(__name__)


class KvReceiver(worker_pb2_grpc.KvTransferServicer):
    def __init__(
        self, endpoint: TransferEndpoint, staging_tokens: int, notify: Callable[[TransferEvent], None]
    ) -> None:
        self._endpoint = endpoint
        self._notify = notify
        self._staging = StagingBuffers(len(endpoint.cache.heads), staging_tokens)

    def take(self, buffer_id: int) -> tuple[int, torch.Tensor]:
        """Returns a received chunk's first head, counted within this rank, and its KV."""
        chunk, kv = self._staging.take(buffer_id)
        if kv.is_cuda:
            kv.record_stream(torch.cuda.current_stream())
        return chunk.first_head - self._endpoint.cache.heads.start, kv

    def OpenChannel(
        self, requests: Iterator[ChannelRequest], context: grpc.ServicerContext
    ) -> Iterator[ChannelReply]:
        broken = threading.Event()
        context.add_callback(lambda: self._staging.abandon(broken))
        try:
            offer = next(requests, ChannelRequest()).offer
            if offer.worker_id != self._endpoint.worker_id:
                raise ChannelError(f"this is {self._endpoint.worker_id}, not {offer.worker_id[:40]!r}")
            with self._endpoint.nccl_offer() as gpu:
                # NCCL refuses two ranks on one GPU.
                nccl = bool(gpu and offer.gpu_uuid) and gpu != offer.gpu_uuid
                store = host_store(self._endpoint.host, TRANSFER_TIMEOUT_S)
                yield ChannelReply(terms=ChannelTerms(store_port=store.port, nccl=nccl))
                with closing(Channel(self._endpoint, store, RECEIVER, nccl, broken)) as channel:
                    for number, request in enumerate(requests):
                        self._check(request.chunk, number)
                        yield from self._receive(channel, request.chunk, broken)
        except grpc.RpcError as error:
            error.__traceback__ = None  # gRPC keeps the error, whose traceback would keep the store open.
            log.info("a prefill worker closed its channel")
        except RuntimeError as error:
            cause = first_line(error)
            log.warning("an incoming KV channel failed: %s", cause)
            context.abort(grpc.StatusCode.ABORTED, cause)

    def _check(self, chunk: KvChunk, number: int) -> None:
        heads = self._endpoint.cache.heads
        if chunk.sequence_number != number:
            raise ChannelError(f"chunk {chunk.sequence_number} came in place of chunk {number}")
        if not heads.start <= chunk.first_head <= heads.stop - chunk.head_count:
            raise ChannelError("the chunk has heads that this rank does not hold")
        if not self._staging.can_hold(chunk):
            raise ChannelError(f"a chunk of {chunk.token_count} tokens does not fit the staging buffers")
        if chunk.next_token >= self._endpoint.spec.vocab_size:
            raise ChannelError("the chunk's token is outside the vocabulary")

    def _receive(self, channel: Channel, chunk: KvChunk, broken: threading.Event) -> Iterator[ChannelReply]:
        """After any error the stream ends, which frees the chunk's staging buffer."""
        self._staging.reserve(chunk, broken)
        yield ChannelReply(ready=chunk.sequence_number)
        shape = self._endpoint.cache.chunk_shape(chunk.head_count, chunk.token_count)
        buffer_id = self._staging.fill(channel.receive(shape), broken)
        self._notify(
            TransferEvent(received=ChunkReceived(rank=self._endpoint.rank, buffer_id=buffer_id, chunk=chunk))
        )
        yield ChannelReply(received=chunk.sequence_number)
