"""The HTTP app: every protocol's routes behind one API key check, and health, metrics and status."""

from collections.abc import Sequence
from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Scope

from cluster.errors import BatonError, Unavailable
from router.api.anthropic import errors as anthropic_errors
from router.api.anthropic.routes import MESSAGES_PATH, anthropic_routes
from router.api.asgi import json_response, route_path
from router.api.auth import RequireApiKey
from router.api.body import BodyReader
from router.api.openai import errors as openai_errors
from router.api.openai.routes import openai_routes
from router.api.proto_json import as_json
from router.api.request_id import IdentifyRequest
from router.api.responses.routes import responses_routes
from router.inputs.validation import quoted
from router.metrics.invalid import INVALID_ERRORS
from router.service import Service


def build_app(service: Service, allowed_origins: Sequence[str] = (), *, proxied: bool = False) -> Starlette:
    """Errors have Anthropic's shape on its routes, and OpenAI's on all others.

    An app that is `proxied` by Ray Serve leaves it to the proxy to echo a request's id.
    """

    class App(Starlette):
        def build_middleware_stack(self) -> ASGIApp:
            # This goes outside Starlette's own handler of bugs, so that a 500 has the id too.
            return IdentifyRequest(super().build_middleware_stack(), echo=not proxied)

    async def on_refusal(request: Request, error: Exception) -> Response:
        if isinstance(error, INVALID_ERRORS) and request.method == "POST":
            service.backend.count_invalid(error)
        return _error_response(request.scope, error)

    bodies = BodyReader()  # All protocols share one, so that its bound on uploads holds for the router.
    return App(
        routes=[
            *openai_routes(service, bodies),
            *responses_routes(service, bodies),
            *anthropic_routes(service, bodies),
            *_status_routes(service),
        ],
        # CORS comes first, because a browser's preflight request carries no key.
        middleware=[*_cors(allowed_origins), Middleware(RequireApiKey, service.api_keys, _error_response)],
        # Starlette raises again after the handler for `Exception`, so that the server logs the bug.
        exception_handlers={
            BatonError: on_refusal,
            ClientDisconnect: _on_client_gone,
            HTTPException: _on_no_route,
            Exception: _on_error,
        },
    )


def _cors(origins: Sequence[str]) -> list[Middleware]:
    if not origins:
        return []
    return [
        Middleware(
            CORSMiddleware,
            origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-Id"],
        )
    ]


def _status_routes(service: Service) -> list[Route]:
    async def cluster(_: Request) -> Response:
        return json_response(as_json(await service.status()))

    async def health(_: Request) -> Response:
        if not service.backend.ready():
            raise Unavailable("no worker is ready")
        return json_response({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(await service.backend.metrics(), media_type=CONTENT_TYPE_LATEST)

    return [Route("/v1/cluster", cluster), Route("/health", health), Route("/metrics", metrics)]


def _is_anthropic(scope: Scope) -> bool:
    return route_path(scope).startswith(MESSAGES_PATH)


def _error_response(scope: Scope, error: Exception) -> Response:
    return (anthropic_errors if _is_anthropic(scope) else openai_errors).error_response(error)


async def _on_error(request: Request, error: Exception) -> Response:
    return _error_response(request.scope, error)


async def _on_client_gone(*_: object) -> Response:
    return Response(status_code=400)  # The client has gone, so the status does not matter.


async def _on_no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status = HTTPStatus(error.status_code)
    message = f"{status.phrase}: {request.method} {quoted(request.scope['path'])}"
    if _is_anthropic(request.scope):
        body = anthropic_errors.error_body(status, message)
    else:
        body = openai_errors.error_body(status, message, status.name.lower())
    return json_response(body, status.value, error.headers)
