"""A prefill rank's links.

The engine's thread calls `Outbound.send`, which never blocks. Each link's thread takes parcels from a queue
that the scheduler's send window bounds, and settles every one, as sent or as failed.
"""

import logging
import queue
import threading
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
from workers.links.wire import SENDER, TRANSFER_TIMEOUT_S, LinkEnd, LinkError, Wire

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
            link.close()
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
        self._parcels: queue.SimpleQueue[Parcel | None] = queue.SimpleQueue()
        self._requests: queue.SimpleQueue[LinkRequest | None] = queue.SimpleQueue()
        self._broken = threading.Event()
        self._lock = threading.Lock()
        self._parcels.put(first)
        self.start()

    def put(self, parcel: Parcel) -> bool:
        """False if the link has been discarded."""
        with self._lock:
            if self._broken.is_set():
                return False
            self._parcels.put(parcel)
            return True

    def close(self) -> None:
        with self._lock:
            self._broken.set()
            self._parcels.put(None)

    def run(self) -> None:
        failure = f"the KV link to {self._worker_id} closed"
        try:
            with ExitStack() as resources:
                self._carry(*self._open(resources))
        except (grpc.RpcError, RuntimeError) as error:
            cause = error.details() if isinstance(error, grpc.Call) else str(error).partition("\n")[0]
            failure = f"the KV link to {self._worker_id} failed: {cause}"
            log.warning("%s", failure)
        finally:
            self.close()
            while not self._parcels.empty():
                if parcel := self._parcels.get():
                    parcel.settle(failure)

    def _open(self, resources: ExitStack) -> tuple[Wire, Iterator[LinkReply]]:
        channel = resources.enter_context(rpc.channel(self._address))
        resources.callback(self._requests.put, None)
        gpu = resources.enter_context(self._end.nccl_offer())
        self._requests.put(LinkRequest(offer=LinkOffer(worker_id=self._worker_id, gpu_uuid=gpu)))
        replies = LinkStub(channel).Carry(iter(self._requests.get, None))
        replies.add_done_callback(lambda _: self.close())
        terms = _expect(replies, "terms").terms
        store = join_store(rpc.host_of(self._address), terms.store_port, TRANSFER_TIMEOUT_S)
        wire = resources.enter_context(closing(Wire(self._end, store, SENDER, terms.nccl, self._broken)))
        log.info("linked to %s over %s", self._worker_id, "NCCL" if terms.nccl else "gloo")
        return wire, replies

    def _carry(self, wire: Wire, replies: Iterator[LinkReply]) -> None:
        number = 0
        while parcel := self._parcels.get():
            parcel.piece.sequence_number = number
            try:
                if parcel.gathered:
                    parcel.gathered.synchronize()
                self._requests.put(LinkRequest(piece=parcel.piece))
                _expect(replies, "ready", number)
                wire.send(parcel.kv)
                _expect(replies, "received", number)
            except BaseException:
                self._parcels.put(parcel)
                raise
            settle, parcel = parcel.settle, None  # The buffer is free before the window says so.
            settle("")
            number += 1


def _expect(replies: Iterator[LinkReply], kind: str, number: int | None = None) -> LinkReply:
    reply = next(replies, LinkReply())
    if reply.WhichOneof("kind") != kind or (number is not None and getattr(reply, kind) != number):
        raise LinkError(f"the receiver did not answer {kind!r}")
    return reply
