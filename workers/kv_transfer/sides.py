"""Rank 0's sides of KV transfer. A colocated worker has none, and a flexible worker has both."""

from collections.abc import Callable, Mapping, Sequence

from protos.admin_pb2 import KvChannel
from protos.rank_pb2 import Operation, Send, Store, TransferEvent
from protos.worker_pb2 import PeersReply
from workers.kv_transfer.order import LaunchOrder
from workers.kv_transfer.peers import NcclPolicy, Peers
from workers.kv_transfer.receiver import KvReceiver
from workers.kv_transfer.sender import KvSender


class TransferSides:
    def __init__(self, order: LaunchOrder, nccl: NcclPolicy, notify: Callable[[TransferEvent], None]) -> None:
        self._order, endpoints = order, order.own_part.endpoints
        self.sender = KvSender(order, nccl, notify) if KvSender.sends in endpoints else None
        self.receiver = KvReceiver(order, nccl, notify) if KvReceiver.sends in endpoints else None
        self.sides: list[Peers] = [side for side in (self.sender, self.receiver) if side]
        if self.sender and self.receiver:
            self.sender.other_side, self.receiver.other_side = self.receiver, self.sender

    def plan(self, stores: Sequence[Store], sends: Sequence[Send]) -> list[Operation]:
        """Returns the operations for the next orders. The engine must then launch them all.

        Chunks are stored first, since a prompt that is being sent may share the pages that they fill.
        """
        with self._order.lock:
            if self.receiver:
                self.receiver.store(stores)
            if self.sender:
                self.sender.send(sends)
            if self.receiver:
                self.receiver.receive_what_fits()
            return self._order.take_orders()

    def set_peers(self, addresses: Mapping[str, str]) -> PeersReply:
        reply = PeersReply()
        for side in self.sides:
            reply.MergeFrom(side.set_peers({peer: at for peer, at in addresses.items() if side.is_for(peer)}))
        return reply

    def channels(self) -> list[KvChannel]:
        return [channel for side in self.sides for channel in side.channels()]
