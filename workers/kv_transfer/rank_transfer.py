"""One rank's part of KV transfer. It carries out rank 0's operations, and decides nothing."""

import threading
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from protos.rank_pb2 import Connect, Copy, Operation, OperationEnded, Transfer
from workers.kv_cache.tensors import KvCache
from workers.kv_cache.tiers.copier import PageCopier
from workers.kv_transfer.channel import Channel, Ended, HostChannel, NcclChannel
from workers.kv_transfer.endpoint import RECEIVING, SENDING, Endpoint

Report = Callable[[OperationEnded], None]


class RankTransfer:
    """The engine's thread runs the operations in a step's orders, and other threads run the rest."""

    def __init__(
        self, endpoints: Sequence[Endpoint], cache: KvCache, report: Report, copier: PageCopier | None
    ) -> None:
        self.endpoints = {endpoint.sends: endpoint for endpoint in endpoints}
        self._cache = cache
        self._report = report
        self._copier = copier
        self._lock = threading.Lock()
        # By connection. A closed one keeps an empty entry, since a close may overtake the orders to connect.
        self._channels: dict[int, list[Channel]] = {}

    def run(self, operation: Operation) -> None:
        ended = partial(self._ended, operation.id)
        match operation.WhichOneof("kind"):
            case "gather":
                self._gather(operation.gather)
            case "scatter":
                self._scatter(operation.scatter)
                ended("")
            case "connect":
                self._connect(operation.connect, ended)
            case "transfer":
                self._transfer(operation.transfer, ended)
            case "close":
                self._close(operation.close)
            case "save" if self._copier:
                self._copier.save(operation.save, ended)
            case "fetch" if self._copier:
                self._copier.fetch(operation.fetch, ended)
            case "restore" if self._copier:
                self._copier.restore(operation.restore)

    def _gather(self, copy: Copy) -> None:
        chunk = self.endpoints[SENDING].staging.chunk(copy.offset, len(copy.slots), copy.group)
        self._cache.gather(np.array(copy.slots, np.int32), chunk, copy.group)

    def _scatter(self, copy: Copy) -> None:
        chunk = self.endpoints[RECEIVING].staging.chunk(copy.offset, len(copy.slots), copy.group)
        self._cache.scatter(np.array(copy.slots, np.int32), 0, chunk, copy.group)

    def _connect(self, connect: Connect, ended: Ended) -> None:
        kind, endpoint = NcclChannel if connect.nccl else HostChannel, self.endpoints[connect.sends]
        new: list[Channel] = [kind(endpoint, route) for route in endpoint.own_routes(connect.peer_tp)]
        with self._lock:
            self._channels.setdefault(connect.connection_id, new)
        for channel in self._open_channels(connect, ended):
            channel.connect(connect.store_address, ended)

    def _transfer(self, transfer: Transfer, ended: Ended) -> None:
        for channel in self._open_channels(transfer, ended):
            channel.transfer(transfer, ended)

    def _open_channels(self, order: Connect | Transfer, ended: Ended) -> list[Channel]:
        """If the connection has been closed, it answers for each channel and returns none."""
        channels = self._channels[order.connection_id]
        if not channels:
            for _ in self.endpoints[order.sends].own_routes(order.peer_tp):
                ended("it was closed")
        return channels

    def _close(self, connection_id: int) -> None:
        with self._lock:
            channels, self._channels[connection_id] = self._channels.get(connection_id, []), []
        for channel in channels:
            channel.close()

    def _ended(self, operation_id: int, failure: str) -> None:
        self._report(OperationEnded(id=operation_id, failure=failure))
