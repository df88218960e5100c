"""The endpoints of the Responses API."""

from functools import partial

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from router.api.asgi import json_response
from router.api.blocks.endpoint import BlockEndpoint, Translation, naming_fields
from router.api.body import BodyReader
from router.api.json_model import load_json
from router.api.responses.requests import FIELD_NAMES, ResponsesBody
from router.api.responses.writer import ResponseWriter
from router.service import Service


def responses_routes(service: Service, bodies: BodyReader) -> list[Route]:
    def translate(body: bytes) -> Translation:
        asked = ResponsesBody.parse(load_json(body))
        return asked.to_request(), partial(ResponseWriter, asked)

    async def input_tokens(request: Request) -> Response:
        asked = ResponsesBody.parse(load_json(await bodies.read(request)))
        with naming_fields(FIELD_NAMES):
            ids = await service.tokenize(asked.model or "", asked.to_conversation(), None)
        return json_response({"object": "response.input_tokens", "input_tokens": len(ids)})

    return [
        Route("/v1/responses", BlockEndpoint(service, bodies, translate, FIELD_NAMES), methods=["POST"]),
        Route("/v1/responses/input_tokens", input_tokens, methods=["POST"]),
    ]
