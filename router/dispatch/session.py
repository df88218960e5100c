"""The router's one stream to a worker."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from typing import Protocol

import grpc

from cluster import rpc
from protos.control_pb2 import Member
from protos.worker_pb2 import Commands, Report
from protos.worker_pb2_grpc import WorkerStub

log = logging.getLogger(__name__)

# Far below the size at which a worker would end the stream, and with it everybody's requests.
SPLIT_ABOVE_BYTES = 4 << 20


class Transport(Protocol):
    """Delivers commands in order, and ends by calling `on_lost` once unless it was closed."""

    def commands(self) -> Commands:
        """The message that goes next: what is added to it before the caller yields travels together."""

    def close(self) -> None: ...


Connect = Callable[[Member, Callable[[Report], None], Callable[[], None]], Transport]


class GrpcSession:
    def __init__(
        self, member: Member, on_report: Callable[[Report], None], on_lost: Callable[[], None]
    ) -> None:
        self._next = Commands()
        self._written = asyncio.Event()
        self._task = asyncio.create_task(self._run(member.rank_addresses[0], on_report, on_lost))

    def commands(self) -> Commands:
        self._written.set()
        return self._next

    def close(self) -> None:
        self._task.cancel()

    async def _outgoing(self) -> AsyncIterator[Commands]:
        while True:
            await self._written.wait()
            self._written.clear()
            message, self._next = self._next, Commands()
            if message.ByteSize() > SPLIT_ABOVE_BYTES:
                for submit in message.submits:  # A worker takes these first in any case.
                    yield Commands(submits=[submit])
                message.ClearField("submits")
            yield message

    async def _run(
        self, address: str, on_report: Callable[[Report], None], on_lost: Callable[[], None]
    ) -> None:
        async with rpc.aio_channel(address) as channel:
            try:
                async for report in WorkerStub(channel).Session(self._outgoing()):
                    on_report(report)
            except grpc.RpcError as error:
                level = logging.WARNING if error.code() == grpc.StatusCode.UNAUTHENTICATED else logging.INFO
                log.log(level, "the stream to %s ended: %s", address, error.details())
            except Exception:
                log.exception("dropping the stream to %s", address)
            finally:
                self._written.set()  # gRPC's task that reads `_outgoing` ends at its next write.
        on_lost()
