"""The sending side of KV transfer, on rank 0 of a worker that can prefill.

It dials every worker that it may send to, ahead of any request. Each connection has a thread that reads its
stream. The scheduler's send window bounds the chunks, and each is settled once: as delivered or as failed.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from cluster import rpc
from cluster.errors import InvalidRequest
from cluster.timeouts import REDIAL_S, TRANSFER_TIMEOUT_S
from protos.rank_pb2 import ChunkSent, Copy, Operation, Send, TransferEvent
from protos.worker_pb2 import FALLBACK_NCCL_FAILED, FALLBACK_NO_ROOM, Offer, PeerMessage
from protos.worker_pb2_grpc import KvTransferStub
from workers.kv_cache.staging_space import header_of
from workers.kv_transfer.connection import Connection
from workers.kv_transfer.endpoint import SENDING
from workers.kv_transfer.order import LaunchOrder
from workers.kv_transfer.peers import NcclPolicy, Peers


class KvSender(Peers):
    sends = SENDING

    def __init__(self, order: LaunchOrder, nccl: NcclPolicy, notify: Callable[[TransferEvent], None]) -> None:
        super().__init__(order, nccl, notify)
        self._waiting: list[Send] = []  # These are in the staging buffer, and wait for a round.
        self._offers: dict[Connection, Offer] = {}  # until they are answered
        self._dialled_at: dict[str, float] = {}

    def send(self, sends: Sequence[Send]) -> None:
        for send in sends:
            gather = Copy(offset=send.offset, slots=send.slots, group=send.group)
            self._order.between_steps(Operation(gather=gather))
            self._waiting.append(send)
            if not self._connections_to(send.destination.worker_id):  # It broke, or was never made.
                self._dial(send.destination.worker_id, send.destination.address, busy=True)
        if not any(connection.in_flight for connection in self._over_nccl()):
            self._start_round()

    @property
    def awaits_round(self) -> bool:
        """While a round runs, the next cannot start anyway, so it is not said to wait."""
        if any(each.nccl and each.in_flight for each in self._connections):
            return False
        unlaunched = any(each.nccl and not each.launched for each in self._connections)
        return unlaunched or any(self._open_to(send.destination.worker_id) for send in self._waiting)

    def _start_round(self) -> None:
        """A new communicator has a round to itself, since both workers' engines stand still for it."""
        if agreed := next((c for c in self._connections if c.nccl and not c.launched), None):
            self._connect(agreed)
            return
        waiting, self._waiting = self._waiting, []
        for send in sorted(waiting, key=lambda send: send.destination.worker_id, reverse=True):
            if connection := self._open_to(send.destination.worker_id):
                connection.outbox.put(PeerMessage(chunk=(header := header_of(send))))
                connection.transfer(send.offset, header, partial(self._settle, send))
            else:
                self._waiting.append(send)

    def _settle(self, send: Send, failure: str) -> None:
        self._notify(TransferEvent(sent=ChunkSent(send_id=send.send_id, failure=failure)))

    def _tend(self, addresses: Mapping[str, str]) -> None:
        super()._tend(addresses)
        for connection in list(self._connections):
            if connection.idle and connection.peer_id not in addresses:
                connection.close("it was idle, and its decode worker has left the cluster")
            elif (
                connection.is_open
                and not connection.in_flight
                and self._open_to(connection.peer_id) != connection
            ):
                connection.close("a connection over NCCL has replaced it")
        now = time.monotonic()
        self._dialled_at = {peer_id: at for peer_id, at in self._dialled_at.items() if now - at < REDIAL_S}
        for peer_id in sorted(addresses.keys() - self._dialled_at.keys()):
            match self._connections_to(peer_id):
                case []:
                    self._dial(peer_id, addresses[peer_id], busy=False)
                case [only] if only.is_open and only.fallback in (FALLBACK_NO_ROOM, FALLBACK_NCCL_FAILED):
                    # KV keeps going through host memory until the new connection is open.
                    has_room = self._in_the_way(only.channels_per_rank, evict=not only.idle) is not None
                    if has_room and not self._backs_off(peer_id):
                        self._dial(peer_id, addresses[peer_id], busy=not only.idle, nccl_only=True)

    def _dial(self, peer_id: str, address: str, *, busy: bool, nccl_only: bool = False) -> None:
        connection = self._add(peer_id, busy=busy)
        self._dialled_at[peer_id] = time.monotonic()
        self._offers[connection] = offer = Offer(
            decode_id=peer_id,
            prefill_id=self._endpoint.worker_id,
            gpu_ids=self._nccl.gpu_ids,
            busy=busy,
            nccl_only=nccl_only or self._nccl.required,
        )
        connection.outbox.put(PeerMessage(offer=offer))
        threading.Thread(target=self._talk, args=(connection, address), name="kv-sender", daemon=True).start()

    def _talk(self, connection: Connection, address: str) -> None:
        with rpc.channel(address) as channel:
            stream = KvTransferStub(channel).Connect(iter(connection.outbox.get, None))
            # A server that is stopping may take the call, answer pings, and never answer the offer.
            patience = threading.Timer(
                TRANSFER_TIMEOUT_S, self._end_if_unanswered, (connection, stream.cancel)
            )
            patience.daemon = True
            patience.start()
            self._listen(connection, stream)
            patience.cancel()

    def _end_if_unanswered(self, connection: Connection, cancel: Callable[[], object]) -> None:
        with self._order.lock:
            if connection in self._offers:
                connection.close(f"it did not answer in {TRANSFER_TIMEOUT_S:g} s")
                cancel()

    def _handle(self, connection: Connection, message: PeerMessage) -> None:
        offer, terms = self._offers.pop(connection, None), message.terms
        if not offer or not message.HasField("terms"):
            raise InvalidRequest(f"the decode worker sent {message.WhichOneof('kind')} out of turn")
        connection.peer_tp, connection.store_address = terms.tp, terms.store_address
        fallback = terms.fallback or self._claim_nccl(connection, evict=offer.busy)
        if terms.refused or (fallback and offer.nccl_only):
            self._refuse(connection, fallback)
            return
        connection.fallback = fallback
        if connection.nccl:
            self._wake_engine()
        else:
            self._connect(connection)

    def _connect(self, connection: Connection) -> None:
        connection.outbox.put(PeerMessage(connect=connection.fallback))
        connection.connect()

    def _changed(self, connection: Connection) -> None:
        super()._changed(connection)
        self._offers.pop(connection, None)
        if not self._connections_to(connection.peer_id):
            for send in [s for s in self._waiting if s.destination.worker_id == connection.peer_id]:
                self._waiting.remove(send)
                self._settle(send, connection.failure)
        self._wake_engine()

    def _connections_to(self, peer_id: str) -> list[Connection]:
        return [connection for connection in self._connections if connection.peer_id == peer_id]
