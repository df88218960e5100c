"""One request's state in the router, which is also the stream that its API handler reads."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict

from cluster.errors import BatonError
from cluster.requests import TokenRequest
from protos.inference_pb2 import StageTimings
from protos.worker_pb2 import Sampling, Submit
from router.dispatch.fleet import Worker


class Request:
    """Tokens are kept, not queued: a slow reader costs nothing more, and a retry starts from them."""

    def __init__(self, ask: TokenRequest, now: float, on_close: Callable[["Request"], None]) -> None:
        self.id = secrets.token_hex(12)
        self.ask = ask
        self.tokens: list[int] = []
        self.ended = False
        self._error: BatonError | None = None
        self._news = asyncio.Event()
        self._on_close = on_close

        self.attempts = 0
        self.ticket = 0
        self.prefiller: Worker | None = None
        self.decoder: Worker | None = None  # or a colocated worker

        self.accepted_at = now
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.handed_off_at: float | None = None
        self.last_token_at = now

    @property
    def length(self) -> int:
        return len(self.ask.prompt_ids) + len(self.tokens)

    def new_attempt(self) -> None:
        self.attempts += 1
        self.ticket = secrets.randbits(64)

    def submission(self) -> Submit:
        return Submit(
            ticket=self.ticket,
            token_ids=self.ask.prompt_ids + self.tokens,
            max_tokens=self.ask.max_tokens - len(self.tokens),
            stop_ids=self.ask.stop_ids,
            sampling=Sampling(**asdict(self.ask.sampling)),
        )

    def append(self, token_id: int, now: float) -> bool:
        """True if the token is the answer's last."""
        self.tokens.append(token_id)
        self.last_token_at = now
        self._news.set()
        return token_id in self.ask.stop_ids or len(self.tokens) >= self.ask.max_tokens

    def end(self, error: BatonError | None) -> None:
        self.ended, self._error = True, error
        self._news.set()

    async def __aiter__(self) -> AsyncIterator[list[int]]:
        read = 0
        while read < len(self.tokens) or not self.ended:
            if read == len(self.tokens):
                self._news.clear()
                await self._news.wait()
            else:
                new, read = self.tokens[read:], len(self.tokens)
                yield new
        if self._error:
            raise self._error

    def timings(self) -> StageTimings:
        end = self.last_token_at
        started = min(self.started_at or end, end)
        first_token = self.first_token_at or end
        handed_off = min(self.handed_off_at or first_token, end)
        return StageTimings(
            queue_seconds=started - self.accepted_at,
            prefill_seconds=first_token - started,
            transfer_seconds=handed_off - first_token,
            decode_seconds=end - handed_off,
        )

    def close(self) -> None:
        self._on_close(self)
