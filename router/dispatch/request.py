"""One request's state in the router, which is also the stream that its API handler reads."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from copy import copy
from dataclasses import asdict

from cluster.errors import BatonError
from cluster.prefixes import extend_keys
from cluster.requests import TokenRequest
from protos.inference_pb2 import StageTimings
from protos.worker_pb2 import Logprobs, SamplingSpec, Submit
from router.dispatch.fleet import LoadEstimate, Worker

# An answer is charged as max_tokens up to this, since a generous limit says little about its length.
ANSWER_CHARGE = 256


class Request:
    """Tokens are kept, not queued: a slow reader costs nothing more, and a retry starts from them."""

    def __init__(self, ask: TokenRequest, now: float, on_close: Callable[["Request"], None]) -> None:
        self.id = secrets.token_hex(12)
        self.ask = ask
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.cached_tokens = 0
        self.ended = False
        self._error: BatonError | None = None
        self._news = asyncio.Event()
        self._on_close = on_close

        self.keys: list[bytes] = []  # of the pages that a cache could save it
        self.page_size = 0
        self.followers: list[Request] = []  # they have the same prompt, and wait until it is cached
        self.home: Worker | None = None  # where a follower's prompt is cached
        self.excluded: tuple[Worker | None, ...] = ()  # those of a failed attempt, which may be dying
        self.attempts = 0
        self.failures = 0

        # Of this attempt:
        self.attempt_id = 0
        self.prefiller: Worker | None = None
        self.decoder: Worker | None = None  # or a colocated worker
        self.submitted_length = 0
        self.local_prefill_up_to = 0
        self.held_tokens = 0  # in the decode worker's cache
        self.reserved = False  # the decode worker has given it pages
        self.kv_received = False
        self.decoding = False  # the decoder has all of the prompt's KV
        self.early_tokens: list[tuple[int, int]] = []  # the decoder's, that overtook the prefiller's
        self._early_logprobs: dict[int, Logprobs] = {}

        self.accepted_at = now
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.handed_off_at: float | None = None
        self.last_token_at = now

    @property
    def length(self) -> int:
        return len(self.ask.prompt_ids) + len(self.tokens)

    @property
    def tokens_left(self) -> int:
        return self.ask.max_tokens - len(self.tokens)

    @property
    def awaits_prefiller(self) -> bool:
        """Whether the prefill worker has yet to report its token, and with it its scores and cache hits."""
        return self.prefiller is not None and self.length == self.submitted_length

    def new_attempt(self, page_size: int) -> None:
        """A `page_size` of 0 says that workers keep no cache."""
        self.attempts += 1
        self.attempt_id = secrets.randbits(64)
        self.submitted_length = self.length
        self.local_prefill_up_to = self.held_tokens = 0
        self.reserved = self.decoding = self.kv_received = False
        self.early_tokens.clear()
        self._early_logprobs.clear()
        if page_size and not self.page_size:
            self.page_size = page_size
            extend_keys(self.keys, self.ask.prompt_ids[:-1], self._salt(), page_size)

    def submission(self) -> Submit:
        ask, how = self.ask, self.ask.sampling
        return Submit(
            attempt_id=self.attempt_id,
            token_ids=ask.prompt_ids + self.tokens,
            max_tokens=self.tokens_left,
            stop_ids=ask.stop_ids,
            sampling=SamplingSpec(
                temperature=how.temperature, top_k=how.top_k, top_p=how.top_p, min_p=how.min_p, seed=how.seed
            ),
            logits_processing=asdict(ask.logits_processing) if ask.logits_processing else None,
            answer_start=len(ask.prompt_ids),
            top_logprobs=ask.top_logprobs,
            prompt_top_logprobs=None if self.tokens else ask.prompt_top_logprobs,
            cache_salt=self._salt(),
            background=ask.background,
        )

    def uncached(self, worker: Worker) -> int:
        """The tokens that `worker` probably lacks."""
        return self.length - worker.pages_held(self.keys) * self.page_size

    def charge_decoder(self, prompt_tokens: int) -> None:
        assert self.decoder
        answer = min(self.tokens_left, ANSWER_CHARGE)
        self.decoder.charge(self.attempt_id, LoadEstimate(prompt_tokens, answer, self.ask.background))

    def take_cache_hit(self, worker: Worker, tokens: int) -> None:
        """Usage tells of the first attempt's, at the worker that computes the prompt."""
        if worker.member.role == "decode" and not self.reserved:
            self.held_tokens = tokens
        elif worker is (self.prefiller or self.decoder) and self.attempts == 1:
            self.cached_tokens = min(tokens, len(self.ask.prompt_ids) - 1)

    def take_logprobs(self, score: Logprobs) -> None:
        """Copies it, or it would keep its whole report alive."""
        if score.position >= self.length:
            self._early_logprobs[score.position] = copy(score)
        elif score.position == len(self.prompt_logprobs) + 1 < len(self.ask.prompt_ids):
            self.prompt_logprobs.append(copy(score))

    def append(self, token_id: int, now: float) -> bool:
        """True if the token is the answer's last."""
        if self.ask.top_logprobs is not None:
            self.logprobs.append(self._early_logprobs.pop(self.length))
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
        handed_off = min(max(self.handed_off_at or 0, first_token), end)
        return StageTimings(
            queue_seconds=started - self.accepted_at,
            prefill_seconds=first_token - started,
            transfer_seconds=handed_off - first_token,
            decode_seconds=end - handed_off,
        )

    def close(self) -> None:
        self._on_close(self)

    def _salt(self) -> bytes:
        return self.ask.cache_salt.encode(errors="surrogatepass")
