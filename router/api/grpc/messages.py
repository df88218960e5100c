"""`baton.v1` messages to and from the router's own types."""

from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from cluster.errors import InvalidRequest
from protos import inference_pb2 as pb
from router.inputs import validation
from router.inputs.conversation import (
    Conversation,
    ConversationMessage,
    FunctionCall,
    ToolChoice,
    ToolDefinition,
)
from router.inputs.request import GenerationRequest, JsonFormat, PromptInput, TextFormat
from router.inputs.validation import check_count
from router.outputs.answer import Finish
from router.outputs.choice import Delta
from router.outputs.generation import Generation
from router.outputs.tool_parser import ToolCallDelta, merge_call_deltas

_FINISH_REASONS = {
    Finish.STOP: pb.FINISH_REASON_STOP,
    Finish.LENGTH: pb.FINISH_REASON_LENGTH,
    Finish.TOOL_CALLS: pb.FINISH_REASON_TOOL_CALLS,
}
_TOOL_MODES = {
    pb.TOOL_MODE_UNSPECIFIED: ToolChoice.AUTO,
    pb.TOOL_MODE_AUTO: ToolChoice.AUTO,
    pb.TOOL_MODE_NONE: ToolChoice.NONE,
    pb.TOOL_MODE_REQUIRED: ToolChoice.REQUIRED,
}


def read_request(request: pb.GenerateRequest, deadline: float | None) -> GenerationRequest:
    """Long lists are counted first or not copied, because converting one would stall the event loop."""
    sampling = request.sampling
    refuse_unknown_fields(request, sampling)
    check_count("stop", len(sampling.stop), validation.MAX_STOP_STRINGS)
    if request.echo and request.HasField("logprobs") and request.HasField("prompt_logprobs"):
        complaint = "prompt_logprobs is already given by echo with logprobs: leave it out"
        raise InvalidRequest(complaint, "prompt_logprobs")
    return GenerationRequest(
        prompts=_read_prompts(request),
        n=sampling.n if sampling.HasField("n") else 1,
        model=request.model,
        max_tokens=optional(sampling, "max_tokens"),
        clamp_max_tokens=sampling.clamp_max_tokens,
        temperature=optional(sampling, "temperature"),
        top_p=optional(sampling, "top_p"),
        top_k=optional(sampling, "top_k"),
        min_p=optional(sampling, "min_p"),
        repetition_penalty=optional(sampling, "repetition_penalty"),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        logit_bias=sampling.logit_bias,
        min_tokens=sampling.min_tokens,
        seed=optional(sampling, "seed"),
        stop=tuple(sampling.stop),
        stop_token_ids=sampling.stop_token_ids,
        ignore_eos=sampling.ignore_eos,
        logprobs=optional(request, "logprobs"),
        echo=request.echo,
        json_format=_read_json_format(request),
        text_format=_read_text_format(request),
        prompt_logprobs=optional(request, "prompt_logprobs"),
        include_stop_str_in_output=sampling.include_stop_str_in_output,
        skip_special_tokens=optional(sampling, "skip_special_tokens") is not False,
        add_special_tokens=optional(request, "add_special_tokens"),
        truncate_prompt_tokens=optional(request, "truncate_prompt_tokens"),
        cache_salt=request.cache_salt,
        background=request.background or request.priority > 0,
        priority=request.priority,
        deadline=deadline,
    )


def read_chat(chat: pb.Chat) -> Conversation:
    check_count("messages", len(chat.messages), validation.MAX_MESSAGES)
    check_count("tool_calls", sum(len(m.tool_calls) for m in chat.messages), validation.MAX_TOOL_CALLS)
    check_count("tools", len(chat.tools), validation.MAX_TOOLS)
    refuse_unknown_fields(chat, *chat.messages, *chat.tools)
    if chat.tool_mode not in _TOOL_MODES:
        raise InvalidRequest(f"tool_mode {chat.tool_mode} is not supported", "tool_mode")
    name = optional(chat, "tool_name")
    return Conversation(
        [_read_message(message) for message in chat.messages],
        tools=[
            ToolDefinition(tool.name, tool.description, tool.parameters_json, tool.strict)
            for tool in chat.tools
        ],
        tool_choice=_TOOL_MODES[chat.tool_mode] if name is None else ToolChoice.REQUIRED,
        tool_name=name,
        parallel_tool_calls=optional(chat, "parallel_tool_calls") is not False,
        template_kwargs=chat.template_kwargs_json,
        reasoning_effort=chat.reasoning_effort or None,
        add_generation_prompt=optional(chat, "add_generation_prompt"),
        continue_final_message=chat.continue_final_message,
    )


def optional(message: Message, name: str) -> Any:  # noqa: ANN401
    return getattr(message, name) if message.HasField(name) else None


