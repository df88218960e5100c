"""The fields of a body that make up a conversation: messages, tools and the chat template's variables."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, ValidationInfo

from cluster.errors import InvalidRequest
from router.api.json_model import Array, Ignored, JsonModel, ObjectText, at_most, must_be, only, unsupported
from router.api.openai.tools import (
    CallShape,
    ChosenTools,
    FunctionCallParam,
    FunctionParam,
    ToolCallParam,
    ToolParam,
    read_function_call,
    read_tool_choice,
)
from router.inputs.conversation import Conversation, ConversationMessage, FunctionCall, ToolChoice
from router.inputs.validation import MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS

MAX_CONTENT_PARTS = 16384  # in all of a request's messages together


class TextPartParam(JsonModel):
    type: Annotated[str, only("text")]
    text: str
    annotations: Ignored = None
    cache_control: Ignored = None
    prompt_cache_breakpoint: Ignored = None
    id: Ignored = None
    index: Ignored = None


def _as_text_part(part: object) -> object:
    """Refuses a part of another type by its type alone, not by each of its fields."""
    match part:
        case {"type": "refusal", "refusal": text}:
            return {"type": "text", "text": text}
        case {"type": kind} if kind != "text":
            return {"type": kind, "text": ""}
    return part


_TEXT_PARTS = TypeAdapter(Array[Annotated[TextPartParam, BeforeValidator(_as_text_part)]])


def _content_as_text(content: object, info: ValidationInfo) -> object:
    """Joins text parts. An assistant's message and a tool's result may lack content."""
    if isinstance(content, list):
        return "".join(part.text for part in _TEXT_PARTS.validate_python(content))
    return "" if content is None and info.data.get("role") in ("assistant", "tool", "function") else content


class MessageParam(JsonModel):
    role: str
    name: str | None = None
    tool_calls: Array[ToolCallParam] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCallParam | None = None
    content: Annotated[
        str,
        must_be("a string or an array of text parts"),
        BeforeValidator(_content_as_text),
        Field(default=None, validate_default=True),
    ]
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    cache_control: Ignored = None
    # Clients send an earlier answer back with the fields that their SDK, or another server, added to it.
    annotations: Ignored = None
    parsed: Ignored = None
    id: Ignored = None
    provider_specific_fields: Ignored = None
    reasoning_details: Ignored = None
    thinking_blocks: Ignored = None
    images: Annotated[object, unsupported([])] = None

    def to_message(self) -> ConversationMessage:
        role, call_id = ("tool", self.name) if self.role == "function" else (self.role, self.tool_call_id)
        calls = [call.to_call() for call in self.tool_calls or ()]
        if called := self.function_call:  # It has no id, and its result gives the function's name.
            calls.append(FunctionCall(called.name, called.name, called.arguments))
        reasoning = self.reasoning or self.reasoning_content
        return ConversationMessage(role, self.content or self.refusal, self.name, calls, call_id, reasoning)


def _check_nested_counts(messages: object) -> object:
    """Bounds the content parts and tool calls of all messages together, before any is converted."""
    if not isinstance(messages, list):
        return messages
    for key, limit, what in (
        ("content", MAX_CONTENT_PARTS, "content parts"),
        ("tool_calls", MAX_TOOL_CALLS, "tool calls"),
    ):
        values = (message.get(key) for message in messages if isinstance(message, dict))
        if sum(len(value) for value in values if isinstance(value, list)) > limit:
            raise ValueError(f"has more than {limit} {what}")
    return messages


class ConversationFields(JsonModel):
    # pydantic runs the last `BeforeValidator` first, so the messages are counted before they are searched.
    messages: Annotated[Array[MessageParam], BeforeValidator(_check_nested_counts), at_most(MAX_MESSAGES)]
    tools: Annotated[Array[ToolParam], at_most(MAX_TOOLS)] | None = None
    tool_choice: Annotated[ChosenTools | None, PlainValidator(read_tool_choice)] = None
    functions: Annotated[Array[FunctionParam], at_most(MAX_TOOLS)] | None = None
    function_call: Annotated[ChosenTools | None, PlainValidator(read_function_call)] = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: ObjectText = ""
    reasoning_effort: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def to_conversation(self) -> Conversation:
        if self.functions and self.tools:
            raise InvalidRequest("functions and tools are both given: put them all in tools", "functions")
        tools = [*(getattr(tool, tool.type) for tool in self.tools or ()), *(self.functions or ())]
        chosen = self.tool_choice or self.function_call or ChosenTools(ToolChoice.AUTO)
        return Conversation(
            [message.to_message() for message in self.messages],
            tools=chosen.among([tool.to_tool() for tool in tools]),
            tool_choice=chosen.mode,
            tool_name=chosen.name,
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def call_shape(self) -> CallShape:
        custom = frozenset(tool.custom.name for tool in self.tools or () if tool.custom)
        return CallShape(custom, as_function_call=bool(self.functions))
