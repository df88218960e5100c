"""Reading request bodies."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

from router.api.openai.chat import read_conversation
from router.api.openai.fields import Fields, all_are
from router.inputs.conversation import Conversation
from router.inputs.request import GenerationRequest, JsonFormat, PromptInput
from router.inputs.validation import (
    MAX_CHOICES,
    MAX_LOGIT_BIASES,
    MAX_STOP_STRINGS,
    check_count,
    check_tokens_in_all,
    quoted,
)

DEFAULT_COMPLETION_TOKENS = 16

# Fields that cannot change an answer.
_HARMLESS = frozenset(
    {
        "user",
        "metadata",
        "store",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prediction",
        "parallel_tool_calls",
    }
)
# Fields that an endpoint does not implement, each with the values that ask for nothing.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    "suffix": ("",),
    "top_logprobs": (0,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "chat_template_kwargs": ({},),
}


@dataclass(frozen=True, slots=True)
class ApiRequest:
    """A request, and how its answer is to be written."""

    request: GenerationRequest
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool


def read_completion(body: bytes) -> ApiRequest:
    fields = Fields.parse(body)
    prompts, logprobs = _read_prompts(fields), fields.take_any("logprobs")
    if logprobs is False:
        logprobs = None
    if logprobs is not None and type(logprobs) is not int:
        raise fields.error("logprobs", "must be an integer")
    return _read_call(fields, prompts, logprobs, DEFAULT_COMPLETION_TOKENS)


def read_chat(body: bytes) -> ApiRequest:
    fields = Fields.parse(body)
    chat = read_conversation(fields, fields.require("messages", list))
    scored, alternatives = fields.take("logprobs", bool, False), fields.take("top_logprobs", int, 0)
    if alternatives and not scored:
        raise fields.error("top_logprobs", "needs logprobs to be true")
    return _read_call(fields, [chat], alternatives if scored else None, None)


def read_tokenize(body: bytes) -> tuple[str, str | Conversation, bool | None]:
    """The model, the text or chat, and whether to add special tokens."""
    fields = Fields.parse(body)
    messages = fields.take("messages", list)
    prompt = fields.require("prompt", str) if messages is None else read_conversation(fields, messages)
    model, add_special_tokens = fields.take("model", str, ""), fields.take("add_special_tokens", bool)
    fields.refuse_rest(neutral={"add_generation_prompt": (True,), "return_token_strs": (False,)})
    return model, prompt, add_special_tokens


def read_detokenize(body: bytes) -> tuple[str, list[int]]:
    """The model and the token ids."""
    fields = Fields.parse(body)
    model, ids = fields.take("model", str, ""), fields.take_ids("tokens")
    if ids is None:
        raise fields.error("tokens", "is required")
    fields.refuse_rest()
    return model, ids


def _read_call(
    fields: Fields, prompts: list[PromptInput], logprobs: int | None, default_max_tokens: int | None
) -> ApiRequest:
    lengths = {fields.take("max_tokens", int), fields.take("max_completion_tokens", int)} - {None}
    if len(lengths) > 1:
        raise fields.error("max_completion_tokens", "and max_tokens differ: give only one")
    min_tokens = fields.take("min_tokens", int, 0)
    request = GenerationRequest(
        prompts=prompts,
        n=fields.take("n", int, 1),
        model=fields.take("model", str, ""),
        max_tokens=next(iter(lengths), default_max_tokens and max(default_max_tokens, min_tokens)),
        clamp_max_tokens=not lengths,
        temperature=fields.take("temperature", float),
        top_p=fields.take("top_p", float),
        top_k=fields.take("top_k", int),
        min_p=fields.take("min_p", float),
        repetition_penalty=fields.take("repetition_penalty", float),
        presence_penalty=fields.take("presence_penalty", float, 0.0),
        frequency_penalty=fields.take("frequency_penalty", float, 0.0),
        logit_bias=_read_logit_bias(fields),
        min_tokens=min_tokens,
        seed=fields.take("seed", int),
        stop=_read_stop(fields),
        stop_token_ids=fields.take_ids("stop_token_ids") or (),
        ignore_eos=fields.take("ignore_eos", bool, False),
        logprobs=logprobs,
        echo=fields.take("echo", bool, False),
        json_format=_read_response_format(fields.take_any("response_format")),
        cache_salt=fields.take("cache_salt", str, ""),
        background=fields.take("service_tier", str) == "flex",
    )
    if fields.take("best_of", int, 1) not in (1, request.n):
        raise fields.error("best_of", "is not supported: leave it out or set it to n")
    options = Fields(fields.take("stream_options", dict, {}), "stream_options")
    include_usage = options.take("include_usage", bool, False)
    call = ApiRequest(
        request,
        stream=fields.take("stream", bool, False),
        include_usage=include_usage,
        continuous_usage=options.take("continuous_usage_stats", bool, False),
        return_token_ids=fields.take("return_token_ids", bool, False),
    )
    options.refuse_rest(frozenset({"include_obfuscation"}))
    fields.refuse_rest(_HARMLESS, _NEUTRAL)
    return call


def _read_prompts(fields: Fields) -> list[PromptInput]:
    value = fields.take_any("prompt")
    if value is None:
        raise fields.error("prompt", "is required")
    prompts = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    check_count("prompt", len(prompts), MAX_CHOICES)
    check_tokens_in_all("prompt", sum(len(prompt) for prompt in prompts if isinstance(prompt, list)))
    if all(isinstance(p, str) or (isinstance(p, list) and all_are(int, p)) for p in prompts):
        return cast(list[PromptInput], prompts)
    raise fields.error("prompt", "must be a string, an array of token ids, or an array of either")


def _read_stop(fields: Fields) -> list[str]:
    stop = fields.take_any("stop")
    if stop is None:
        return []
    if isinstance(stop, str):
        return [stop]
    if isinstance(stop, list):
        check_count("stop", len(stop), MAX_STOP_STRINGS)
        if all_are(str, stop):
            return stop
    raise fields.error("stop", "must be a string or an array of strings")


def _read_logit_bias(fields: Fields) -> dict[int, float]:
    biases = fields.take("logit_bias", dict, {})
    check_count("logit_bias", len(biases), MAX_LOGIT_BIASES)
    for key, bias in biases.items():
        if not (key.isascii() and key.isdigit() and len(key) <= 10) or type(bias) not in (int, float):
            raise fields.error("logit_bias", f"must map token ids to numbers, which {quoted(key)} does not")
    return {int(key): float(bias) for key, bias in biases.items()}


def _read_response_format(value: object) -> JsonFormat | None:
    if value is None:
        return None
    fields = Fields(value, "response_format")
    result: JsonFormat | None
    match fields.require("type", str):
        case "text":
            result = None
        case "json_object":
            result = JsonFormat()
        case "json_schema":
            inner = fields.require_object("json_schema")
            if not (schema := inner.take_json_text("schema")):
                raise inner.error("schema", "is required")
            result = JsonFormat(schema, inner.take("strict", bool, True))
            inner.refuse_rest(frozenset({"name", "description"}))
        case other:
            raise fields.error("type", f"must be text, json_object or json_schema, not {quoted(other)}")
    fields.refuse_rest()
    return result
