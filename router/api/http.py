"""The HTTP API: OpenAI's endpoints, and health, metrics and status."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus

import orjson
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from cluster.errors import BatonError, TooLarge, Unauthenticated, Unavailable
from router.api.openai_requests import Call, read_chat, read_completion
from router.api.openai_responses import Json, Writer, describe_error, error_body, event
from router.api.proto_json import as_json
from router.service import Generation, Service
from router.validation import MAX_BODY_BYTES, quoted

logger = logging.getLogger(__name__)

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    500: {"Connection": "close"},  # uvicorn closes it after a bug, so the client must not use it again
}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would gather the tokens
]


def build_app(service: Service) -> Starlette:
    started = int(time.time())

    def model_card() -> Json:
        return {
            "id": service.model_name,
            "object": "model",
            "created": started,
            "owned_by": "baton",
            "max_model_len": service.length_limit().tokens,
        }

    async def models(_: Request) -> Response:
        return _json({"object": "list", "data": [model_card()]})

    async def model(request: Request) -> Response:
        service.check_model(request.path_params["name"])
        return _json(model_card())

    async def health(_: Request) -> Response:
        if not service.backend.ready():
            raise Unavailable("no worker is ready")
        return _json({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(await service.backend.metrics(), media_type=CONTENT_TYPE_LATEST)

    async def cluster(_: Request) -> Response:
        return _json(as_json(await service.status()))

    return Starlette(
        routes=[
            Route("/v1/completions", _Generate(service, read_completion), methods=["POST"]),
            Route("/v1/chat/completions", _Generate(service, read_chat), methods=["POST"]),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", model),
            Route("/v1/cluster", cluster),
            Route("/health", health),
            Route("/metrics", metrics),
        ],
        middleware=[Middleware(_RequireKey, service)],
        # Starlette raises again after the handler for `Exception`, so that the server logs the bug.
        exception_handlers={BatonError: _on_error, HTTPException: _on_no_route, Exception: _on_error},
    )


class _RequireKey:
    """Stands before the routes, so that a new one cannot forget it. Responses do not pass through it."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"].removeprefix(scope.get("root_path", "")) != "/health":
            try:
                self._service.authenticate(Headers(scope=scope).get("authorization"))
            except Unauthenticated as error:
                app = _error_response(error)
        await app(scope, receive, send)


class _Generate:
    """A completion endpoint. It speaks ASGI itself, to see a client leave at any stage, streamed or not."""

    def __init__(self, service: Service, read: Callable[[bytes], Call]) -> None:
        self._service = service
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            call = self._read(await _read_body(Request(scope, receive)))
        except ClientDisconnect:
            return
        answering = asyncio.create_task(self._answer(call, scope, receive, send))
        leaving = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        if answering.done():
            answering.result()

    async def _answer(self, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        with await self._service.start(call.request) as generation:
            writer = Writer(call, generation.id, self._service.model_name)
            if call.stream:
                await _stream(generation, writer, send)
            else:
                await _json(writer.body(await generation.whole()))(scope, receive, send)


async def _stream(generation: Generation, writer: Writer, send: Send) -> None:
    # The headers wait for the first token, so a request that no worker takes still gets its 503.
    delta = await anext(generation)
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while delta.ending is None:
            await send({"type": "http.response.body", "body": writer.events(delta), "more_body": True})
            delta = await anext(generation)
        last = writer.events(delta)
    except Exception as error:
        if not isinstance(error, BatonError):
            logger.exception("a stream failed")
        last = event(describe_error(error)[1])
    await send({"type": "http.response.body", "body": last})


async def _read_body(request: Request) -> bytes:
    too_large = TooLarge(f"the body is over the limit of {MAX_BODY_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _json(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


def _error_response(error: Exception) -> Response:
    status, body = describe_error(error)
    return _json(body, status, _ERROR_HEADERS.get(status))


async def _on_error(_: Request, error: Exception) -> Response:
    return _error_response(error)


async def _on_no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status = HTTPStatus(error.status_code)
    message = f"{status.phrase}: {request.method} {quoted(request.scope['path'])}"
    return _json(error_body(status, message, status.name.lower()), status.value, error.headers)
