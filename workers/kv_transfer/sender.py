"""The sending side of KV transfer, on a prefill rank.

The engine's thread calls `KvSender.send`, which never blocks. Each channel has a thread that takes chunks
from a queue, which the scheduler's send window bounds. Every chunk is settled once: as sent, or as failed
the moment the channel's stream ends. That frees the window at once, though torch may hold the thread until
its own timeout.
"""

import itertools
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass

import grpc
import torch

from cluster import rpc
from cluster.model.sharding import kv_routes
from cluster.timeouts import TRANSFER_TIMEOUT_S
from protos.rank_pb2 import ChunkSent, Send, TransferEvent
from protos.worker_pb2 import ChannelOffer, ChannelReply, ChannelRequest, KvChunk
from protos.worker_pb2_grpc import KvTransferStub
from workers.kv_transfer.channel import SENDER, Channel, ChannelError, TransferEndpoint, first_line
from workers.process.groups import join_store

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _QueuedChunk:
    chunk: KvChunk
    kv: torch.Tensor
    gathered: torch.cuda.Event | None
    settle: Callable[[str], None]  # It takes the failure, or the empty string.


class KvSender:
    def __init__(self, endpoint: TransferEndpoint, tp: int, notify: Callable[[TransferEvent], None]) -> None:
        self._endpoint = endpoint
        self._tp = tp
        self._notify = notify
        self._channels: dict[tuple[str, int], _ChannelThread] = {}

    def send(self, send: Send, kv: torch.Tensor) -> None:
        """Sends each decode rank its heads of `kv`, and then notifies the engine with one `ChunkSent`."""
        addresses = send.destination.rank_addresses
        routes = [
            r
            for r in kv_routes(self._endpoint.spec, self._tp, len(addresses))
            if r.source == self._endpoint.rank
        ]
        tally = _Tally(send.send_id, len(routes) + 1, self._notify)
        gathered = torch.cuda.current_stream().record_event() if kv.is_cuda else None
        for route in routes:
            chunk = KvChunk(
                attempt_id=send.attempt_id,
                start=send.start,
                token_count=len(send.slots),
                first_head=route.heads.start,
                head_count=len(route.heads),
                next_token=send.next_token if send.HasField("next_token") else None,
            )
            heads = kv.narrow(0, route.heads.start - self._endpoint.cache.heads.start, len(route.heads))
            queued = _QueuedChunk(chunk, heads, gathered, tally.settle)
            key = (send.destination.worker_id, route.target)
            if key not in self._channels or not self._channels[key].put(queued):
                self._channels = {
                    key: channel for key, channel in self._channels.items() if channel.is_alive()
                }
                self._channels[key] = _ChannelThread(
                    self._endpoint, send.destination.worker_id, addresses[route.target], queued
                )
        tally.settle("")

    def close(self) -> None:
        for channel in self._channels.values():
            channel.discard("it was closed")
            channel.join()


class _Tally:
    """Waits for every part of one `Send` to be settled."""

    def __init__(self, send_id: int, parts: int, notify: Callable[[TransferEvent], None]) -> None:
        self._sent = ChunkSent(send_id=send_id)
        self._parts = parts
        self._notify = notify
        self._lock = threading.Lock()

    def settle(self, failure: str) -> None:
        with self._lock:
            self._sent.failure = self._sent.failure or failure
            self._parts -= 1
            if not self._parts:
                self._notify(TransferEvent(sent=self._sent))


class _ChannelThread(threading.Thread):
    def __init__(self, endpoint: TransferEndpoint, worker_id: str, address: str, first: _QueuedChunk) -> None:
        super().__init__(name=f"channel-to-{worker_id}", daemon=True)
        self._endpoint = endpoint
        self._worker_id = worker_id
        self._address = address
        self._queue = deque([first])  # Unsettled chunks. The first may be in transfer.
        self._requests: queue.SimpleQueue[ChannelRequest | None] = queue.SimpleQueue()
        self._broken = threading.Event()
        self._changed = threading.Condition()
        self.start()

    def put(self, queued: _QueuedChunk) -> bool:
        """False if the channel has been discarded."""
        with self._changed:
            if self._broken.is_set():
                return False
            self._queue.append(queued)
            self._changed.notify()
            return True

    def discard(self, cause: str) -> None:
        """Idempotent, and safe from any thread."""
        with self._changed:
            self._broken.set()
            self._changed.notify()
            failed, self._queue = self._queue, deque()
        failure = f"the KV channel to {self._worker_id} failed: {cause}"
        if failed:
            log.warning("%s", failure)
        for queued in failed:
            queued.settle(failure)

    def run(self) -> None:
        with ExitStack() as resources:
            try:
                self._send_chunks(*self._open(resources))
            except Exception as error:
                self.discard(error.details() if isinstance(error, grpc.Call) else first_line(error))

    def _open(self, resources: ExitStack) -> tuple[Channel, Iterator[ChannelReply]]:
        connection = resources.enter_context(rpc.channel(self._address))
        resources.callback(self._requests.put, None)
        gpu = resources.enter_context(self._endpoint.nccl_offer())
        self._requests.put(ChannelRequest(offer=ChannelOffer(worker_id=self._worker_id, gpu_uuid=gpu)))
        replies = KvTransferStub(connection).OpenChannel(iter(self._requests.get, None))
        replies.add_done_callback(lambda call: self.discard(call.details() or "the receiver closed it"))
        terms = _expect(replies, "terms").terms
        store = join_store(rpc.host_of(self._address), terms.store_port, TRANSFER_TIMEOUT_S)
        channel = resources.enter_context(
            closing(Channel(self._endpoint, store, SENDER, terms.nccl, self._broken))
        )
        log.info("opened a KV channel to %s over %s", self._worker_id, "NCCL" if terms.nccl else "gloo")
        return channel, replies

    def _send_chunks(self, channel: Channel, replies: Iterator[ChannelReply]) -> None:
        for number in itertools.count():
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._broken.is_set())
                if self._broken.is_set():
                    return
                queued = self._queue[0]
            queued.chunk.sequence_number = number
            if queued.gathered:
                queued.gathered.synchronize()
            self._requests.put(ChannelRequest(chunk=queued.chunk))
            _expect(replies, "ready", number)
            channel.send(queued.kv)
            _expect(replies, "received", number)
            del queued  # The buffer must be freed before the send window counts it as free.
            with self._changed:
                if self._broken.is_set():
                    return
                settle = self._queue.popleft().settle
            settle("")


def _expect(replies: Iterator[ChannelReply], kind: str, number: int | None = None) -> ChannelReply:
    reply = next(replies, ChannelReply())
    if reply.WhichOneof("kind") != kind or (number is not None and getattr(reply, kind) != number):
        raise ChannelError(f"the receiver did not answer {kind!r}")
    return reply
