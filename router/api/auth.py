"""Checking a client's API key, for every protocol."""

import hashlib
import hmac
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.errors import Unauthenticated


def check_api_key(api_key: str | None, authorization: str | None) -> None:
    """Raises `Unauthenticated` unless the Authorization header bears `api_key`. None lets everyone in."""
    if api_key is None:
        return
    scheme, _, given = (authorization or "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(given.strip()), _digest(api_key)):
        raise Unauthenticated("the API key is wrong or missing: send it as `Authorization: Bearer KEY`")


class RequireApiKey:
    """ASGI middleware that guards every path except /health, so that a new route cannot forget the check."""

    def __init__(self, app: ASGIApp, api_key: str | None, refusal: Callable[[Exception], ASGIApp]) -> None:
        self._app = app
        self._api_key = api_key
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
            try:
                check_api_key(self._api_key, Headers(scope=scope).get("authorization"))
            except Unauthenticated as error:
                app = self._refusal(error)
        await app(scope, receive, send)


def _digest(key: str) -> bytes:
    """All digests have the same length, so comparing them does not reveal the key's length."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
