"""The gRPC service through which routers and the supervisor reach a worker."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Protocol

import grpc

from protos import worker_pb2_grpc
from protos.admin_pb2 import KvChannel
from protos.worker_pb2 import Commands, InspectRequest, Load, PeersReply, PeersRequest, Report
from workers.engine.loop import Engine, SessionMessage
from workers.engine.reports import RouterSession


class PeerConnections(Protocol):
    """See `workers.kv_transfer.sides`. A worker on a fake model serves without importing torch."""

    def set_peers(self, addresses: Mapping[str, str]) -> PeersReply: ...

    def channels(self) -> list[KvChannel]: ...


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, engine: Engine, peers: PeerConnections | None = None) -> None:
        self._engine = engine
        self._peers = peers

    def Session(self, commands: Iterator[Commands], context: grpc.ServicerContext) -> Iterator[Report]:
        session = RouterSession()
        threading.Thread(target=self._read, args=(session, commands), name="session", daemon=True).start()
        session.reports.put(Report())
        return iter(session.reports.get, None)

    def _read(self, session: RouterSession, commands: Iterator[Commands]) -> None:
        with suppress(grpc.RpcError):
            for message in commands:
                self._engine.receive(session, message)
        self._engine.inbox.put(SessionMessage(session, None))
        session.reports.put(None)

    def Inspect(self, request: InspectRequest, context: grpc.ServicerContext) -> Load:
        load = self._engine.load()
        load.kv_channels.extend(self._peers.channels() if self._peers else [])
        return load

    def SetPeers(self, request: PeersRequest, context: grpc.ServicerContext) -> PeersReply:
        return self._peers.set_peers(request.addresses) if self._peers else PeersReply()
