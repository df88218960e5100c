"""Talking to a server, over OpenAI's HTTP API or Baton's gRPC."""

import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import aiohttp

from loadgen.clients.base import Client
from loadgen.clients.openai import OpenAIClient
from loadgen.errors import LoadError

OPEN_FILES = 65536
GRPC_SCHEMES = ("grpc", "grpcs")


@asynccontextmanager
async def connect(
    url: str,
    *,
    model: str | None = None,
    api_key: str | None = None,
    metrics_url: str | None = None,
    timeout_s: float = 600,
) -> AsyncIterator[Client]:
    """Yields a client that has reached the server and learnt its model. It contacts only the URLs given."""
    _check_url(url, ("http", "https", *GRPC_SCHEMES))
    if metrics_url:
        _check_url(metrics_url, ("http", "https"))
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise LoadError("the API key must be printable ASCII")
    allow_many_open_files()
    # Idle connections are dropped before uvicorn's 5 s, so that none is reused as the server closes it.
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=2)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
        client: Client
        if urlsplit(url).scheme in GRPC_SCHEMES:
            from loadgen.clients.baton import GrpcClient

            client = GrpcClient(session, url, model, api_key, metrics_url, timeout_s)
        else:
            client = OpenAIClient(session, url, model, api_key, metrics_url, timeout_s)
        try:
            await client.open()
            yield client
        finally:
            await client.close()


def allow_many_open_files() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The usual limit of 1,024 would silently cap the streams.
        wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(OPEN_FILES, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def _check_url(url: str, schemes: tuple[str, ...]) -> None:
    try:
        parts = urlsplit(url)
        if "@" in parts.netloc:
            raise LoadError("a URL must not hold a password, as results record it: use --api-key")
        valid = (
            parts.scheme in schemes and parts.hostname and (parts.port or parts.scheme not in GRPC_SCHEMES)
        )
    except ValueError:
        valid = False
    if not valid:
        forms = " or ".join(f"{scheme}://HOST:PORT" for scheme in schemes)
        raise LoadError(f"{url!r} is not a URL that can be used: write {forms}")
