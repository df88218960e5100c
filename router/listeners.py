"""The router's two public ports, served on the running event loop."""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Self

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from cluster import rpc
from cluster.errors import SetupError
from protos import admin_pb2_grpc, inference_pb2_grpc
from router.api.grpc import ADMIN, INFERENCE, AdminServicer, HealthServicer, InferenceServicer
from router.api.http import build_app
from router.service import Service
from router.validation import MAX_BODY_BYTES

BACKLOG = 2048
# Longer than clients and load balancers keep an idle connection, so that none is closed just as they use it.
KEEP_ALIVE_S = 75


@dataclass(frozen=True)
class Listeners:
    http_port: int
    grpc_port: int
    _http: "_HttpServer"
    _grpc: grpc.aio.Server
    _health: HealthServicer

    @classmethod
    async def start(cls, service: Service, host: str, http_port: int, grpc_port: int) -> Self:
        """Port 0 takes a free port. If either cannot be had, neither stays open."""
        health_servicer = HealthServicer(service)
        with ExitStack() as undo:
            http_socket = undo.enter_context(_listen(host, http_port, "HTTP"))
            address, http_port = http_socket.getsockname()[:2]
            _listen(address, grpc_port, "gRPC").close()  # gRPC would not say why it cannot bind.
            grpc_server = _grpc_server(service, health_servicer)
            grpc_port = _bind(grpc_server, address, grpc_port)
            await grpc_server.start()
            undo.pop_all()
        http_server = _HttpServer(service)
        http_server.start(http_socket)
        return cls(http_port, grpc_port, http_server, grpc_server, health_servicer)

    async def stop(self, grace_s: float) -> None:
        """Takes no new request, gives those under way `grace_s` to finish, and cuts the rest."""
        self._health.stop()
        await asyncio.gather(self._http.stop(grace_s), self._grpc.stop(grace_s))


class _HttpServer(uvicorn.Server):
    """uvicorn as a guest: signals and the logging set-up stay with the process's owner."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            build_app(service),
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
        )
        config.load()
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def start(self, listener: socket.socket) -> None:
        """The socket already listens, so a client that comes before the task has run only waits."""
        self._serving = asyncio.create_task(self.serve([listener]))

    async def stop(self, grace_s: float) -> None:
        self.should_exit = True
        await asyncio.wait([self._serving], timeout=grace_s)
        while not self._serving.done():
            # To a handler this is its client leaving, which it deals with quietly.
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([self._serving], timeout=0.2)
        self._serving.result()


def _listen(host: str, port: int, purpose: str) -> socket.socket:
    if not 0 <= port <= 65535:
        raise SetupError(f"the {purpose} port must be from 0 to 65535, not {port}")
    try:
        # A name such as localhost may have both kinds of address; clients expect the IPv4 one.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot find the address of host {host!r}: {error}") from None
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else str(error)
        raise SetupError(f"cannot listen for {purpose} on port {port} of {host}: {reason}") from None
    # Connections inherit this. asyncio does not set it for such a socket, and tokens would wait on ACKs.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _grpc_server(service: Service, health_servicer: HealthServicer) -> grpc.aio.Server:
    server = grpc.aio.server(
        options=[("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", MAX_BODY_BYTES)]
    )
    inference_pb2_grpc.add_InferenceServicer_to_server(InferenceServicer(service), server)
    admin_pb2_grpc.add_AdminServicer_to_server(AdminServicer(service), server)
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    names = [INFERENCE, ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server


def _bind(server: grpc.aio.Server, address: str, port: int) -> int:
    try:
        return server.add_insecure_port(rpc.address(address, port))
    except RuntimeError:
        raise SetupError(f"cannot listen for gRPC on port {port} of {address}") from None
