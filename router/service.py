"""The one path from a request to its answer, behind both APIs.

Everything runs on the event loop, except that long prompts are tokenised on a small pool of threads.
"""

import asyncio
import hashlib
import hmac
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cluster.errors import NotFound, SetupError, Unauthenticated, Unavailable
from cluster.requests import TokenRequest
from cluster.settings import is_valid_api_key
from protos.admin_pb2 import ClusterStatus
from protos.inference_pb2 import StageTimings, Usage
from router import validation
from router.backend import Backend, TokenStream
from router.text.answer import Answer, Finish
from router.text.detokenizer import Detokenizer
from router.text.template import Chat
from router.text.tokenizer import Tokenizer
from router.validation import GenerationRequest, LengthLimit, Prompt

# Up to these sizes, tokenising costs about as much as handing it to a thread.
INLINE_CHARS = 1024
INLINE_MESSAGES = 16
TOKENIZER_THREADS = 2


@dataclass(frozen=True, slots=True)
class Ending:
    reason: Finish
    usage: Usage
    timings: StageTimings


@dataclass(slots=True)
class Delta:
    """What is new in an answer. The last one has the `ending`."""

    text: str
    token_ids: list[int]
    ending: Ending | None = None


class Generation:
    """A running request, read as deltas. Use it in a `with` block: leaving the block stops its work."""

    def __init__(self, stream: TokenStream, answer: Answer, prompt_tokens: int) -> None:
        self.id = stream.id
        self._stream = stream
        self._arrivals = aiter(stream)
        self._answer = answer
        self._prompt_tokens = prompt_tokens

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stream.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if self._answer.finish is not None:
            raise StopAsyncIteration
        try:
            arrived = await anext(self._arrivals)
        except StopAsyncIteration:
            raise Unavailable("the request was ended before its answer was complete") from None
        text, token_ids = self._answer.extend(arrived)
        reason = self._answer.finish
        return Delta(text, token_ids, None if reason is None else self._end(reason))

    async def whole(self) -> Delta:
        """The entire answer as one delta."""
        deltas = [delta async for delta in self]
        token_ids = [token_id for delta in deltas for token_id in delta.token_ids]
        return Delta("".join(delta.text for delta in deltas), token_ids, deltas[-1].ending)

    def _end(self, reason: Finish) -> Ending:
        timings = self._stream.timings()
        self._stream.close()  # Now, so that no worker runs past a stop string while a slow client reads.
        prompt, completion = self._prompt_tokens, self._answer.token_count
        usage = Usage(prompt_tokens=prompt, completion_tokens=completion, total_tokens=prompt + completion)
        return Ending(reason, usage, timings)


class Service:
    def __init__(
        self,
        backend: Backend,
        *,
        model_name: str,
        folder: Path,
        vocab_size: int,
        eos_ids: frozenset[int],
        max_model_len: int,
        api_key: str | None,
    ) -> None:
        """Blocks for a few seconds, while the tokenizer loads."""
        if api_key is not None and not is_valid_api_key(api_key):
            raise SetupError("the API key must be one or more printable ASCII characters, with no spaces")
        self.backend = backend
        self.model_name = model_name
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._max_model_len = max_model_len
        self._key_digest = None if api_key is None else _digest(api_key)
        self._tokenizer = Tokenizer(folder)
        self._tokenizer_threads = ThreadPoolExecutor(TOKENIZER_THREADS, thread_name_prefix="tokenizer")

    def authenticate(self, authorization: str | None) -> None:
        """Checks the value of an Authorization header."""
        if self._key_digest is None:
            return
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key.strip()), self._key_digest):
            raise Unauthenticated("the API key is wrong or missing: send it as `Authorization: Bearer KEY`")

    def check_model(self, name: str) -> None:
        if name != self.model_name:
            raise NotFound(f"no model {validation.quoted(name)} is served here, only {self.model_name!r}")

    def length_limit(self) -> LengthLimit:
        return LengthLimit.tighter_of(self._max_model_len, self.backend.kv_token_limit())

    async def status(self) -> ClusterStatus:
        status = await self.backend.status()
        status.max_model_len = self.length_limit().tokens
        return status

    async def start(self, request: GenerationRequest) -> Generation:
        """Validates a request and hands it to the cluster."""
        self.check_model(request.model or self.model_name)
        validation.check_request(request, self._vocab_size)
        prompt, limit = request.prompt, self.length_limit()
        if _is_long(prompt):
            loop = asyncio.get_running_loop()
            prompt_ids = await loop.run_in_executor(self._tokenizer_threads, self._prompt_ids, prompt, limit)
        else:
            prompt_ids = self._prompt_ids(prompt, limit)

        max_tokens = validation.answer_length(request, len(prompt_ids), limit)
        stop_ids = frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else self._eos_ids)
        spellings = self._tokenizer.spellings
        continues = not isinstance(prompt, Chat) and any(spellings[token_id] for token_id in prompt_ids)
        detokenizer = Detokenizer(spellings, continues=continues)
        answer = Answer(detokenizer, stop=request.stop, stop_ids=stop_ids, max_tokens=max_tokens)
        sampling = validation.sampling_for(request, self._vocab_size)
        stream = self.backend.open(TokenRequest(prompt_ids, max_tokens, stop_ids, sampling))
        return Generation(stream, answer, len(prompt_ids))

    def _prompt_ids(self, prompt: Prompt, limit: LengthLimit) -> list[int]:
        field = validation.prompt_field(prompt)
        ids: Sequence[int]
        if isinstance(prompt, str | Chat):
            text = prompt if isinstance(prompt, str) else self._tokenizer.render(prompt)
            validation.check_text_could_fit(field, text, self._tokenizer.longest_token_chars, limit)
            # A chat template writes its own BOS.
            ids = self._tokenizer.encode(text, add_special_tokens=isinstance(prompt, str))
        else:
            ids = prompt
        validation.check_prompt_ids(field, ids, self._vocab_size, limit)
        return list(ids)


def _is_long(prompt: Prompt) -> bool:
    if isinstance(prompt, Chat):
        characters = sum(len(message.content) + len(message.name or "") for message in prompt.messages)
        return len(prompt.messages) > INLINE_MESSAGES or characters > INLINE_CHARS
    return isinstance(prompt, str) and len(prompt) > INLINE_CHARS


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them does not give the key's length away."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
