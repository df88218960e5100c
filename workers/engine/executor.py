"""Carrying out a plan on every rank. Rank 0 decides; the others follow its orders and never read a clock."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from multiprocessing.connection import Connection

import numpy as np

from protos.rank_pb2 import Orders, Send, Store
from workers.kv_transfer.receiver import KvReceiver
from workers.kv_transfer.sender import KvSender
from workers.runner.batch import ForwardBatch
from workers.runner.model_runner import ModelRunner
from workers.runner.pending import PendingStep
from workers.sampling.draw import Draw


class RankExecutor:
    """One rank's model and KV channels. `followers` are rank 0's sockets to the other ranks."""

    def __init__(
        self,
        runner: ModelRunner,
        receiver: KvReceiver,
        sender: KvSender,
        followers: Sequence[Connection] = (),
    ) -> None:
        self._runner = runner
        self._receiver = receiver
        self._sender = sender
        self._followers = followers
        self.overlaps = runner.on_gpu

    def execute(
        self,
        stores: Sequence[Store],
        sends: Sequence[Send],
        batch: ForwardBatch | None,
        draws: Sequence[Draw],
    ) -> PendingStep | None:
        if self._followers and (stores or sends or batch):
            orders = Orders(stores=stores, sends=sends, batch=_encode(batch)).SerializeToString()
            for follower in self._followers:
                follower.send_bytes(orders)
        for store in stores:
            if store.rank == self._runner.shard.rank:
                first_head, kv = self._receiver.take(store.buffer_id)
                if store.slots:
                    self._runner.cache.scatter(np.array(store.slots, np.int32), first_head, kv)
        for send in sends:
            self._sender.send(send, self._runner.cache.gather(np.array(send.slots, np.int32)))
        return self._runner.launch(batch, draws) if batch else None

    def follow(self, receive: Callable[[], bytes]) -> None:
        while True:
            orders = Orders.FromString(receive())
            self.execute(orders.stores, orders.sends, _decode(orders.batch), ())


def _encode(batch: ForwardBatch | None) -> list[bytes]:
    return [getattr(batch, field.name).tobytes() for field in fields(ForwardBatch)] if batch else []


def _decode(buffers: Sequence[bytes]) -> ForwardBatch | None:
    if not buffers:
        return None
    arrays = {
        field.name: np.frombuffer(buffer, np.int32).copy()
        for field, buffer in zip(fields(ForwardBatch), buffers, strict=True)
    }
    arrays["page_table"] = arrays["page_table"].reshape(len(arrays["context_lens"]), -1)
    return ForwardBatch(**arrays)
