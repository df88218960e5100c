"""Floods a router with one key, while a second key and a health check go on as usual.

Every request opens a new connection, and its time counts from when it was due. The client writes HTTP by
hand, because an ordinary one would use more CPU than the router that it measures.
"""

import asyncio
import gc
import random
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from time import perf_counter
from urllib.parse import urlsplit

import orjson

FLOODING_KEY, SECOND_KEY = "flooding-key", "second-key"
OVERLOAD = 10
SECOND_KEY_SHARE = 0.1  # of the capacity
HEALTH_CHECKS_PER_S = 20
PATIENCE_S = 120


@dataclass(frozen=True, slots=True)
class Reply:
    status: int  # 0 if there was no reply, or an answer broke off
    head_s: float  # until the status line, which for an answer comes with its first token


@dataclass(frozen=True)
class Replies:
    flood: list[Reply]
    second_key: list[Reply]
    health: list[Reply]


class Flood:
    def __init__(self, url: str, prompt_ids: list[int], answer_tokens: int) -> None:
        parts = urlsplit(url)
        self._address = parts.hostname, parts.port
        self._prompt_ids, self._answer_tokens = prompt_ids, answer_tokens
        self._numbers = count()

    async def capacity(self, streams: int, rounds: int) -> float:
        """The requests a second that the cluster finishes while `streams` are always open."""

        async def user() -> int:
            replies = [
                await self._send(self._completion(FLOODING_KEY), perf_counter()) for _ in range(rounds)
            ]
            return sum(reply.status == 200 for reply in replies)

        began = perf_counter()
        return sum(await asyncio.gather(*(user() for _ in range(streams)))) / (perf_counter() - began)

    async def run(self, capacity: float, seconds: float) -> Replies:
        gc.disable()  # A full collection in this client would count as the router's delay.
        try:
            replies = await asyncio.gather(
                self._offer(FLOODING_KEY, OVERLOAD * capacity, seconds),
                self._offer(SECOND_KEY, SECOND_KEY_SHARE * capacity, seconds),
                self._offer(None, HEALTH_CHECKS_PER_S, seconds),
            )
        finally:
            gc.enable()
        return Replies(*replies)

    async def _offer(self, key: str | None, rate: float, seconds: float) -> list[Reply]:
        """With no key, the requests are health checks."""
        began, sending = perf_counter(), []
        for due_s in _poisson(random.Random(f"overload/{key}"), rate, seconds):
            if (wait := began + due_s - perf_counter()) > 0:
                await asyncio.sleep(wait)
            request = self._completion(key) if key else _http("GET /health")
            sending.append(asyncio.create_task(self._send(request, began + due_s)))
        return [await each for each in sending]

    def _completion(self, key: str) -> bytes:
        body = {"prompt": self._prompt_ids, "max_tokens": self._answer_tokens, "ignore_eos": True}
        body |= {"stream": True, "cache_salt": str(next(self._numbers))}
        return _http("POST /v1/completions", f"Authorization: Bearer {key}\r\n", orjson.dumps(body))

    async def _send(self, request: bytes, due: float) -> Reply:
        try:
            async with asyncio.timeout(PATIENCE_S):
                reader, writer = await asyncio.open_connection(*self._address, family=socket.AF_INET)
                try:
                    writer.write(request)
                    status = int((await reader.readline())[9:12])
                    head_s = perf_counter() - due
                    rest = await reader.read()
                finally:
                    writer.close()
        except (OSError, ValueError):
            return Reply(0, perf_counter() - due)
        broke_off = status == 200 and request.startswith(b"POST") and b"data: [DONE]" not in rest
        return Reply(0 if broke_off else status, head_s)


def _http(line: str, headers: str = "", body: bytes = b"") -> bytes:
    head = f"{line} HTTP/1.1\r\nHost: baton\r\nConnection: close\r\nContent-Length: {len(body)}\r\n"
    return f"{head}{headers}\r\n".encode() + body


def _poisson(draw: random.Random, rate: float, seconds: float) -> Iterator[float]:
    due_s = 0.0
    while due_s < seconds:
        yield due_s
        due_s += draw.expovariate(rate)
