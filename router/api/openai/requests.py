"""The body of each POST endpoint, and its translation into the router's own request.

These models check types. `router.inputs.validation` checks values, for every API alike.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainValidator

from cluster.errors import InvalidRequest
from router.api.json_model import (
    Array,
    Ignored,
    JsonModel,
    ObjectText,
    TokenIdArray,
    at_most,
    load_json,
    must_be,
    unsupported,
)
from router.api.openai.chat import ConversationFields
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


@dataclass(frozen=True, slots=True)
class ApiRequest:
    """A request for the service, and how the client wants its answer written."""

    request: GenerationRequest
    stream: bool
    include_usage: bool
    continuous_usage: bool
    return_token_ids: bool


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompt_list(value: object) -> list:
    """Wraps a lone prompt in a list, and bounds the list before any token id is checked."""
    prompts = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    check_count("prompt", len(prompts), MAX_CHOICES)
    check_tokens_in_all("prompt", sum(len(prompt) for prompt in prompts if isinstance(prompt, list)))
    return prompts


def _read_logit_bias(biases: object) -> dict[int, float]:
    """JSON keys are strings, so each token id arrives as digits."""
    if not isinstance(biases, dict):
        raise ValueError("must be an object")
    for key, bias in biases.items():
        if not (key.isascii() and key.isdigit() and len(key) <= 10) or type(bias) not in (int, float):
            raise ValueError(f"must map token ids to numbers, which {quoted(key)} does not")
    return {int(key): float(bias) for key, bias in biases.items()}


StopStrings = Annotated[
    Array[str],
    must_be("a string or an array of strings"),
    BeforeValidator(_as_list),
    at_most(MAX_STOP_STRINGS),
]
PromptList = Annotated[
    Array[str | Array[int]],
    must_be("a string, an array of token ids, or an array of either"),
    BeforeValidator(_as_prompt_list),
]
LogitBias = Annotated[dict[int, float], PlainValidator(_read_logit_bias), at_most(MAX_LOGIT_BIASES)]


class StreamOptionsParam(JsonModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Ignored = None


class JsonSchemaParam(JsonModel):
    schema_text: ObjectText = Field(alias="schema")  # `schema` is a method of pydantic's models
    strict: bool = True
    name: Ignored = None
    description: Ignored = None


class ResponseFormatParam(JsonModel):
    type: str
    json_schema: JsonSchemaParam | None = None

    def to_json_format(self) -> JsonFormat | None:
        match self.type, self.json_schema:
            case "text", None:
                return None
            case "json_object", None:
                return JsonFormat()
            case "json_schema", JsonSchemaParam() as given:
                return JsonFormat(given.schema_text, given.strict)
            case "json_schema", None:
                raise _refusal("response_format.json_schema", "is required")
            case "text" | "json_object", _:
                raise _refusal("response_format.json_schema", "is not supported: leave it out")
        complaint = f"must be text, json_object or json_schema, not {quoted(self.type)}"
        raise _refusal("response_format.type", complaint)


class PassThroughFields(JsonModel):
    """Each of these is copied to the `GenerationRequest` field of the same name, which holds its default."""

    model: str | None = None
    n: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: LogitBias | None = None
    seed: int | None = None
    stop: StopStrings | None = None
    stop_token_ids: TokenIdArray | None = None
    ignore_eos: bool | None = None
    echo: bool | None = None
    cache_salt: str | None = None


_PASSED_THROUGH = frozenset(PassThroughFields.model_fields)


class GenerationBody(PassThroughFields):
    """The other fields that completions and chat completions share."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    response_format: ResponseFormatParam | None = None
    service_tier: str | None = None
    best_of: int = 1
    stream: bool = False
    stream_options: StreamOptionsParam | None = None
    return_token_ids: bool = False

    user: Ignored = None
    metadata: Ignored = None
    store: Ignored = None
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_retention: Ignored = None
    prediction: Ignored = None

    suffix: Annotated[object, unsupported("")] = None
    functions: Annotated[object, unsupported([])] = None
    function_call: Annotated[object, unsupported("none", "auto")] = None
    modalities: Annotated[object, unsupported(["text"])] = None
    skip_special_tokens: Annotated[object, unsupported(True)] = None

    def _to_request(
        self, prompts: list[PromptInput], logprobs: int | None, default_max_tokens: int | None
    ) -> ApiRequest:
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise _refusal("max_completion_tokens", "and max_tokens differ: give only one")
        request = GenerationRequest(
            prompts=prompts,
            max_tokens=next(iter(lengths), default_max_tokens),
            clamp_max_tokens=not lengths,
            logprobs=logprobs,
            json_format=self.response_format.to_json_format() if self.response_format else None,
            background=self.service_tier == "flex",
            **{name: getattr(self, name) for name in self.model_fields_set & _PASSED_THROUGH},
        )
        if self.best_of not in (1, request.n):
            raise _refusal("best_of", "is not supported: leave it out or set it to n")
        options = self.stream_options or _NO_STREAM_OPTIONS
        return ApiRequest(
            request,
            stream=self.stream,
            include_usage=options.include_usage,
            continuous_usage=options.continuous_usage_stats,
            return_token_ids=self.return_token_ids,
        )