def refuse_unknown_fields(*messages: Message) -> None:
    """A client with newer stubs may send a field that this server would otherwise silently ignore."""
    for message in messages:
        if unknown := UnknownFieldSet(message):
            name = message.DESCRIPTOR.name
            raise InvalidRequest(f"field number {unknown[0].field_number} of {name} is not supported")


def _read_prompts(request: pb.GenerateRequest) -> list[PromptInput]:
    match request.WhichOneof("input"):
        case "prompt":
            return [request.prompt]
        case "token_ids":
            return [request.token_ids.ids]
        case "chat":
            return [read_chat(request.chat)]
        case "prompts":
            prompts = request.prompts.prompts
            check_count("prompts", len(prompts), validation.MAX_CHOICES)
            refuse_unknown_fields(request.prompts, *prompts)
            return [prompt.text or prompt.token_ids.ids for prompt in prompts]
    raise InvalidRequest("one of prompt, token_ids, chat and prompts is required", "input")


def _read_message(message: pb.ChatMessage) -> ConversationMessage:
    refuse_unknown_fields(*message.tool_calls)
    calls = [FunctionCall(call.id, call.name, call.arguments) for call in message.tool_calls]
    return ConversationMessage(
        message.role,
        message.content,
        message.name or None,
        calls,
        message.tool_call_id or None,
        message.reasoning,
    )


def _read_json_format(request: pb.GenerateRequest) -> JsonFormat | None:
    if request.HasField("json_schema"):
        return JsonFormat(request.json_schema, strict=not request.lenient_schema)
    return JsonFormat() if request.json_object else None


def _read_text_format(request: pb.GenerateRequest) -> TextFormat | None:
    match request.WhichOneof("response_format"):
        case "choice":
            refuse_unknown_fields(request.choice)
            check_count("choice", len(request.choice.texts), validation.MAX_TEXT_CHOICES)
            return TextFormat("choice", choices=list(request.choice.texts))
        case "regex":
            return TextFormat("regex", regex=request.regex)
        case "grammar":
            return TextFormat("grammar", grammar=request.grammar)
    return None


def streamed_response(
    delta: Delta, generation: Generation, token_bytes: Mapping[int, bytes]
) -> pb.GenerateResponse:
    response = pb.GenerateResponse(text=delta.text, token_ids=delta.token_ids)
    if delta.index:
        response.index = delta.index
    if delta.reasoning:
        response.reasoning = delta.reasoning
    if delta.logprobs or delta.prompt_logprobs:
        _add_logprobs(response, delta, token_bytes)
    if delta.calls:
        _add_calls(response, delta.calls)
    if delta.finish:
        response.finish_reason = _FINISH_REASONS[delta.finish]
        _add_final_stats(response, delta, generation)
    return response


async def whole_response(generation: Generation, token_bytes: Mapping[int, bytes]) -> pb.GenerateResponse:
    first = pb.GenerateResponse()
    responses = [first, *(first.other_choices.add(index=i) for i in range(1, generation.choice_count))]
    texts: list[list[str]] = [[] for _ in responses]
    thoughts: list[list[str]] = [[] for _ in responses]
    call_deltas: list[list[ToolCallDelta]] = [[] for _ in responses]
    async for delta in generation:
        response = responses[delta.index]
        texts[delta.index].append(delta.text)
        thoughts[delta.index].append(delta.reasoning)
        call_deltas[delta.index] += delta.calls
        response.token_ids.extend(delta.token_ids)
        if delta.logprobs or delta.prompt_logprobs:
            _add_logprobs(response, delta, token_bytes)
        if delta.finish:
            response.finish_reason = _FINISH_REASONS[delta.finish]
            response.text = "".join(texts[delta.index])
            response.reasoning = "".join(thoughts[delta.index])
            _add_calls(response, merge_call_deltas(call_deltas[delta.index]))
            _add_final_stats(first, delta, generation)
    return first


def _add_logprobs(response: pb.GenerateResponse, delta: Delta, token_bytes: Mapping[int, bytes]) -> None:
    entries = response.prompt_logprobs if delta.is_echo else response.logprobs
    for token_id, _, logprobs in delta.logprobs or delta.prompt_logprobs:
        entry = entries.add(token_id=token_id, token=token_bytes[token_id])
        if logprobs:
            entry.logprob = logprobs.logprob
            for other, logprob in zip(logprobs.top_ids, logprobs.top_logprobs, strict=True):
                entry.top.add(token_id=other, token=token_bytes[other], logprob=logprob)


def _add_calls(response: pb.GenerateResponse, call_deltas: Iterable[ToolCallDelta]) -> None:
    for call in call_deltas:
        response.tool_calls.add(index=call.index, id=call.id, name=call.name, arguments=call.arguments)


def _add_final_stats(response: pb.GenerateResponse, delta: Delta, generation: Generation) -> None:
    if stats := generation.final_stats(delta):
        response.usage.CopyFrom(stats.usage)
        response.timings.CopyFrom(stats.timings)
        response.request_id = generation.id
