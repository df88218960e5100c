"""The body of each POST endpoint, and its translation into the router's own request.

These models check types. `router.inputs.validation` checks values, for every API alike.
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, PlainValidator

from cluster.errors import InvalidRequest
from router.api.json_model import (
    Array,
    Ignored,
    JsonModel,
    TokenIdArray,
    at_most,
    load_json,
    must_be,
    unsupported,
)
from router.api.openai.chat import ConversationFields
from router.api.openai.formats import AnswerFormatFields
from router.api.openai.tools import CallShape
from router.inputs.conversation import Conversation
from router.inputs.request import GenerationRequest, JsonFormat, PromptInput, TextFormat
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
    include_reasoning: bool
    call_shape: CallShape


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def as_prompt_list(value: object, field: str = "prompt", most: int = MAX_CHOICES) -> list:
    """Wraps a lone prompt in a list, and bounds the list before any token id is checked."""
    prompts = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    check_count(field, len(prompts), most)
    check_tokens_in_all(field, sum(len(prompt) for prompt in prompts if isinstance(prompt, list)))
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
    BeforeValidator(as_prompt_list),
]
LogitBias = Annotated[dict[int, float], PlainValidator(_read_logit_bias), at_most(MAX_LOGIT_BIASES)]


class StreamOptionsParam(JsonModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Ignored = None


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
    prompt_logprobs: int | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None


_PASSED_THROUGH = frozenset(PassThroughFields.model_fields)


class GenerationBody(AnswerFormatFields, PassThroughFields):
    """The other fields that completions and chat completions share."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    service_tier: str | None = None
    priority: int = 0  # As in vLLM, a higher number is served later.
    best_of: int = 1
    stream: bool = False
    stream_options: StreamOptionsParam | None = None
    return_token_ids: bool = False
    include_reasoning: bool = True

    user: Ignored = None
    metadata: Ignored = None
    store: Ignored = None
    safety_identifier: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_retention: Ignored = None
    prompt_cache_options: Ignored = None
    cache_control: Ignored = None
    prediction: Ignored = None
    request_id: Ignored = None
    verbosity: Ignored = None  # It is a hint, which only OpenAI's own models read.

    suffix: Annotated[object, unsupported("")] = None
    modalities: Annotated[object, unsupported(["text"])] = None
    use_beam_search: Annotated[object, unsupported(False)] = None
    early_stopping: Annotated[object, unsupported(False)] = None
    length_penalty: Annotated[object, unsupported(1)] = None
    bad_words: Annotated[object, unsupported([])] = None
    logits_processors: Annotated[object, unsupported([])] = None
    documents: Annotated[object, unsupported([])] = None
    spaces_between_special_tokens: Annotated[object, unsupported(True)] = None
    return_tokens_as_token_ids: Annotated[object, unsupported(False)] = None
    mm_processor_kwargs: Annotated[object, unsupported({})] = None
    vllm_xargs: Annotated[object, unsupported({})] = None

    def _to_request(
        self,
        prompts: list[PromptInput],
        logprobs: int | None,
        default_max_tokens: int | None,
        call_shape: CallShape,
    ) -> ApiRequest:
        lengths = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(lengths) > 1:
            raise _refusal("max_completion_tokens", "and max_tokens differ: give only one")
        answer_format = self.answer_format()
        request = GenerationRequest(
            prompts=prompts,
            max_tokens=next(iter(lengths), default_max_tokens),
            clamp_max_tokens=not lengths,
            logprobs=logprobs,
            json_format=answer_format if isinstance(answer_format, JsonFormat) else None,
            text_format=answer_format if isinstance(answer_format, TextFormat) else None,
            background=self.service_tier == "flex" or self.priority > 0,
            priority=self.priority,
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
            include_reasoning=self.include_reasoning,
            call_shape=call_shape,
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
    functions: Annotated[object, unsupported([])] = None
    function_call: Annotated[object, unsupported("none", "auto")] = None
    chat_template_kwargs: Annotated[object, unsupported({})] = None

    def to_request(self) -> ApiRequest:
        default_max_tokens = max(DEFAULT_COMPLETION_TOKENS, self.min_tokens or 0)
        return self._to_request([*self.prompt], self.logprobs, default_max_tokens, CallShape())


class ChatCompletionBody(GenerationBody, ConversationFields):
    logprobs: bool = False
    top_logprobs: int = 0

    def to_request(self) -> ApiRequest:
        if self.top_logprobs and not self.logprobs:
            raise _refusal("top_logprobs", "needs logprobs to be true")
        logprobs = self.top_logprobs if self.logprobs else None
        return self._to_request([self.to_conversation()], logprobs, None, self.call_shape())


class TokenizeBody(JsonModel):
    model: str = ""
    add_special_tokens: bool | None = None
    return_token_strs: Annotated[object, unsupported(False)] = None


class TokenizeTextBody(TokenizeBody):
    prompt: str
    add_generation_prompt: Ignored = None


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
