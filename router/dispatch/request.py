"""The part of a request that outlives its attempts. It is also the stream that the API handler reads."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable

from cluster.errors import BatonError
from cluster.prefixes import extend_keys
from cluster.requests import MAX_COUNTED_OUTPUT_TOKENS, TokenRequest
from protos.inference_pb2 import StageTimings
from protos.worker_pb2 import Logprobs
from router.dispatch.fleet import LoadEstimate, Worker
from router.inputs.caller import NOBODY, Caller
from router.metrics.summary import AttemptRecord, Outcome, RequestSummary


class RoutedRequest:
    """Keeps every token, because a retry starts from them. A slow reader therefore needs no buffer."""

    def __init__(
        self,
        spec: TokenRequest,
        now: float,
        on_close: Callable[["RoutedRequest"], None],
        caller: Caller = NOBODY,
    ) -> None:
        self.id = secrets.token_hex(12)
        self.spec = spec
        self.caller = caller
        self.tokens: list[int] = []
        self.vector = b""
        self.logprobs: list[Logprobs] = []
        self.prompt_logprobs: list[Logprobs] = []
        self.cached_tokens = 0
        self.ended = False
        self.error: BatonError | None = None
        self._updated = asyncio.Event()
        self._notify_reader: Callable[[], None] = self._updated.set
        self._on_close = on_close

        self.page_keys: list[bytes] = []  # Of the prompt's pages that a prefix cache could supply.
        self._page_size = 0
        self.followers: list[RoutedRequest] = []  # They share this prompt, and wait until it is cached.
        self.affinity: Worker | None = None  # For a follower: the worker that has cached its prompt.
        # The workers of its last failed attempt, which may be dying, or the worker that returned it.
        self.excluded: tuple[Worker | None, ...] = ()
        self.was_returned = False
        self.attempts = 0
        self.failures = 0
        self.history = [AttemptRecord(now)]  # The last is that of the present attempt, or of the next.

        self.accepted_at = now
        self.started_at: float | None = None
        self.first_token_at: float | None = None
        self.handed_off_at: float | None = None
        self.last_token_at = now

    @property
    def length(self) -> int:
        return len(self.spec.prompt_ids) + len(self.tokens)

    @property
    def tokens_left(self) -> int:
        return self.spec.max_tokens - len(self.tokens)

    @property
    def cache_salt(self) -> bytes:
        return self.spec.cache_salt.encode(errors="surrogatepass")

    def hash_pages(self, page_size: int) -> None:
        """Fills `page_keys`, once. The prompt's last token is left out, because it is always computed."""
        if page_size and not self._page_size:
            self._page_size = page_size
            extend_keys(self.page_keys, self.spec.prompt_ids[:-1], self.cache_salt, page_size)

    def uncached_tokens(self, worker: Worker) -> int:
        """Estimates the tokens that `worker` would compute. Those that it would load count for a share."""
        return self.length - int(worker.saved_pages(self.page_keys) * self._page_size)

    def load_on(self, worker: Worker, *, cautious: bool = False) -> LoadEstimate:
        """What the request would add to a worker that computed its prompt."""
        output = 1 if worker.role == "prefill" else self.tokens_left
        if self.spec.stop_ids:
            output = min(output, worker.expected_answer_tokens)
        uncached = self.uncached_tokens(worker)
        # A cached prefix takes no more room if a running request holds it, and the router cannot tell whether
        # one does. It assumes so, unless it is `cautious` or a worker has already returned the request.
        shared = 0 if cautious or self.was_returned else worker.cached_prefix_pages(self.page_keys)
        kv_tokens = output + self.length - shared * self._page_size
        return LoadEstimate(
            uncached, min(output, MAX_COUNTED_OUTPUT_TOKENS), kv_tokens, 1, self.spec.background
        )

    def append(self, token_id: int, now: float) -> bool:
        """Returns whether the token is the answer's last."""
        self.tokens.append(token_id)
        self.last_token_at = now
        self._notify_reader()
        return token_id in self.spec.stop_ids or len(self.tokens) >= self.spec.max_tokens

    def record_restart(self, cause: str, now: float) -> None:
        self.history[-1].cause = cause
        self.history.append(AttemptRecord(now))

    def end(self, error: BatonError | None) -> None:
        self.ended, self.error = True, error
        self._notify_reader()

    def read_with(self, callback: Callable[[], None]) -> None:
        """For a reader with no event loop, in place of iterating. `callback` runs after each token, and once
        more when the request ends. It runs inside the dispatcher, so it must not call the dispatcher."""
        self._notify_reader = callback

    async def __aiter__(self) -> AsyncIterator[list[int]]:
        read = 0
        while read < len(self.tokens) or not self.ended:
            if read == len(self.tokens):
                self._updated.clear()
                await self._updated.wait()
            else:
                new, read = self.tokens[read:], len(self.tokens)
                yield new
        if self.error:
            raise self.error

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

    def summary(self, outcome: Outcome, now: float) -> RequestSummary:
        return RequestSummary(
            id=self.id,
            outcome=outcome,
            prompt_tokens=len(self.spec.prompt_ids),
            cached_tokens=self.cached_tokens,
            output_tokens=len(self.tokens),
            attempts=self.attempts,
            timings=self.timings(),
            caller=self.caller,
            history=self.history,
            ended_at=now,
            error=str(self.error or ""),
        )

    def close(self) -> None:
        self._on_close(self)
