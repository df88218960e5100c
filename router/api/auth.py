"""Checking a client's API key, for every HTTP protocol."""

from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.errors import Unauthenticated
from router.api.asgi import route_path
from router.inputs.api_keys import ApiKeys
from router.inputs.caller import current_caller


class RequireApiKey:
    """ASGI middleware that guards every path except /health, so that a new route cannot forget the check."""

    def __init__(self, app: ASGIApp, keys: ApiKeys, refusal: Callable[[Scope, Exception], ASGIApp]) -> None:
        self._app = app
        self._keys = keys
        self._refusal = refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and route_path(scope) != "/health":
            headers = Headers(scope=scope)
            try:
                name = self._keys.name_of(headers.get("authorization"), headers.get("x-api-key"))
                current_caller().key = name
            except Unauthenticated as error:
                app = self._refusal(scope, error)
        await app(scope, receive, send)
