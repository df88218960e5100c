"""A prefill rank's links.

The engine's thread calls `Outbound.send`, which never blocks. Each link's thread takes parcels from a queue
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
from cluster.sharding import kv_routes
from protos.rank_pb2 import Departure, Notice, Send
from protos.worker_pb2 import LinkOffer, LinkReply, LinkRequest, Piece
from protos.worker_pb2_grpc import LinkStub
from workers.groups import join_store
from workers.links.wire import SENDER, TRANSFER_TIMEOUT_S, LinkEnd, LinkError, Wire, first_line

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Parcel:
    piece: Piece
    kv: torch.Tensor
    gathered: torch.cuda.Event | None
    settle: Callable[[str], None]  # with the failure, or the empty string


class Outbound:
    def __init__(self, end: LinkEnd, tp: int, notify: Callable[[Notice], None]) -> None:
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
            piece = Piece(
                ticket=send.ticket,
                start=send.start,
                token_count=len(send.slots),
                first_head=route.heads.start,
                head_count=len(route.heads),
                next_token=send.next_token if send.HasField("next_token") else None,
            )
            heads = kv.narrow(0, route.heads.start - self._end.heads.start, len(route.heads))
            parcel = Parcel(piece, heads, gathered, tally.settle)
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
    def __init__(self, send_id: int, parts: int, notify: Callable[[Notice], None]) -> None:
        self._departure = Departure(send_id=send_id)
        self._parts = parts
        self._notify = notify
        self._lock = threading.Lock()

    def settle(self, failure: str) -> None:
        with self._lock:
            self._departure.failure = self._departure.failure or failure
            self._parts -= 1
            if not self._parts:
                self._notify(Notice(departure=self._departure))


class _Link(threading.Thread):
    def __init__(self, end: LinkEnd, worker_id: str, address: str, first: Parcel) -> None:
        super().__init__(name=f"link-to-{worker_id}", daemon=True)
        self._end = end
        self._worker_id = worker_id
        self._address = address
        self._parcels = deque([first])  # unsettled; the first may be on its way
        self._requests: queue.SimpleQueue[LinkRequest | None] = queue.SimpleQueue()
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

    def _open(self, resources: ExitStack) -> tuple[Wire, Iterator[LinkReply]]:
        channel = resources.enter_context(rpc.channel(self._address))
        resources.callback(self._requests.put, None)
        gpu = resources.enter_context(self._end.nccl_offer())
        self._requests.put(LinkRequest(offer=LinkOffer(worker_id=self._worker_id, gpu_uuid=gpu)))
        replies = LinkStub(channel).Carry(iter(self._requests.get, None))
        replies.add_done_callback(lambda call: self.discard(call.details() or "the receiver closed it"))
        terms = _expect(replies, "terms").terms
        store = join_store(rpc.host_of(self._address), terms.store_port, TRANSFER_TIMEOUT_S)
        wire = resources.enter_context(closing(Wire(self._end, store, SENDER, terms.nccl, self._broken)))
        log.info("linked to %s over %s", self._worker_id, "NCCL" if terms.nccl else "gloo")
        return wire, replies

    def _carry(self, wire: Wire, replies: Iterator[LinkReply]) -> None:
        for number in itertools.count():
            with self._changed:
                self._changed.wait_for(lambda: self._parcels or self._broken.is_set())
                if self._broken.is_set():
                    return
                parcel = self._parcels[0]
            parcel.piece.sequence_number = number
            if parcel.gathered:
                parcel.gathered.synchronize()
            self._requests.put(LinkRequest(piece=parcel.piece))
            _expect(replies, "ready", number)
            wire.send(parcel.kv)
            _expect(replies, "received", number)
            del parcel  # The buffer is free before the window says so.
            with self._changed:
                if self._broken.is_set():
                    return
                settle = self._parcels.popleft().settle
            settle("")


def _expect(replies: Iterator[LinkReply], kind: str, number: int | None = None) -> LinkReply:
    reply = next(replies, LinkReply())
    if reply.WhichOneof("kind") != kind or (number is not None and getattr(reply, kind) != number):
        raise LinkError(f"the receiver did not answer {kind!r}")
    return reply
