"""Writing HTTP responses over ASGI, for every protocol."""

import asyncio
from collections.abc import Coroutine, Mapping

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

Json = dict[str, object]

WRITE_BYTES = 256 * 1024

EVENT_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx would buffer the tokens.
]


def route_path(scope: Scope) -> str:
    """The request's path, without the prefix under which Serve's proxy mounts the app."""
    return scope["path"].removeprefix(scope.get("root_path", ""))


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, media_type="application/json")


async def send_json_pieces(pieces: list[bytes], send: Send) -> None:
    """Sends a JSON body of any size in bounded writes, and lets other streams run between them."""
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, pieces)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    pending = bytearray()
    for piece in pieces:
        if len(pending) >= WRITE_BYTES:
            await send({"type": "http.response.body", "body": bytes(pending), "more_body": True})
            pending.clear()
            await asyncio.sleep(0)  # `send` never yields to the loop while the client keeps up.
        pending += piece
    await send({"type": "http.response.body", "body": bytes(pending)})


async def cancel_on_disconnect(work: Coroutine[None, None, None], receive: Receive) -> None:
    """Runs `work`, and cancels it if the client disconnects. The request's body must already be read."""
    working = asyncio.create_task(work)
    leaving = asyncio.create_task(_until_disconnect(receive))
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        leaving.cancel()
    if working.done():
        working.result()


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
