"""The one set of rules that a request must meet, whichever API it came by."""

import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.config.settings import queue_places
from cluster.errors import ContextExceeded, InvalidRequest
from router.inputs.client_json import MAX_EMBEDDED_CHARS
from router.inputs.conversation import Conversation, ToolChoice
from router.inputs.request import GenerationRequest, PoolingRequest, PromptInput, TextFormat

MAX_BODY_BYTES = 8 * 2**20
UNREAD_S = 300  # A client that reads nothing for this long is disconnected.
MAX_CHOICES = 1024  # prompts times n
MAX_INPUTS = 2048  # to embed or rerank
MAX_N = 128
MAX_TOKENS_IN_ALL = 2**20  # in a request's prompts together
MAX_ECHOED_TOKENS = 2**22  # over all choices, counting each alternative as one more
MAX_MESSAGES = 4096
MAX_TOOLS = 512
MAX_TOOL_CALLS = 4096  # in all of a request's messages together
MAX_TEXT_CHOICES = 16384
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 512
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_SALT_CHARS = 1024
MAX_TEMPERATURE = 100
MAX_INT32 = 2**31 - 1
ROLES = ("system", "developer", "user", "assistant", "tool")
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_TOOL_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


@dataclass(frozen=True, slots=True)
class LengthLimit:
    """The most tokens that a prompt and its answer may have together."""

    tokens: int
    source: str

    @classmethod
    def tighter_of(cls, max_model_len: int, kv_tokens: int | None) -> "LengthLimit":
        if kv_tokens and kv_tokens < max_model_len:
            return cls(kv_tokens, "the KV cache's capacity, --kv-tokens")
        return cls(max_model_len, "--max-model-len")

    def exceeded(self, field: str, complaint: str, tokens: int) -> ContextExceeded:
        """Clients such as LiteLLM recognise this error by the words of OpenAI's message."""
        limit = f"This model's maximum context length is {self.tokens} tokens ({self.source})"
        return ContextExceeded(f"{limit}, but {field} {complaint}", field, tokens, self.tokens)


_quoting = reprlib.Repr()
_quoting.maxstring = 100


def quoted(text: str) -> str:
    """Shortens a client's text and makes it printable, for an error message."""
    return _quoting.repr(text)


def prompt_field(prompt: PromptInput) -> str:
    return "messages" if isinstance(prompt, Conversation) else "prompt"


def check_request(request: GenerationRequest, vocab_size: int) -> None:
    """Checks everything that can be checked before tokenising."""
    _check_prompts(request)
    may_be_empty = request.echo or request.prompt_logprobs is not None
    _check_ranges(
        ("max_tokens", request.max_tokens, 0 if may_be_empty else 1, MAX_INT32),
        ("min_tokens", request.min_tokens, 0, MAX_INT32),
        ("temperature", request.temperature, 0, MAX_TEMPERATURE),
        ("top_p", request.top_p, 0, 1),
        ("top_k", request.top_k, -1, MAX_INT32),
        ("min_p", request.min_p, 0, 1),
        ("seed", request.seed, -(2**63), 2**63 - 1),
        ("presence_penalty", request.presence_penalty, -2, 2),
        ("frequency_penalty", request.frequency_penalty, -2, 2),
        ("repetition_penalty", request.repetition_penalty, 0.01, 100),
        ("top_logprobs" if request.chat else "logprobs", request.logprobs, 0, MAX_TOP_LOGPROBS),
        ("prompt_logprobs", request.prompt_logprobs, 0, MAX_TOP_LOGPROBS),
    )
    _check_truncation_and_salt(request)
    if request.text_format:
        _check_text_format(request.text_format)
    check_count("stop", len(request.stop), MAX_STOP_STRINGS)
    if not all(1 <= len(stop) <= MAX_STOP_CHARS for stop in request.stop):
        raise InvalidRequest(f"each stop string must have from 1 to {MAX_STOP_CHARS} characters", "stop")
    check_count("stop_token_ids", len(request.stop_token_ids), MAX_STOP_TOKEN_IDS)
    check_ids("stop_token_ids", request.stop_token_ids, vocab_size)
    check_count("logit_bias", len(request.logit_bias), MAX_LOGIT_BIASES)
    check_ids("logit_bias", list(request.logit_bias), vocab_size)
    _check_ranges(*(("logit_bias", bias, -100, 100) for bias in request.logit_bias.values()))


