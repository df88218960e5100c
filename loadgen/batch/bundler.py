"""Sending rows that each embed one text as one request, since HTTP costs more than a short text does."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

import orjson

from loadgen.clients.openai import OpenAIClient

MOST_ROWS = 32
MOST_CHARACTERS = 1 << 14  # A longer text gains nothing from company.

Reply = tuple[int, Mapping[str, str], bytes]  # status, headers and body
Post = Callable[[str, dict[str, object]], Awaitable[Reply]]


class Bundler:
    """Joins the rows that are posted in one turn of the event loop, and that differ only in their text.

    Each gets a reply with only its own vector and tokens, which takes Baton's `return_token_counts`.
    """

    def __init__(self, client: OpenAIClient) -> None:
        self._client = client
        self._forming: dict[bytes, tuple[list[str], asyncio.Future[list[Reply] | None]]] = {}

    async def post(self, route: str, body: dict[str, object]) -> Reply:
        text = body.get("input")
        if route == "/v1/embeddings" and isinstance(text, str) and len(text) <= MOST_CHARACTERS:
            key = orjson.dumps(body | {"input": None})
            if key not in self._forming or len(self._forming[key][0]) == MOST_ROWS:
                texts: list[str] = []
                self._forming[key] = texts, asyncio.ensure_future(self._send(route, body, key, texts))
            texts, sending = self._forming[key]
            place = len(texts)
            texts.append(text)
            if replies := await sending:
                return replies[place]
        return await self._client.post(route, orjson.dumps(body))

    async def _send(
        self, route: str, body: dict[str, object], key: bytes, texts: list[str]
    ) -> list[Reply] | None:
        """None means that each row must go alone, as when one of them may be at fault."""
        if key in self._forming and self._forming[key][0] is texts:
            del self._forming[key]
        if len(texts) == 1 or "return_token_counts" in body:
            return None
        joined = orjson.dumps(body | {"input": texts, "return_token_counts": True})
        status, headers, content = reply = await self._client.post(route, joined)
        if status != 200:
            return [reply] * len(texts) if status == 429 else None
        whole = orjson.loads(content)
        return [(status, headers, _part(whole, item)) for item in whole["data"]]


def _part(whole: dict, item: dict) -> bytes:
    tokens = item.pop("prompt_tokens")
    own = {"data": [item | {"index": 0}], "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    return orjson.dumps({key: whole[key] for key in ("id", "object", "model")} | own)