_NO_STREAM_OPTIONS = StreamOptionsParam()


class CompletionBody(GenerationBody):
    prompt: PromptList
    # Some clients send the chat endpoint's `false` here.
    logprobs: Annotated[int | None, BeforeValidator(lambda value: None if value is False else value)] = None

    parallel_tool_calls: Ignored = None
    top_logprobs: Annotated[object, unsupported(0)] = None
    tools: Annotated[object, unsupported([])] = None
    tool_choice: Annotated[object, unsupported("none", "auto")] = None
    chat_template_kwargs: Annotated[object, unsupported({})] = None

    def to_request(self) -> ApiRequest:
        default_max_tokens = max(DEFAULT_COMPLETION_TOKENS, self.min_tokens or 0)
        return self._to_request([*self.prompt], self.logprobs, default_max_tokens)


class ChatCompletionBody(GenerationBody, ConversationFields):
    logprobs: bool = False
    top_logprobs: int = 0

    def to_request(self) -> ApiRequest:
        if self.top_logprobs and not self.logprobs:
            raise _refusal("top_logprobs", "needs logprobs to be true")
        return self._to_request([self.to_conversation()], self.top_logprobs if self.logprobs else None, None)


class TokenizeBody(JsonModel):
    model: str = ""
    add_special_tokens: bool | None = None
    add_generation_prompt: Annotated[object, unsupported(True)] = None
    return_token_strs: Annotated[object, unsupported(False)] = None


class TokenizeTextBody(TokenizeBody):
    prompt: str


class TokenizeChatBody(TokenizeBody, ConversationFields):
    pass


class DetokenizeBody(JsonModel):
    model: str = ""
    tokens: TokenIdArray


def read_completion(body: bytes) -> ApiRequest:
    return CompletionBody.parse(load_json(body)).to_request()


def read_chat(body: bytes) -> ApiRequest:
    return ChatCompletionBody.parse(load_json(body)).to_request()


def read_tokenize(body: bytes) -> tuple[str, str | Conversation, bool | None]:
    """Returns the model, the text or conversation, and whether to add special tokens."""
    value = load_json(body)
    if isinstance(value, dict) and value.get("messages") is not None:
        chat = TokenizeChatBody.parse(value)
        return chat.model, chat.to_conversation(), chat.add_special_tokens
    text = TokenizeTextBody.parse(value)
    return text.model, text.prompt, text.add_special_tokens


def read_detokenize(body: bytes) -> tuple[str, list[int]]:
    """Returns the model and the token ids."""
    parsed = DetokenizeBody.parse(load_json(body))
    return parsed.model, parsed.tokens


def _refusal(field: str, complaint: str) -> InvalidRequest:
    return InvalidRequest(f"{field} {complaint}", field)