def check_pooling_request(request: PoolingRequest, size: int) -> None:
    """`size` is that of the model's vectors."""
    if not request.inputs:
        raise InvalidRequest(f"{request.field} must not be empty", request.field)
    check_count(request.field, len(request.inputs), MAX_INPUTS)
    if request.query == "":
        raise InvalidRequest("query must not be empty", "query")
    if request.query is None and not all(request.inputs):
        empty = next(index for index, each in enumerate(request.inputs) if not each)
        raise InvalidRequest(f"input[{empty}] must not be empty", f"input[{empty}]")
    _check_ranges(
        ("dimensions", request.dimensions, 1, size),
        ("top_n", request.top_n, 1, MAX_INT32),
        ("max_tokens_per_doc", request.max_tokens_per_doc, 1, MAX_INT32),
    )
    _check_truncation_and_salt(request)


def _check_truncation_and_salt(request: GenerationRequest | PoolingRequest) -> None:
    if (kept := request.truncate_prompt_tokens) is not None and kept != -1 and kept < 1:
        complaint = f"truncate_prompt_tokens must be at least 1, or -1 to keep all that fit, not {kept}"
        raise InvalidRequest(complaint, "truncate_prompt_tokens")
    if len(request.cache_salt) > MAX_SALT_CHARS:
        raise InvalidRequest(f"cache_salt must have at most {MAX_SALT_CHARS} characters", "cache_salt")


def check_fits_queue(request: GenerationRequest, max_queue: int) -> None:
    """Refuses a request that even an empty queue could not hold, which a 429 would have retried for ever."""
    places = queue_places(max_queue, request.background)
    if (choices := len(request.prompts) * request.n) > places:
        whose = "background requests have" if request.background else "the queue has"
        raise InvalidRequest(
            f"the prompts times n make {choices} choices, and {whose} {places} places (--max-queue)", "n"
        )


def check_chat(chat: Conversation) -> None:
    if not chat.messages:
        raise InvalidRequest("messages must not be empty", "messages")
    check_count("messages", len(chat.messages), MAX_MESSAGES)
    for index, message in enumerate(chat.messages):
        if message.role not in ROLES:
            field = f"messages[{index}].role"
            raise InvalidRequest(
                f"{field} must be one of {', '.join(ROLES)}, not {quoted(message.role)}", field
            )
        if message.tool_calls and message.role != "assistant":
            field = f"messages[{index}].tool_calls"
            raise InvalidRequest(f"{field} belongs only in an assistant's message", field)
    if chat.reasoning_effort not in (None, *EFFORTS):
        complaint = f"must be one of {', '.join(EFFORTS)}, not {quoted(str(chat.reasoning_effort))}"
        raise InvalidRequest(f"reasoning_effort {complaint}", "reasoning_effort")
    _check_tools(chat)


