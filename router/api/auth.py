"""Checking a client's API key, for every protocol."""

import hashlib
import hmac
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.errors import Unauthenticated
from router.api.asgi import route_path


def check_api_key(api_key: str | None, authorization: str | None, x_api_key: str | None = None) -> None:
    """Raises `Unauthenticated` unless one of the two headers bears `api_key`. None lets everyone in."""
    if api_key is None:
        return
    scheme, _, given = (authorization or "").partition(" ")
    offered = [given if scheme.lower() == "bearer" else "", x_api_key or ""]
    if not any(hmac.compare_digest(_digest(key.strip()), _digest(api_key)) for key in offered):
        raise Unauthenticated("the API key is wrong or missing: send it as `Authorization: Bearer KEY`")


class RequireApiKey:
    """ASGI middleware that guards every path except /health, so that a new route cannot forget the check."""

    def __init__(
        self, app: ASGIApp, api_key: str | None, refusal: Callable[[Scope, Exception], ASGIApp]
    ) -> None:
        self._app = app
        self._api_key = api_key
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and route_path(scope) != "/health":
            headers = Headers(scope=scope)
            try:
                check_api_key(self._api_key, headers.get("authorization"), headers.get("x-api-key"))
            except Unauthenticated as error:
                app = self._refusal(scope, error)
        await app(scope, receive, send)


def _digest(key: str) -> bytes:
    """All digests have the same length, so comparing them does not reveal the key's length."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
