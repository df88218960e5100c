"""The gRPC service through which routers reach an engine."""

import threading
from collections.abc import Iterator
from contextlib import suppress

import grpc

from protos import worker_pb2_grpc
from protos.worker_pb2 import Commands, InspectRequest, Load, Report
from workers.engine.loop import Engine, SessionMessage
from workers.engine.reports import RouterSession


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def Session(self, commands: Iterator[Commands], context: grpc.ServicerContext) -> Iterator[Report]:
        session = RouterSession()
        threading.Thread(target=self._read, args=(session, commands), name="session", daemon=True).start()
        session.reports.put(Report())
        return iter(session.reports.get, None)

    def _read(self, session: RouterSession, commands: Iterator[Commands]) -> None:
        with suppress(grpc.RpcError):
            for message in commands:
                self._engine.inbox.put(SessionMessage(session, message))
        self._engine.inbox.put(SessionMessage(session, None))
        session.reports.put(None)

    def Inspect(self, request: InspectRequest, context: grpc.ServicerContext) -> Load:
        return self._engine.load()
