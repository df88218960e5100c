"""Carrying out a plan on every rank. Rank 0 decides; the others follow its orders and never read a clock."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from multiprocessing.connection import Connection

import numpy as np

from protos.rank_pb2 import Operation, Orders, Send, Store
from workers.kv_transfer.rank_transfer import RankTransfer
from workers.kv_transfer.sides import TransferSides
from workers.runner.batch import ForwardBatch, Step
from workers.runner.idle_cores import IdleCores
from workers.runner.model_runner import ModelRunner
from workers.sampling.draw import Draw


class RankExecutor:
    """One rank's model and its part of KV transfer. Only rank 0 has `sides` and `followers`."""

    def __init__(
        self,
        runner: ModelRunner,
        transfer: RankTransfer,
        sides: TransferSides | None = None,
        followers: Sequence[Connection] = (),
        cores: IdleCores | None = None,
    ) -> None:
        self._runner = runner
        self._transfer = transfer
        self._sides = sides
        self._followers = followers
        self._cores = cores
        self.overlaps = runner.overlaps

    def execute(
        self,
        stores: Sequence[Store],
        sends: Sequence[Send],
        batch: ForwardBatch | None,
        draws: Sequence[Draw],
    ) -> Step | None:
        operations = self._sides.plan(stores, sends) if self._sides else []
        if self._followers and (operations or batch):
            orders = Orders(operations=operations, batch=_encode(batch)).SerializeToString()
            for follower in self._followers:
                follower.send_bytes(orders)
        return self._launch(operations, batch, draws)

    def follow(self, receive: Callable[[], bytes]) -> None:
        while True:
            orders = Orders.FromString(receive())
            self._launch(orders.operations, _decode(orders.batch), ())

    def _launch(
        self, operations: Sequence[Operation], batch: ForwardBatch | None, draws: Sequence[Draw]
    ) -> Step | None:
        """Every rank launches the same work in the same order, which keeps NCCL from deadlock."""
        if self._cores:
            self._cores.use(busy=batch is not None)
        for operation in operations:
            self._transfer.run(operation)
        return self._runner.launch(batch, draws) if batch else None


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
    arrays["sparse_tables"] = arrays["sparse_tables"].reshape(-1, *arrays["page_table"].shape)
    arrays["sparse_slots"] = arrays["sparse_slots"].reshape(-1, len(arrays["slots"]))
    return ForwardBatch(**arrays)