def check_count(field: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidRequest(f"{field} has {count} items, and the limit is {limit}", field)


def check_text_could_fit(field: str, text: str, longest_token_chars: int, limit: LengthLimit) -> None:
    """Refuses, before tokenising, a text that would not fit even if every token were the longest one."""
    if len(text) > limit.tokens * longest_token_chars:
        least_tokens = -(-len(text) // longest_token_chars)
        raise limit.exceeded(field, f"has {len(text)} characters, which cannot fit", least_tokens)


def check_prompt_length(field: str, tokens: int, limit: LengthLimit) -> None:
    if not tokens:
        raise InvalidRequest(f"{field} must have at least one token", field)
    if tokens >= limit.tokens:
        raise limit.exceeded(field, f"has {tokens} tokens, leaving no room for an answer", tokens + 1)


def check_tokens_in_all(field: str, tokens: int) -> None:
    if tokens > MAX_TOKENS_IN_ALL:
        raise InvalidRequest(f"{field} has more than the limit of {MAX_TOKENS_IN_ALL} tokens in all", field)


def check_echo_size(request: GenerationRequest, prompt_tokens: int) -> None:
    each = 1 + (request.logprobs or 0) if request.echo else 0
    each += 0 if request.prompt_logprobs is None else 1 + request.prompt_logprobs
    if prompt_tokens * request.n * each > MAX_ECHOED_TOKENS:
        field = "echo" if request.echo else "prompt_logprobs"
        raise InvalidRequest(
            f"{field} would return more than the limit of {MAX_ECHOED_TOKENS} tokens and alternatives", field
        )


def check_ids(field: str, ids: Sequence[int], vocab_size: int) -> None:
    for token_id in (min(ids), max(ids)) if ids else ():
        if not 0 <= token_id < vocab_size:
            raise InvalidRequest(
                f"{field} has the token id {token_id}, outside the vocabulary (0 to {vocab_size - 1})", field
            )


def answer_length(request: GenerationRequest, prompt_tokens: int, limit: LengthLimit) -> int:
    """Returns the most tokens to generate."""
    room = limit.tokens - prompt_tokens
    wanted = room if request.max_tokens is None else request.max_tokens
    if wanted > room and not request.clamp_max_tokens:
        complaint = f"is {wanted} and the prompt's {prompt_tokens} tokens leave room for {room}"
        raise limit.exceeded("max_tokens", complaint, prompt_tokens + wanted)
    length = min(wanted, room)
    if request.min_tokens > length:
        raise InvalidRequest(
            f"min_tokens is {request.min_tokens}, but the answer can have at most {length}", "min_tokens"
        )
    return length


def _check_prompts(request: GenerationRequest) -> None:
    if not request.prompts or not all(request.prompts):
        raise InvalidRequest("prompt must not be empty", "prompt")
    _check_ranges(("n", request.n, 1, MAX_N))
    if (choices := len(request.prompts) * request.n) > MAX_CHOICES:
        raise InvalidRequest(
            f"the prompts times n make {choices} choices, and the limit is {MAX_CHOICES}", "n"
        )
    if chat := request.chat:
        check_chat(chat)
        if request.echo:
            raise InvalidRequest("echo is for prompts, not for messages", "echo")


def _check_tools(chat: Conversation) -> None:
    check_count("tools", len(chat.tools), MAX_TOOLS)
    names: set[str] = set()
    for tool in chat.tools:
        if not _TOOL_NAME.fullmatch(tool.name):
            raise InvalidRequest(
                f"tools has the name {quoted(tool.name)}: use 1 to 128 letters, digits and _-.:", "tools"
            )
        if tool.name in names:
            raise InvalidRequest(f"tools has the name {quoted(tool.name)} twice", "tools")
        names.add(tool.name)
    if chat.tool_name is not None and chat.tool_name not in names:
        raise InvalidRequest(
            f"tool_choice names {quoted(chat.tool_name)}, which is not in tools", "tool_choice"
        )
    if chat.tool_choice is ToolChoice.REQUIRED and not names:
        raise InvalidRequest("tool_choice requires a call, but there are no tools", "tool_choice")


def _check_text_format(text_format: TextFormat) -> None:
    field, choices = text_format.field, text_format.choices
    if choices is not None:
        check_count(field, len(choices), MAX_TEXT_CHOICES)
    texts = [text_format.regex or text_format.grammar or ""] if choices is None else choices
    if not any(texts):
        raise InvalidRequest(f"{field} must not be empty", field)
    if (chars := sum(map(len, texts))) > MAX_EMBEDDED_CHARS:
        raise InvalidRequest(f"{field} has {chars} characters, and the limit is {MAX_EMBEDDED_CHARS}", field)


def _check_ranges(*ranges: tuple[str, float | None, float, float]) -> None:
    """Takes each field with its value and bounds, and names all that are outside them."""
    faults = {
        field: f"{field} must be from {low} to {high}, not {value}"
        for field, value, low, high in ranges
        if value is not None and not low <= value <= high  # NaN fails too
    }
    if faults:
        raise InvalidRequest("; ".join(faults.values()), next(iter(faults)))
