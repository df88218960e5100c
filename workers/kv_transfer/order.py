"""The order in which a worker's ranks launch KV transfer operations.

Baton must not deadlock even if each GPU ran its NCCL operations one at a time, in launch order. Making a
communicator counts as a transfer here. Three rules see to it:

1. Rank 0 puts every NCCL transfer into a step's orders. All ranks launch it at the same place between two
   steps, channel by channel in an order that both workers share.
2. A worker launches its sends in rounds. A round is sorted by receiver, the last id first. It starts only
   when all the transfers that the worker has launched have ended, receives included.
3. A worker launches a receive only for a send that has been launched, in the order of those sends.

A worker that both sends and receives sends only to ids after its own (`cluster.members`).

Proof of progress, by induction over the receivers from the last id down. Take the oldest unfinished operation
of receiver D. If it is a collective, it heads the queues of all D's ranks (1), and ends. If it is a send, it
goes to a worker after D, and ends by induction. If it is a receive, its send has been launched (3). Ahead of
that send lie only the sender's collectives, which end in their turn, and sends of the same round to D or to
workers after D (2). Those to D have ended (3), and the others end by induction. So the receive ends too. D
therefore keeps stepping and freeing its staging buffer, and launches the receive for every send to it. It
holds one back while its own round waits to start, but that waits only for launched transfers, which end. If
a peer dies, both ends abort the channel, which removes its operations from their queues. An abort needs no
peer, so it does not wait for the orders.

Rank 0's gRPC threads, its channels' threads and its engine share the state of the sender and the receiver.
`LaunchOrder.lock` guards all of it, and nothing waits for a peer or a GPU while holding that lock.
"""

import itertools
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection as Socket

from protos.rank_pb2 import Operation, OperationEnded
from workers.kv_cache.tensors import KvCache
from workers.kv_cache.tiers.copier import PageCopier
from workers.kv_transfer.endpoint import Endpoint
from workers.kv_transfer.rank_transfer import RankTransfer


@dataclass(slots=True)
class Answers:
    """What rank 0 awaits of one operation."""

    count: int
    on_end: Callable[[], None]  # after the last answer
    on_failure: Callable[[str], None] = lambda _: None  # at once, so that the other channels can be aborted


class LaunchOrder:
    """Lives on rank 0. `followers` are its transfer sockets, on which the other ranks `follow`."""

    def __init__(
        self,
        endpoints: Sequence[Endpoint],
        cache: KvCache,
        followers: Sequence[Socket],
        copier: PageCopier | None = None,
    ) -> None:
        self.lock = threading.Condition()
        self.own_part = RankTransfer(endpoints, cache, self._ended, copier)
        self._followers = followers
        self._ids = itertools.count(1)
        self._awaited: dict[int, Answers] = {}
        self._next_orders: list[Operation] = []
        for follower in followers:
            _read(follower, lambda message: self._ended(OperationEnded.FromString(message)))

    def between_steps(self, operation: Operation, answers: Answers | None = None) -> None:
        """Adds an operation to the next orders."""
        self._await(operation, answers)
        self._next_orders.append(operation)

    def at_once(self, operation: Operation, answers: Answers | None = None) -> None:
        """Starts an operation that launches no NCCL kernel, even in the middle of a step."""
        self._await(operation, answers)
        for follower in self._followers:
            with suppress(OSError):  # The supervisor ends the whole worker when any rank ends.
                follower.send_bytes(operation.SerializeToString())
        self.own_part.run(operation)

    def take_orders(self) -> list[Operation]:
        orders, self._next_orders = self._next_orders, []
        return orders

    def _await(self, operation: Operation, answers: Answers | None) -> None:
        if answers:
            operation.id = next(self._ids)
            self._awaited[operation.id] = answers

    def _ended(self, ended: OperationEnded) -> None:
        with self.lock:
            answers = self._awaited[ended.id]
            if ended.failure:
                answers.on_failure(ended.failure)
            answers.count -= 1
            if not answers.count:
                self._awaited.pop(ended.id).on_end()


def follow(
    endpoints: Sequence[Endpoint], cache: KvCache, leader: Socket, copier: PageCopier | None = None
) -> RankTransfer:
    """Returns another rank's part, which runs what rank 0 starts `at_once` and answers it on `leader`."""
    writing = threading.Lock()

    def report(ended: OperationEnded) -> None:
        with writing, suppress(OSError):
            leader.send_bytes(ended.SerializeToString())

    own_part = RankTransfer(endpoints, cache, report, copier)
    _read(leader, lambda message: own_part.run(Operation.FromString(message)))
    return own_part


def _read(socket: Socket, handle: Callable[[bytes], None]) -> None:
    def read() -> None:
        with suppress(EOFError, OSError):
            while True:
                handle(socket.recv_bytes())

    threading.Thread(target=read, name="kv-operations", daemon=True).start()
