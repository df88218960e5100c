"""Internal gRPC: the settings that every connection shares, and the cluster token that every call carries."""

import hashlib
import hmac
import os
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc

from cluster.timeouts import CONNECT_TIMEOUT_S, PING_EVERY_S, PING_TIMEOUT_S

PROTOCOL_VERSION = 7
TOKEN_VARIABLE = "BATON_CLUSTER_TOKEN"

_TOKEN_HEADER = "baton-cluster-token"
_REFUSAL = f"this call lacks the cluster's token; every part of a cluster needs the same {TOKEN_VARIABLE}"

_SHARED = [
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.keepalive_time_ms", round(1000 * PING_EVERY_S)),
    ("grpc.keepalive_timeout_ms", round(1000 * PING_TIMEOUT_S)),
    ("grpc.http2.ping_timeout_ms", round(1000 * PING_TIMEOUT_S)),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER_OPTIONS = [
    *_SHARED,
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", round(1000 * PING_EVERY_S / 3)),
]
_CHANNEL_OPTIONS = [
    *_SHARED,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    # Despite its name, this is the connection timeout. A frozen peer's kernel accepts, but never answers.
    ("grpc.min_reconnect_backoff_ms", round(1000 * CONNECT_TIMEOUT_S)),
]


def cluster_token() -> str:
    """Returns the token from the environment. If there is none, makes one that child processes inherit."""
    return os.environ.get(TOKEN_VARIABLE) or _new_token()


def _new_token() -> str:
    os.environ[TOKEN_VARIABLE] = token = secrets.token_hex(32)
    return token


def server(threads: int) -> grpc.Server:
    return grpc.server(
        ThreadPoolExecutor(threads), interceptors=[_TokenInterceptor()], options=_SERVER_OPTIONS
    )


def aio_server() -> grpc.aio.Server:
    return grpc.aio.server(interceptors=[_AioTokenInterceptor()], options=_SERVER_OPTIONS)


def channel(target: str) -> grpc.Channel:
    return _with_token(grpc.insecure_channel(target, _CHANNEL_OPTIONS))


def aio_channel(target: str) -> grpc.aio.Channel:
    return _with_token(grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS))


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def host_of(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")


def port_of(address: str) -> int:
    return int(address.rpartition(":")[2])


def _credential() -> str:
    """Returns a digest of the token, because a token may hold characters that a header may not."""
    return hashlib.sha256(os.fsencode(cluster_token())).hexdigest()


def _with_token(bare: grpc.Channel) -> grpc.Channel:
    """Makes every call on the channel carry the token.

    gRPC's own means do not suit: call credentials need TLS, and asyncio interceptors run for every message.
    """
    metadata = ((_TOKEN_HEADER, _credential()),)

    def method(make: Callable[..., Callable[..., object]], *args: object, **options: object) -> object:
        return partial(make(*args, **options), metadata=metadata)

    for kind in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
        setattr(bare, kind, partial(method, getattr(bare, kind)))
    return bare


def _has_token(call: grpc.HandlerCallDetails, credential: str) -> bool:
    presented = dict(call.invocation_metadata).get(_TOKEN_HEADER, "")
    return hmac.compare_digest(presented.encode(errors="replace"), credential.encode())


class _TokenInterceptor(grpc.ServerInterceptor):
    """Checks the token once for each call, before any of its messages is read."""

    def __init__(self) -> None:
        self._credential = _credential()

    def intercept_service(
        self, proceed: Callable[[grpc.HandlerCallDetails], object], call: grpc.HandlerCallDetails
    ) -> object:
        if _has_token(call, self._credential):
            return proceed(call)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    def _refuse(self, requests: object, context: grpc.ServicerContext) -> None:
        context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)


class _AioTokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self._credential = _credential()

    async def intercept_service(
        self, proceed: Callable[[grpc.HandlerCallDetails], Awaitable[object]], call: grpc.HandlerCallDetails
    ) -> object:
        if _has_token(call, self._credential):
            return await proceed(call)
        return grpc.stream_stream_rpc_method_handler(self._refuse)

    async def _refuse(self, requests: object, context: grpc.aio.ServicerContext) -> None:
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, _REFUSAL)
