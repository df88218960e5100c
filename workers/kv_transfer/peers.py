"""What the sender and the receiver share: a worker's connections, and its budget of NCCL channels."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import grpc

from cluster.errors import BatonError
from cluster.timeouts import NCCL_RETRY_S, TEND_EVERY_S
from protos.admin_pb2 import KvChannel
from protos.rank_pb2 import TransferEvent
from protos.worker_pb2 import (
    FALLBACK_NCCL_FAILED,
    FALLBACK_NO_ROOM,
    FALLBACK_NONE,
    Fallback,
    PeerMessage,
    PeersReply,
)
from workers.kv_transfer.connection import FALLBACK_TEXT, Connection
from workers.kv_transfer.order import LaunchOrder

log = logging.getLogger(__name__)

RETRY_GROWTH = 4  # A try that hangs stops both workers' engines, so tries must soon become rare.


@dataclass(frozen=True)
class NcclPolicy:
    gpu_ids: Sequence[str]  # of each rank, and empty strings if the worker does not use NCCL
    channels: int  # the most that a rank may have
    required: bool  # `--kv-transfer nccl`


@dataclass(frozen=True)
class _Backoff:
    """How long to leave NCCL alone after it failed to connect to a peer."""

    since: float
    seconds: float


class Peers(ABC):
    """One side of KV transfer. Methods for gRPC's threads take `LaunchOrder.lock`, and the rest expect it."""

    sends: ClassVar[bool]

    def __init__(self, order: LaunchOrder, nccl: NcclPolicy, notify: Callable[[TransferEvent], None]) -> None:
        self.other_side: Peers | None = None  # of a flexible worker
        self._order, self._endpoint = order, order.own_part.endpoints[self.sends]
        self._nccl = nccl
        self._notify = notify
        self._connections: list[Connection] = []  # those that have not been closed, oldest first
        self._refusals: dict[str, str] = {}  # by peer
        self._backoffs: dict[str, _Backoff] = {}  # by peer

    def is_for(self, peer_id: str) -> bool:
        """A flexible worker sends to the ids after its own, and receives from the others."""
        return not self.other_side or self.sends == (peer_id > self._endpoint.worker_id)

    def set_peers(self, addresses: Mapping[str, str]) -> PeersReply:
        """Takes the peers' addresses, and waits briefly until each has a connection."""

        def unconnected() -> list[str]:
            return [peer_id for peer_id in addresses if not self._open_to(peer_id)]

        with self._order.lock:
            self._tend(addresses)
            self._order.lock.wait_for(lambda: not unconnected(), TEND_EVERY_S)
            refusals = [self._refusals[peer_id] for peer_id in unconnected() if peer_id in self._refusals]
            return PeersReply(
                unconnected=unconnected(),
                refusal=refusals[0] if refusals else "",
                pausing=any(each.nccl and each.connecting for each in self._connections),
            )

    def channels(self) -> list[KvChannel]:
        with self._order.lock:
            return [channel for each in self._connections if each.is_open for channel in each.channels()]

    def close(self) -> None:
        with self._order.lock:
            for connection in list(self._connections):
                connection.close(f"{self._endpoint.worker_id} is stopping")

    def _tend(self, addresses: Mapping[str, str]) -> None:
        self._refusals = {peer_id: text for peer_id, text in self._refusals.items() if peer_id in addresses}
        self._backoffs = {peer_id: each for peer_id, each in self._backoffs.items() if peer_id in addresses}

    @abstractmethod
    def _handle(self, connection: Connection, message: PeerMessage) -> None:
        """Takes a message that only this side gets. It raises if the message breaks the protocol."""

    def _listen(self, connection: Connection, messages: Iterator[PeerMessage]) -> None:
        """Runs without the lock, on a thread of the connection's own, until the stream ends."""
        cause = "the stream ended"
        try:
            for message in messages:
                with self._order.lock:
                    if message.HasField("close"):
                        connection.close(message.close[:500])
                    elif message.HasField("confirm"):
                        connection.confirmed()
                    elif not connection.failure:
                        self._handle(connection, message)
        except grpc.RpcError as error:
            error.__traceback__ = None  # gRPC keeps the error, whose traceback would keep sockets open.
            cause = (isinstance(error, grpc.Call) and error.details()) or "the peer has gone"
        except BatonError as error:
            cause = str(error)
        finally:
            with self._order.lock:
                connection.close(cause)

    def _add(self, peer_id: str, *, busy: bool) -> Connection:
        connection = Connection(self._order, self._endpoint, peer_id, self._changed, busy=busy)
        self._connections.append(connection)
        return connection

    def _changed(self, connection: Connection) -> None:
        peer_id = connection.peer_id
        if connection.failure:
            self._connections.remove(connection)
            if connection.nccl and connection.connecting:
                last = self._backoffs.get(peer_id)
                seconds = last.seconds * RETRY_GROWTH if last else NCCL_RETRY_S
                self._backoffs[peer_id] = _Backoff(time.monotonic(), seconds)
            if connection.launched or not self._open_to(peer_id):  # A refused move to NCCL is routine.
                harmless = connection.connected and not connection.in_flight
                log.log(logging.INFO if harmless else logging.WARNING, "%s", connection.failure)
        elif connection.fallback_text:
            log.warning("connected to %s through host memory, because %s", peer_id, connection.fallback_text)
        else:
            log.info("connected to %s %s", peer_id, "over NCCL" if connection.nccl else "through host memory")
        self._order.lock.notify_all()

    def _open_to(self, peer_id: str) -> Connection | None:
        """The newest, since a connection over NCCL may be replacing one through host memory."""
        return next((c for c in reversed(self._connections) if c.peer_id == peer_id and c.is_open), None)

    def _over_nccl(self) -> list[Connection]:
        """Both sides' connections, since they share the worker's GPUs."""
        others = self.other_side._connections if self.other_side else []
        return [connection for connection in (*self._connections, *others) if connection.nccl]

    @property
    def awaits_round(self) -> bool:
        """Whether it has NCCL work that must wait until the worker's transfers have ended."""
        return False

    def _in_the_way(self, channels: int, *, evict: bool) -> list[Connection] | None:
        """The idle connections to close for this many more NCCL channels, or None if there is no room."""
        holders = self._over_nccl()
        lacking = channels + sum(holder.channels_per_rank for holder in holders) - self._nccl.channels
        victims = []
        for holder in holders:
            if lacking > 0 and evict and holder.idle:
                victims.append(holder)
                lacking -= holder.channels_per_rank
        return victims if lacking <= 0 else None

    def _backs_off(self, peer_id: str) -> bool:
        backoff = self._backoffs.get(peer_id)
        return backoff is not None and time.monotonic() < backoff.since + backoff.seconds

    def _claim_nccl(self, connection: Connection, *, evict: bool) -> Fallback:
        """Makes room for the connection's NCCL channels, or says why this worker will not."""
        if self._backs_off(connection.peer_id):
            return FALLBACK_NCCL_FAILED
        victims = self._in_the_way(connection.channels_per_rank, evict=evict)
        for victim in victims or ():
            victim.close(f"it was idle, and {connection.peer_id} needs its NCCL channels")
        return FALLBACK_NO_ROOM if victims is None else FALLBACK_NONE

    def _refuse(self, connection: Connection, fallback: Fallback) -> None:
        """Closes a connection that may not go through host memory."""
        reason = FALLBACK_TEXT.get(fallback, "a worker runs on a CPU or with --kv-transfer host")
        cause = f"it must use NCCL, but {reason}. With --kv-transfer auto, KV can go through host memory"
        connection.close(cause)
        # Room may come later, and a refused move to NCCL leaves the old connection open.
        if fallback != FALLBACK_NO_ROOM and not self._open_to(connection.peer_id):
            self._refusals[connection.peer_id] = connection.failure

    def _wake_engine(self) -> None:
        self._notify(TransferEvent())
