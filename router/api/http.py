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

from cluster.errors import BatonError, Unauthenticated, Unavailable
from router.api.body import BodyReader
from router.api.openai.errors import Json, describe_error, error_body
from router.api.openai.requests import ApiRequest, read_chat, read_completion, read_detokenize, read_tokenize
from router.api.openai.writers import BodyWriter, EventWriter, event
from router.api.proto_json import as_json
from router.inputs.validation import quoted
from router.outputs.generation import Generation
from router.service import Service

logger = logging.getLogger(__name__)

WRITE_BYTES = 256 * 1024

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
    started, bodies = int(time.time()), BodyReader()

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

    async def tokenize(request: Request) -> Response:
        ids = await service.tokenize(*read_tokenize(await bodies.read(request)))
        return _json({"count": len(ids), "max_model_len": service.length_limit().tokens, "tokens": ids})

    async def detokenize(request: Request) -> Response:
        return _json({"prompt": await service.detokenize(*read_detokenize(await bodies.read(request)))})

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
            Route("/v1/completions", _Generate(service, bodies, read_completion), methods=["POST"]),
            Route("/v1/chat/completions", _Generate(service, bodies, read_chat), methods=["POST"]),
            Route("/tokenize", tokenize, methods=["POST"]),
            Route("/detokenize", detokenize, methods=["POST"]),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", model),
            Route("/v1/cluster", cluster),
            Route("/health", health),
            Route("/metrics", metrics),
        ],
        middleware=[Middleware(_RequireKey, service)],
        # Starlette raises again after the handler for `Exception`, so that the server logs the bug.
        exception_handlers={
            BatonError: _on_error,
            ClientDisconnect: _on_client_gone,
            HTTPException: _on_no_route,
            Exception: _on_error,
        },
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

    def __init__(self, service: Service, bodies: BodyReader, read: Callable[[bytes], ApiRequest]) -> None:
        self._service = service
        self._bodies = bodies
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.backend.check_room(False)  # If not even that has room, the body is not worth reading.
        call = self._read(await self._bodies.read(Request(scope, receive)))
        answering = asyncio.create_task(self._answer(call, send))
        leaving = asyncio.create_task(_until_disconnect(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answering.cancel()
            leaving.cancel()
        if answering.done():
            answering.result()

    async def _answer(self, call: ApiRequest, send: Send) -> None:
        model, token_bytes = self._service.model_name, self._service.token_bytes
        with await self._service.start(call.request) as generation:
            if call.stream:
                await _stream(generation, EventWriter(call, generation, model, token_bytes), send)
            else:
                await _send_pieces(await BodyWriter(call, generation, model, token_bytes).pieces(), send)


async def _stream(generation: Generation, writer: EventWriter, send: Send) -> None:
    # The headers wait for the first token, so a request that no worker takes still gets its 503.
    deltas = aiter(generation)
    body = writer.opening() + writer.events(await anext(deltas))
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while not writer.ended:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            body = writer.events(await anext(deltas))
        await anext(deltas, None)  # A generator that is left unfinished costs a task to clean up.
    except Exception as error:
        if not isinstance(error, BatonError):
            logger.exception("a stream failed")
        body = event(describe_error(error)[1])
    await send({"type": "http.response.body", "body": body})


async def _send_pieces(pieces: list[bytes], send: Send) -> None:
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, pieces)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    pending = bytearray()
    for piece in pieces:
        if len(pending) >= WRITE_BYTES:
            await send({"type": "http.response.body", "body": bytes(pending), "more_body": True})
            pending.clear()
            await asyncio.sleep(0)  # A quick reader never makes `send` wait.
        pending += piece
    await send({"type": "http.response.body", "body": bytes(pending)})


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


async def _on_client_gone(*_: object) -> Response:
    return Response(status_code=400)  # Nobody reads it.


async def _on_no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    status = HTTPStatus(error.status_code)
    message = f"{status.phrase}: {request.method} {quoted(request.scope['path'])}"
    return _json(error_body(status, message, status.name.lower()), status.value, error.headers)
