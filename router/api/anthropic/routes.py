"""Anthropic's endpoints."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from router.api.anthropic.requests import FIELD_NAMES, CountTokensBody, MessagesBody
from router.api.anthropic.writer import MessageWriter
from router.api.asgi import json_response
from router.api.blocks.endpoint import BlockEndpoint, Translation
from router.api.body import BodyReader
from router.api.json_model import load_json
from router.service import Service

MESSAGES_PATH = "/v1/messages"


def anthropic_routes(service: Service, bodies: BodyReader) -> list[Route]:
    def translate(body: bytes) -> Translation:
        asked = MessagesBody.parse(load_json(body))
        return asked.to_request(), partial(MessageWriter, service, asked)

    async def count_tokens(request: Request) -> Response:
        asked = CountTokensBody.parse(load_json(await bodies.read(request)))
        ids = await service.tokenize(asked.model or "", asked.to_conversation(), None)
        return json_response({"input_tokens": len(ids)})

    return [
        Route(MESSAGES_PATH, BlockEndpoint(service, bodies, translate, FIELD_NAMES), methods=["POST"]),
        Route(f"{MESSAGES_PATH}/count_tokens", count_tokens, methods=["POST"]),
    ]
