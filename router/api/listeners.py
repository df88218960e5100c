"""The router's two public ports, served on the running event loop."""

import asyncio
import socket
import ssl
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import grpc
import uvicorn
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection
from starlette.types import ASGIApp

from cluster import rpc
from cluster.config.settings import Settings
from cluster.errors import SetupError
from router.api.acceptor import Acceptor
from router.api.grpc.health import BackendHealthServicer
from router.api.grpc.servicer import ADMIN, INFERENCE, handlers
from router.api.http import build_app
from router.api.http_connection import BoundedConnection
from router.inputs.validation import MAX_BODY_BYTES, UNREAD_S
from router.service import Service

BACKLOG = 2048
# This outlasts the idle timeouts of clients and load balancers, so they never reuse a closing connection.
KEEP_ALIVE_S = 75
MAX_GRPC_CALLS = 65536
MIN_PING_GAP_MS = 50  # gRPC's default drops a client that pings more often than every five minutes.
UNTAKEN_CALL_S = 3600  # how long a gRPC call may wait for the event loop to accept it


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files: a certificate with its chain, and its key."""

    cert: str
    key: str

    def check(self) -> None:
        try:
            # Without a password, OpenSSL would ask for an encrypted key's on the terminal.
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(self.cert, self.key, password="")
        except OSError as error:
            raise SetupError(
                f"--tls-cert {self.cert} and --tls-key {self.key} must be a PEM certificate "
                f"and its unencrypted key: {error.strerror}"
            ) from None


@dataclass(frozen=True)
class Listeners:
    http_port: int
    grpc_port: int
    _http: "_HttpServer"
    _grpc: grpc.aio.Server
    _health: BackendHealthServicer

    @classmethod
    async def from_settings(cls, service: Service, settings: Settings) -> Self:
        tls = Tls(settings.tls_cert, settings.tls_key) if settings.tls_cert and settings.tls_key else None
        ports = settings.http_port, settings.grpc_port
        shared, origins = settings.routers > 1, settings.allowed_origins
        return await cls.start(
            service, settings.host, *ports, tls=tls, shared=shared, allowed_origins=origins
        )

    @classmethod
    async def start(
        cls,
        service: Service,
        host: str,
        http_port: int,
        grpc_port: int,
        *,
        tls: Tls | None = None,
        shared: bool = False,
        allowed_origins: Sequence[str] = (),
    ) -> Self:
        """Opens both ports, or neither. Port 0 picks a free port.

        With `shared`, other routers on this node use the same ports, and the kernel spreads the connections.
        """
        if tls:
            tls.check()
        health_servicer = BackendHealthServicer(service)
        with ExitStack() as undo:
            http_socket = undo.enter_context(_listen(host, http_port, shared))
            address, http_port = http_socket.getsockname()[:2]
            # Try the port with a plain socket first, because gRPC does not say why a bind failed.
            _bound_socket(address, grpc_port, "gRPC", shared).close()
            grpc_server = _grpc_server(service, health_servicer, shared)
            grpc_port = _bind(grpc_server, address, grpc_port, tls)
            await grpc_server.start()
            undo.pop_all()
        http_server = _HttpServer(build_app(service, allowed_origins), tls)
        http_server.start(http_socket)
        return cls(http_port, grpc_port, http_server, grpc_server, health_servicer)

    async def stop(self, grace_s: float) -> None:
        """Stops accepting requests, gives running ones `grace_s` to finish, and then disconnects them."""
        self._health.stop()
        await asyncio.gather(self._http.stop(grace_s), self._grpc.stop(grace_s))


class _HttpServer(uvicorn.Server):
    """A uvicorn server that leaves the process's signal handlers and logging set-up alone."""

    def __init__(self, app: ASGIApp, tls: Tls | None) -> None:
        config = uvicorn.Config(
            app,
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            http=BoundedConnection,
            ws="none",
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            ssl_certfile=tls.cert if tls else None,
            ssl_keyfile=tls.key if tls else None,
        )
        config.load()
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def start(self, listener: socket.socket) -> None:
        """uvicorn gets no socket, because it would accept connections too slowly."""
        self._acceptor = Acceptor(listener, self._new_connection, self.config.ssl)
        self._serving = asyncio.create_task(self.serve([]))

    def _new_connection(self) -> asyncio.Protocol:
        return BoundedConnection(self.config, self.server_state, app_state={})

    async def stop(self, grace_s: float) -> None:
        self._acceptor.close()
        self.should_exit = True
        await asyncio.wait([self._serving], timeout=grace_s)
        while not self._serving.done():
            # A handler sees the abort as a client disconnect, and ends without logging an error.
            for connection in list(self.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([self._serving], timeout=0.2)
        self._serving.result()


def _listen(host: str, port: int, shared: bool) -> socket.socket:
    listener = _bound_socket(host, port, "HTTP", shared)
    # Accepted connections inherit these options. asyncio does not set TCP_NODELAY on a socket made this
    # way, and without it each token would wait for the previous one's ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # Linux
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(UNREAD_S * 1000))
    listener.listen(BACKLOG)
    return listener


def _bound_socket(host: str, port: int, purpose: str, shared: bool) -> socket.socket:
    if not 0 <= port <= 65535:
        raise SetupError(f"the {purpose} port must be from 0 to 65535, not {port}")
    try:
        # A name such as localhost may resolve to both IPv4 and IPv6, and clients expect IPv4.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot find the address of host {host!r}: {error}") from None
    try:
        with ExitStack() as undo:
            bound = undo.enter_context(socket.socket(family))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
            if family == socket.AF_INET6:
                bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, host != "::")
            bound.bind(address)
            undo.pop_all()
    except OSError as error:
        raise SetupError(f"cannot listen for {purpose} on port {port} of {host}: {error.strerror}") from None
    return bound


def _grpc_server(service: Service, health_servicer: BackendHealthServicer, shared: bool) -> grpc.aio.Server:
    options = [
        ("grpc.so_reuseport", int(shared)),
        ("grpc.max_receive_message_length", MAX_BODY_BYTES),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.min_ping_interval_without_data_ms", MIN_PING_GAP_MS),
        # grpc.aio accepts one call per loop iteration, and by default gRPC cancels calls that queue up.
        ("grpc.server_max_unrequested_time_in_server", UNTAKEN_CALL_S),
        ("grpc.server.max_pending_requests", MAX_GRPC_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_GRPC_CALLS),
    ]
    server = grpc.aio.server(
        handlers=handlers(service), options=options, maximum_concurrent_rpcs=MAX_GRPC_CALLS
    )
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    names = [INFERENCE, ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME]
    reflection.enable_server_reflection(names, server)
    return server


def _bind(server: grpc.aio.Server, address: str, port: int, tls: Tls | None) -> int:
    try:
        if tls is None:
            return server.add_insecure_port(rpc.address(address, port))
        pair = Path(tls.key).read_bytes(), Path(tls.cert).read_bytes()
        return server.add_secure_port(rpc.address(address, port), grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise SetupError(f"cannot listen for gRPC on port {port} of {address}") from None
