"""OpenAI's endpoints, with Cohere's /v1/rerank and vLLM's /tokenize and /detokenize."""

import logging
import time
from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from cluster.errors import BatonError
from router.api.asgi import EVENT_STREAM_HEADERS, Json, cancel_on_disconnect, json_response, send_json_pieces
from router.api.body import BodyReader
from router.api.openai.errors import describe_error
from router.api.openai.pooling import EmbeddingsBody, PoolingEndpoint, RerankBody
from router.api.openai.requests import ApiRequest, read_chat, read_completion, read_detokenize, read_tokenize
from router.api.openai.writers import BodyWriter, EventWriter, event
from router.outputs.generation import Generation
from router.service import Service

logger = logging.getLogger(__name__)


def openai_routes(service: Service, bodies: BodyReader) -> list[Route]:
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
        return json_response({"object": "list", "data": [model_card()]})

    async def model(request: Request) -> Response:
        service.check_model(request.path_params["name"])
        return json_response(model_card())

    async def tokenize(request: Request) -> Response:
        ids = await service.tokenize(*read_tokenize(await bodies.read(request)))
        limit = service.length_limit().tokens
        return json_response({"count": len(ids), "max_model_len": limit, "tokens": ids})

    async def detokenize(request: Request) -> Response:
        text = await service.detokenize(*read_detokenize(await bodies.read(request)))
        return json_response({"prompt": text})

    return [
        Route("/v1/completions", CompletionEndpoint(service, bodies, read_completion), methods=["POST"]),
        Route("/v1/chat/completions", CompletionEndpoint(service, bodies, read_chat), methods=["POST"]),
        Route("/v1/embeddings", PoolingEndpoint(service, bodies, EmbeddingsBody), methods=["POST"]),
        Route("/v1/rerank", PoolingEndpoint(service, bodies, RerankBody), methods=["POST"]),
        Route("/v2/rerank", PoolingEndpoint(service, bodies, RerankBody), methods=["POST"]),
        Route("/tokenize", tokenize, methods=["POST"]),
        Route("/detokenize", detokenize, methods=["POST"]),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
    ]


class CompletionEndpoint:
    """Serves completions or chat completions. It is raw ASGI, so it notices a disconnect at any stage."""

    def __init__(self, service: Service, bodies: BodyReader, read: Callable[[bytes], ApiRequest]) -> None:
        self._service = service
        self._bodies = bodies
        self._read = read

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # If the queue has no room even for a foreground request, refuse before reading the body.
        self._service.backend.check_room(False)
        asked = self._read(await self._bodies.read(Request(scope, receive)))
        await cancel_on_disconnect(self._answer(asked, send), receive)

    async def _answer(self, asked: ApiRequest, send: Send) -> None:
        with await self._service.start(asked.request) as generation:
            if asked.stream:
                await _send_events(generation, EventWriter(asked, generation), send)
            else:
                await send_json_pieces(await BodyWriter(asked, generation).pieces(), send)


async def _send_events(generation: Generation, writer: EventWriter, send: Send) -> None:
    # The headers wait for the first token, so a request that no worker takes still gets its 503.
    deltas = aiter(generation)
    body = writer.opening() + writer.events(await anext(deltas))
    await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM_HEADERS})
    try:
        while not writer.ended:
            await send({"type": "http.response.body", "body": body, "more_body": True})
            body = writer.events(await anext(deltas))
        await anext(deltas, None)  # Finish the generator, or asyncio would start a task to close it.
    except Exception as error:
        if not isinstance(error, BatonError):
            logger.exception("a stream failed")
        body = event(describe_error(error)[1])
    await send({"type": "http.response.body", "body": body})
