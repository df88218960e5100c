"""Reading OpenAI's request bodies. Types are checked here, and values by `router.validation`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar, overload

import orjson

from cluster.errors import InvalidRequest
from router.text.template import Chat, Message
from router.validation import MAX_MESSAGES, GenerationRequest, Prompt, check_count, quoted

T = TypeVar("T")

DEFAULT_COMPLETION_TOKENS = 16
MAX_CONTENT_PARTS = 16384  # in all of a request's messages together

# Fields that cannot change an answer.
_HARMLESS = frozenset(
    {
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prediction",
        "parallel_tool_calls",
    }
)
# Fields that are not implemented, each with the values that ask for nothing.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_tokens": (0,),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "chat_template_kwargs": ({},),
}
_TYPE_NAMES = {str: "a string", int: "an integer", float: "a number", bool: "true or false", list: "an array"}


@dataclass(frozen=True, slots=True)
class Call:
    """A request, and how its answer is to be written."""

    request: GenerationRequest
    stream: bool
    include_usage: bool
    return_token_ids: bool


class _Fields:
    """A JSON object whose fields are taken one by one, so that what is left can be refused. Null is unset."""

    def __init__(self, value: object, path: str = "") -> None:
        if not isinstance(value, dict):
            raise InvalidRequest(f"{path or 'the body'} must be a JSON object", path or None)
        self._left = value
        self._prefix = f"{path}." if path else ""

    def take_any(self, name: str) -> object:
        return self._left.pop(name, None)

    @overload
    def take(self, name: str, kind: type[T]) -> T | None: ...
    @overload
    def take(self, name: str, kind: type[T], default: T) -> T: ...
    def take(self, name: str, kind: type, default: object = None) -> object:
        value = self.take_any(name)
        if value is None:
            return default
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind:  # isinstance would take a boolean for an integer
            raise self.error(name, f"must be {_TYPE_NAMES[kind]}")
        return value

    def require(self, name: str, kind: type[T]) -> T:
        value = self.take(name, kind)
        if value is None:
            raise self.error(name, "is required")
        return value

    def refuse_rest(
        self, harmless: frozenset[str] = frozenset(), neutral: Mapping[str, tuple[object, ...]] | None = None
    ) -> None:
        for name, value in self._left.items():
            allowed = neutral.get(name, ()) if neutral else ()
            if value is None or name in harmless or any(_same(value, other) for other in allowed):
                continue
            advice = "".join(f" or set it to {orjson.dumps(other).decode()}" for other in allowed[:1])
            raise self.error(quoted(name)[1:-1], f"is not supported: leave it out{advice}")

    def error(self, name: str, complaint: str) -> InvalidRequest:
        return InvalidRequest(f"{self._prefix}{name} {complaint}", self._prefix + name)


def read_completion(body: bytes) -> Call:
    fields = _parse(body)
    prompt = _read_prompt(fields)
    max_tokens = fields.take("max_tokens", int)
    if max_tokens is None:
        return _read_call(fields, prompt, DEFAULT_COMPLETION_TOKENS, clamp_max_tokens=True)
    return _read_call(fields, prompt, max_tokens)


def read_chat(body: bytes) -> Call:
    fields = _parse(body)
    chat = _read_messages(fields.require("messages", list))
    lengths = {fields.take("max_tokens", int), fields.take("max_completion_tokens", int)} - {None}
    if len(lengths) > 1:
        raise fields.error("max_completion_tokens", "and max_tokens differ: give only one")
    return _read_call(fields, chat, next(iter(lengths), None))


def _parse(body: bytes) -> _Fields:
    try:
        # This also refuses NaN, lone surrogates and nesting past 1,024 levels.
        return _Fields(orjson.loads(body))
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None


def _read_call(
    fields: _Fields, prompt: Prompt, max_tokens: int | None, clamp_max_tokens: bool = False
) -> Call:
    request = GenerationRequest(
        prompt=prompt,
        model=fields.take("model", str, ""),
        max_tokens=max_tokens,
        clamp_max_tokens=clamp_max_tokens,
        temperature=fields.take("temperature", float, 1.0),
        top_p=fields.take("top_p", float, 1.0),
        top_k=fields.take("top_k", int, 0),
        min_p=fields.take("min_p", float, 0.0),
        seed=fields.take("seed", int),
        stop=_read_stop(fields),
        stop_token_ids=_read_stop_token_ids(fields),
        ignore_eos=fields.take("ignore_eos", bool, False),
    )
    call = Call(
        request,
        stream=fields.take("stream", bool, False),
        include_usage=_read_include_usage(fields.take_any("stream_options")),
        return_token_ids=fields.take("return_token_ids", bool, False),
    )
    fields.refuse_rest(_HARMLESS, _NEUTRAL)
    return call


def _read_prompt(fields: _Fields) -> Prompt:
    prompt = fields.take_any("prompt")
    if prompt is None:
        raise fields.error("prompt", "is required")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise fields.error("prompt", "is a list of prompts, which is not supported: send one a request")
        prompt = prompt[0]
    if isinstance(prompt, str) or (isinstance(prompt, list) and _all_are(int, prompt)):
        return prompt
    raise fields.error("prompt", "must be a string or an array of token ids")


def _read_messages(messages: list) -> Chat:
    check_count("messages", len(messages), MAX_MESSAGES)  # before converting a million
    contents = (message.get("content") for message in messages if isinstance(message, dict))
    if sum(len(content) for content in contents if isinstance(content, list)) > MAX_CONTENT_PARTS:
        raise InvalidRequest(f"messages has more than {MAX_CONTENT_PARTS} content parts", "messages")
    return Chat([_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)])


def _read_message(value: object, path: str) -> Message:
    fields = _Fields(value, path)
    role, name, content = fields.require("role", str), fields.take("name", str), fields.take_any("content")
    # Clients send an earlier answer back with the empty fields that their SDK gave it.
    fields.refuse_rest(frozenset({"annotations"}), {"tool_calls": ([],)})
    if isinstance(content, list):
        content = "".join(_read_part(part, f"{path}.content[{index}]") for index, part in enumerate(content))
    if not isinstance(content, str):
        raise fields.error("content", "must be a string or an array of text parts")
    return Message(role, content, name)


def _read_part(value: object, path: str) -> str:
    fields = _Fields(value, path)
    if (kind := fields.require("type", str)) != "text":
        raise fields.error("type", f"is {quoted(kind)}, and only text is supported")
    text = fields.require("text", str)
    fields.refuse_rest(frozenset({"cache_control"}))
    return text


def _read_stop(fields: _Fields) -> list[str]:
    stop = fields.take_any("stop")
    if stop is None:
        return []
    if isinstance(stop, str):
        return [stop]
    if isinstance(stop, list) and _all_are(str, stop):
        return stop
    raise fields.error("stop", "must be a string or an array of strings")


def _read_stop_token_ids(fields: _Fields) -> list[int]:
    ids = fields.take("stop_token_ids", list, [])
    if not _all_are(int, ids):
        raise fields.error("stop_token_ids", "must be an array of token ids")
    return ids


def _read_include_usage(stream_options: object) -> bool:
    if stream_options is None:
        return False
    fields = _Fields(stream_options, "stream_options")
    include_usage = fields.take("include_usage", bool, False)
    fields.refuse_rest(frozenset({"include_obfuscation"}), {"continuous_usage_stats": (False,)})
    return include_usage


def _all_are(kind: type, values: list) -> bool:
    return set(map(type, values)) <= {kind}


def _same(value: object, other: object) -> bool:
    """In Python 0 equals False, yet `logprobs: 0` asks for something."""
    return value == other and isinstance(value, bool) == isinstance(other, bool)
