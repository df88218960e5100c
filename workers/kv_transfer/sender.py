"""A prefill rank's links.

The engine's thread calls `KvSender.send`, which never blocks. Each link's thread takes parcels from a queue
that the scheduler's send window bounds. Every parcel is settled once: as sent, or as failed the moment the
link's stream ends. That frees the window at once, though torch may hold the thread until its own timeout.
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
class Parcel:
    chunk: KvChunk
    kv: torch.Tensor
    gathered: torch.cuda.Event | None
    settle: Callable[[str], None]  # with the failure, or the empty string


class KvSender:
    def __init__(self, end: TransferEndpoint, tp: int, notify: Callable[[TransferEvent], None]) -> None:
        self._end = end
        self._tp = tp
        self._notify = notify
        self._links: dict[tuple[str, int], _Link] = {}

    def send(self, send: Send, kv: torch.Tensor) -> None:
        """Sends each decode rank its heads of `kv`, then gives one Departure notice."""
        addresses = send.destination.rank_addresses
        routes = [
            r for r in kv_routes(self._end.spec, self._tp, len(addresses)) if r.source == self._end.rank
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
            heads = kv.narrow(0, route.heads.start - self._end.heads.start, len(route.heads))
            parcel = Parcel(chunk, heads, gathered, tally.settle)
            key = (send.destination.worker_id, route.target)
            if key not in self._links or not self._links[key].put(parcel):
                self._links = {key: link for key, link in self._links.items() if link.is_alive()}
                self._links[key] = _Link(
                    self._end, send.destination.worker_id, addresses[route.target], parcel
                )
        tally.settle("")

    def close(self) -> None:
        for link in self._links.values():
            link.discard("it was closed")
            link.join()


class _Tally:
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


class _Link(threading.Thread):
    def __init__(self, end: TransferEndpoint, worker_id: str, address: str, first: Parcel) -> None:
        super().__init__(name=f"link-to-{worker_id}", daemon=True)
        self._end = end
        self._worker_id = worker_id
        self._address = address
        self._parcels = deque([first])  # unsettled; the first may be on its way
        self._requests: queue.SimpleQueue[ChannelRequest | None] = queue.SimpleQueue()
        self._broken = threading.Event()
        self._changed = threading.Condition()
        self.start()

    def put(self, parcel: Parcel) -> bool:
        """False if the link has been discarded."""
        with self._changed:
            if self._broken.is_set():
                return False
            self._parcels.append(parcel)
            self._changed.notify()
            return True

    def discard(self, cause: str) -> None:
        """Idempotent, and safe from any thread."""
        with self._changed:
            self._broken.set()
            self._changed.notify()
            failed, self._parcels = self._parcels, deque()
        failure = f"the KV link to {self._worker_id} failed: {cause}"
        if failed:
            log.warning("%s", failure)
        for parcel in failed:
            parcel.settle(failure)

    def run(self) -> None:
        with ExitStack() as resources:
            try:
                self._carry(*self._open(resources))
            except Exception as error:
                self.discard(error.details() if isinstance(error, grpc.Call) else first_line(error))

    def _open(self, resources: ExitStack) -> tuple[Channel, Iterator[ChannelReply]]:
        channel = resources.enter_context(rpc.channel(self._address))
        resources.callback(self._requests.put, None)
        gpu = resources.enter_context(self._end.nccl_offer())
        self._requests.put(ChannelRequest(offer=ChannelOffer(worker_id=self._worker_id, gpu_uuid=gpu)))
        replies = KvTransferStub(channel).OpenChannel(iter(self._requests.get, None))
        replies.add_done_callback(lambda call: self.discard(call.details() or "the receiver closed it"))
        terms = _expect(replies, "terms").terms
        store = join_store(rpc.host_of(self._address), terms.store_port, TRANSFER_TIMEOUT_S)
        wire = resources.enter_context(closing(Channel(self._end, store, SENDER, terms.nccl, self._broken)))
        log.info("linked to %s over %s", self._worker_id, "NCCL" if terms.nccl else "gloo")
        return wire, replies

    def _carry(self, wire: Channel, replies: Iterator[ChannelReply]) -> None:
        for number in itertools.count():
            with self._changed:
                self._changed.wait_for(lambda: self._parcels or self._broken.is_set())
                if self._broken.is_set():
                    return
                parcel = self._parcels[0]
            parcel.chunk.sequence_number = number
            if parcel.gathered:
                parcel.gathered.synchronize()
            self._requests.put(ChannelRequest(chunk=parcel.chunk))
            _expect(replies, "ready", number)
            wire.send(parcel.kv)
            _expect(replies, "received", number)
            del parcel  # The buffer is free before the window says so.
            with self._changed:
                if self._broken.is_set():
                    return
                settle = self._parcels.popleft().settle
            settle("")


def _expect(replies: Iterator[ChannelReply], kind: str, number: int | None = None) -> ChannelReply:
    reply = next(replies, ChannelReply())
    if reply.WhichOneof("kind") != kind or (number is not None and getattr(reply, kind) != number):
        raise ChannelError(f"the receiver did not answer {kind!r}")
    return reply
