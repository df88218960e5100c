"""The gRPC face of an engine."""

import threading
from collections.abc import Iterator
from contextlib import suppress

import grpc

from protos import worker_pb2_grpc
from protos.worker_pb2 import Commands, InspectRequest, Load, Report
from workers.engine import loop as engine


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, worker: engine.Engine) -> None:
        self._engine = worker

    def Session(self, commands: Iterator[Commands], context: grpc.ServicerContext) -> Iterator[Report]:
        session = engine.Session()
        threading.Thread(target=self._read, args=(session, commands), name="session", daemon=True).start()
        session.reports.put(Report())
        return iter(session.reports.get, None)

    def _read(self, session: engine.Session, commands: Iterator[Commands]) -> None:
        with suppress(grpc.RpcError):
            for message in commands:
                self._engine.inbox.put(engine.Delivery(session, message))
        self._engine.inbox.put(engine.Delivery(session, None))
        session.reports.put(None)

    def Inspect(self, request: InspectRequest, context: grpc.ServicerContext) -> Load:
        return self._engine.load()
