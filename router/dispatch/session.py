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

# An oversized message would end the stream and every request on it, so split far below gRPC's limit.
SPLIT_ABOVE_BYTES = 4 << 20


class Transport(Protocol):
    """Delivers commands to a worker in order. If it ends without being closed, it calls `on_lost` once."""

    def commands(self) -> Commands:
        """Returns the next message to be sent. Whatever the caller adds before it yields is sent together."""

    def close(self) -> None: ...


Connect = Callable[[Member, Callable[[Report], None], Callable[[], None]], Transport]


class GrpcSession:
    def __init__(
        self, member: Member, on_report: Callable[[Report], None], on_lost: Callable[[], None]
    ) -> None:
        self._next = Commands()
        self._written = asyncio.Event()
        self._task = asyncio.create_task(self._run(member.address, on_report, on_lost))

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
                for submit in message.submits:  # A worker applies submits first, so the order is kept.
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
                self._written.set()  # Wakes gRPC's task in `_outgoing`, which ends at its next write.
        on_lost()
