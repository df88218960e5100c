"""The HTTP app: every protocol's routes behind one API key check, and health, metrics and status."""

from http import HTTPStatus

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from cluster.errors import BatonError, Unavailable
from router.api.asgi import json_response
from router.api.auth import RequireApiKey
from router.api.body import BodyReader
from router.api.openai.errors import error_body, error_response
from router.api.openai.routes import openai_routes
from router.api.proto_json import as_json
from router.inputs.validation import quoted
from router.service import Service


def build_app(service: Service) -> Starlette:
    """Errors have OpenAI's shape, on the status routes too."""
    bodies = BodyReader()  # All protocols share one, so that its bound on uploads holds for the router.
    return Starlette(
        routes=[*openai_routes(service, bodies), *_status_routes(service)],
        middleware=[Middleware(RequireApiKey, service.api_key, error_response)],
        # Starlette raises again after the handler for `Exception`, so that the server logs the bug.
        exception_handlers={
            BatonError: _on_error,
            ClientDisconnect: _on_client_gone,
            HTTPException: _on_no_route,
            Exception: _on_error,
        },
    )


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


async def _on_error(_: Request, error: Exception) -> Response:
    return error_response(error)


async def _on_client_gone(*_: object) -> Response:
    return Response(status_code=400)  # The client has gone, so the status does not matter.


async def _on_no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status = HTTPStatus(error.status_code)
    message = f"{status.phrase}: {request.method} {quoted(request.scope['path'])}"
    return json_response(error_body(status, message, status.name.lower()), status.value, error.headers)
