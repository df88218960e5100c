"""OpenAI's /v1/embeddings, and /v1/rerank as Cohere and Jina have it."""

import asyncio
import base64
from abc import abstractmethod
from typing import Annotated, Literal

import orjson
from pydantic import BeforeValidator
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from router.api.asgi import Json, cancel_on_disconnect, send_json_pieces
from router.api.body import BodyReader
from router.api.json_model import Array, Ignored, JsonModel, at_most, load_json, must_be, unsupported
from router.api.openai.requests import as_prompt_list
from router.api.openai.writers import timings_of
from router.inputs.request import PoolingRequest
from router.inputs.validation import MAX_INPUTS
from router.outputs.vectors import Vectors
from router.service import Service

ITEMS_A_TURN = 64  # Other calls run between these runs of a long reply.


def _document_text(document: object) -> object:
    return document["text"] if isinstance(document, dict) and document.keys() == {"text"} else document


Inputs = Annotated[
    Array[str | Array[int]],
    must_be("a string, an array of token ids, or an array of either"),
    BeforeValidator(lambda value: as_prompt_list(value, "input", MAX_INPUTS)),
]
Documents = Annotated[
    Array[Annotated[str, BeforeValidator(_document_text)]],
    must_be('an array of strings, or of objects that have only "text"'),
    at_most(MAX_INPUTS),
]


class PoolingBody(JsonModel):
    model: str = ""
    truncate: bool = False  # Jina's and text-embeddings-inference's name for the next field's -1
    truncate_prompt_tokens: int | None = None
    service_tier: str | None = None
    priority: int = 0

    user: Ignored = None
    request_id: Ignored = None

    @abstractmethod
    def to_request(self) -> PoolingRequest: ...

    @abstractmethod
    async def reply(self, vectors: Vectors) -> list[bytes]: ...

    def _shared_fields(self) -> dict:
        kept = self.truncate_prompt_tokens
        return {
            "model": self.model,
            "truncate_prompt_tokens": -1 if kept is None and self.truncate else kept,
            "background": self.service_tier == "flex" or self.priority > 0,
            "priority": self.priority,
        }


class EmbeddingsBody(PoolingBody):
    input: Inputs
    encoding_format: Annotated[Literal["float", "base64"], must_be("float or base64")] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    add_special_tokens: bool = True
    cache_salt: str = ""
    return_token_counts: bool = False

    def to_request(self) -> PoolingRequest:
        return PoolingRequest(
            inputs=self.input,
            dimensions=self.dimensions,
            prompt_name=self.prompt_name,
            add_special_tokens=self.add_special_tokens,
            cache_salt=self.cache_salt,
            **self._shared_fields(),
        )

    async def reply(self, vectors: Vectors) -> list[bytes]:
        pieces = [orjson.dumps(_head(vectors, "embd") | {"object": "list"})[:-1] + b',"data":[']
        for index, row in enumerate(vectors.rows):
            embedding = base64.b64encode(row.data).decode() if self.encoding_format == "base64" else row
            item = {"object": "embedding", "index": index, "embedding": embedding}
            if self.return_token_counts:
                item["prompt_tokens"] = vectors.token_counts[index]
            pieces.append(b"," * bool(index) + orjson.dumps(item, option=orjson.OPT_SERIALIZE_NUMPY))
            if len(pieces) % ITEMS_A_TURN == 0:
                await asyncio.sleep(0)
        return [*pieces, b"]}"]


class RerankBody(PoolingBody):
    query: str
    documents: Documents
    top_n: int | None = None
    return_documents: bool = False
    max_tokens_per_doc: int | None = None

    rank_fields: Annotated[object, unsupported(["text"], [])] = None
    max_chunks_per_doc: Annotated[object, unsupported(1)] = None

    def to_request(self) -> PoolingRequest:
        return PoolingRequest(
            inputs=self.documents,
            query=self.query,
            top_n=self.top_n,
            max_tokens_per_doc=self.max_tokens_per_doc,
            **self._shared_fields(),
        )

    async def reply(self, vectors: Vectors) -> list[bytes]:
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": self.documents[index]}} if self.return_documents else {})
            for index, score in vectors.ranking(self.top_n)
        ]
        return [orjson.dumps(_head(vectors, "rerank") | {"results": results})]


def _head(vectors: Vectors, id_prefix: str) -> Json:
    usage = vectors.usage
    return {
        "id": f"{id_prefix}-{vectors.id}",
        "model": vectors.model_name,
        "usage": {
            "prompt_tokens": usage.prompt_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        },
        "timings": timings_of(vectors.timings),
    }


class PoolingEndpoint:
    """It is raw ASGI, so it notices a disconnect at any stage."""

    def __init__(self, service: Service, bodies: BodyReader, kind: type[PoolingBody]) -> None:
        self._service, self._bodies, self._kind = service, bodies, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._service.backend.check_room(False)
        body = self._kind.parse(load_json(await self._bodies.read(Request(scope, receive))))
        await cancel_on_disconnect(self._answer(body, send), receive)

    async def _answer(self, body: PoolingBody, send: Send) -> None:
        await send_json_pieces(await body.reply(await self._service.pool(body.to_request())), send)
