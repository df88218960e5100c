"""Serving one answer in blocks, streamed or not."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import orjson
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from cluster.errors import BatonError, InvalidRequest
from router.api.asgi import EVENT_STREAM_HEADERS, cancel_on_disconnect, send_json_pieces
from router.api.blocks.writer import BlockWriter
from router.api.body import BodyReader
from router.inputs.request import GenerationRequest
from router.outputs.generation import Generation
from router.service import Service

logger = logging.getLogger(__name__)

Translation = tuple[GenerationRequest, Callable[[Generation], BlockWriter]]


class BlockEndpoint:
    """It is raw ASGI, so it notices a disconnect at any stage."""

    def __init__(
        self,
        service: Service,
        bodies: BodyReader,
        translate: Callable[[bytes], Translation],
        field_names: Mapping[str, str],
    ) -> None:
        self._service = service
        self._bodies = bodies
        self._translate = translate
        self._field_names = field_names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # If the queue has no room even for a foreground request, refuse before reading the body.
        self._service.backend.check_room(False)
        translation = self._translate(await self._bodies.read(Request(scope, receive)))
        await cancel_on_disconnect(self._answer(translation, send), receive)

    async def _answer(self, translation: Translation, send: Send) -> None:
        request, writer_for = translation
        with naming_fields(self._field_names):
            generation = await self._service.start(request)
        with generation:
            writer = writer_for(generation)
            await (_send_events if writer.stream else _send_body)(generation, writer, send)


@contextmanager
def naming_fields(names: Mapping[str, str]) -> Iterator[None]:
    """The service's errors use chat's names for fields. `names` gives this API's name for each of those."""
    try:
        yield
    except InvalidRequest as error:
        if error.field and error.field in names:
            error.args = (str(error).replace(error.field, names[error.field], 1),)
            error.field = names[error.field]
        raise


async def _send_body(generation: Generation, writer: BlockWriter, send: Send) -> None:
    async for delta in generation:
        writer.push(delta)
    await send_json_pieces([orjson.dumps(writer.body())], send)


async def _send_events(generation: Generation, writer: BlockWriter, send: Send) -> None:
    # The headers wait for the first token, so a request that no worker takes still gets its 503.
    deltas = aiter(generation)
    first = await anext(deltas)
    body = writer.opening() + writer.push(first)
    await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM_HEADERS})
    try:
        while not writer.last_delta:
            if body:
                await send({"type": "http.response.body", "body": body, "more_body": True})
            body = writer.push(await anext(deltas))
        await anext(deltas, None)  # Finish the generator, or asyncio would start a task to close it.
    except Exception as error:
        if not isinstance(error, BatonError):
            logger.exception("a stream failed")
        body = writer.failure(error)
    await send({"type": "http.response.body", "body": body})
