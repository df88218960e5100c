"""A request as either API hands it over, and the one set of rules that it must meet."""

import reprlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.errors import InvalidRequest
from cluster.requests import Sampling
from router.text.template import Chat

MAX_BODY_BYTES = 8 * 2**20
MAX_MESSAGES = 4096
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 512
MAX_STOP_TOKEN_IDS = 256
MAX_TEMPERATURE = 100
MAX_INT32 = 2**31 - 1
ROLES = ("system", "developer", "user", "assistant")

Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    """Its types are right, and its values not yet checked."""

    prompt: Prompt
    model: str = ""  # empty is whichever is served
    max_tokens: int | None = None  # None is up to the limit
    clamp_max_tokens: bool = False  # lower it to the room that is left, rather than refuse
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False


@dataclass(frozen=True, slots=True)
class LengthLimit:
    """The most tokens that a prompt and its answer may have together."""

    tokens: int
    name: str

    @classmethod
    def tighter_of(cls, max_model_len: int, kv_tokens: int | None) -> "LengthLimit":
        if kv_tokens is not None and kv_tokens < max_model_len:
            return cls(kv_tokens, "the KV cache's capacity (--kv-tokens)")
        return cls(max_model_len, "the maximum context length (--max-model-len)")

    def __str__(self) -> str:
        return f"{self.name} is {self.tokens} tokens"


_quoting = reprlib.Repr()
_quoting.maxstring = 100


def quoted(text: str) -> str:
    """A client's text, made short and printable for an error message."""
    return _quoting.repr(text)


def prompt_field(prompt: Prompt) -> str:
    return "messages" if isinstance(prompt, Chat) else "prompt"


def check_request(request: GenerationRequest, vocab_size: int) -> None:
    """Everything that can be checked before tokenising."""
    if isinstance(request.prompt, Chat):
        _check_chat(request.prompt)
    elif not request.prompt:
        raise InvalidRequest("prompt must not be empty", "prompt")
    if request.max_tokens is not None:
        _check_range("max_tokens", request.max_tokens, 1, MAX_INT32)
    _check_range("temperature", request.temperature, 0, MAX_TEMPERATURE)
    if not 0 < request.top_p <= 1:
        raise InvalidRequest(f"top_p must be above 0 and at most 1, not {request.top_p}", "top_p")
    _check_range("top_k", request.top_k, -1, MAX_INT32)
    _check_range("min_p", request.min_p, 0, 1)
    if request.seed is not None:
        _check_range("seed", request.seed, -(2**63), 2**63 - 1)
    check_count("stop", len(request.stop), MAX_STOP_STRINGS)
    if not all(1 <= len(stop) <= MAX_STOP_CHARS for stop in request.stop):
        raise InvalidRequest(f"each stop string must have from 1 to {MAX_STOP_CHARS} characters", "stop")
    check_count("stop_token_ids", len(request.stop_token_ids), MAX_STOP_TOKEN_IDS)
    _check_ids("stop_token_ids", request.stop_token_ids, vocab_size)


def check_count(field: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidRequest(f"{field} has {count} items, and the limit is {limit}", field)


def check_text_could_fit(field: str, text: str, longest_token_chars: int, limit: LengthLimit) -> None:
    """Spares the tokenizer a text that would be too long even if it were all of the longest token."""
    if len(text) > limit.tokens * longest_token_chars:
        raise InvalidRequest(f"{field} has {len(text)} characters, which cannot fit: {limit}", field)


def check_prompt_ids(field: str, ids: Sequence[int], vocab_size: int, limit: LengthLimit) -> None:
    if not ids:
        raise InvalidRequest(f"{field} must have at least one token", field)
    if len(ids) >= limit.tokens:
        raise InvalidRequest(f"{field} has {len(ids)} tokens, leaving no room for an answer: {limit}", field)
    _check_ids(field, ids, vocab_size)


def answer_length(request: GenerationRequest, prompt_tokens: int, limit: LengthLimit) -> int:
    """The most tokens to generate."""
    room = limit.tokens - prompt_tokens
    if request.max_tokens is None:
        return room
    if request.max_tokens > room and not request.clamp_max_tokens:
        raise InvalidRequest(
            f"max_tokens is {request.max_tokens}, but the prompt's {prompt_tokens} tokens "
            f"leave room for {room}: {limit}",
            "max_tokens",
        )
    return min(request.max_tokens, room)


def sampling_for(request: GenerationRequest, vocab_size: int) -> Sampling:
    return Sampling(
        temperature=request.temperature,
        top_k=request.top_k if 0 < request.top_k < vocab_size else 0,
        top_p=request.top_p,
        min_p=request.min_p,
        seed=secrets.randbits(64) if request.seed is None else request.seed % 2**64,
    )


def _check_chat(chat: Chat) -> None:
    if not chat.messages:
        raise InvalidRequest("messages must not be empty", "messages")
    check_count("messages", len(chat.messages), MAX_MESSAGES)
    for index, message in enumerate(chat.messages):
        if message.role not in ROLES:
            field = f"messages[{index}].role"
            raise InvalidRequest(
                f"{field} must be one of {', '.join(ROLES)}, not {quoted(message.role)}", field
            )


def _check_range(field: str, value: float, low: int, high: int) -> None:
    if not low <= value <= high:  # NaN fails too
        raise InvalidRequest(f"{field} must be from {low} to {high}, not {value}", field)


def _check_ids(field: str, ids: Sequence[int], vocab_size: int) -> None:
    for token_id in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token_id < vocab_size:
            raise InvalidRequest(
                f"{field} has the token id {token_id}, outside the vocabulary (0 to {vocab_size - 1})", field
            )
