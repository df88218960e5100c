"""The fields of a body that make up a conversation: messages, tools and the chat template's variables."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter, ValidationInfo

from router.api.json_model import Array, Ignored, JsonModel, ObjectText, at_most, must_be, only
from router.inputs.conversation import (
    Conversation,
    ConversationMessage,
    FunctionCall,
    ToolChoice,
    ToolDefinition,
)
from router.inputs.validation import MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS

MAX_CONTENT_PARTS = 16384  # in all of a request's messages together

FunctionType = Annotated[str, only("function")]


class TextPartParam(JsonModel):
    type: Annotated[str, only("text")]
    text: str
    cache_control: Ignored = None
    id: Ignored = None
    index: Ignored = None


class FunctionCallParam(JsonModel):
    name: str
    arguments: str = ""
    parsed_arguments: Ignored = None


class ToolCallParam(JsonModel):
    type: FunctionType = "function"
    function: FunctionCallParam
    id: str = ""
    index: Ignored = None


_TEXT_PARTS = TypeAdapter(Array[TextPartParam])


def _content_as_text(content: object, info: ValidationInfo) -> object:
    """Joins text parts. Only a message that has tool calls may lack content."""
    if isinstance(content, list):
        return "".join(part.text for part in _TEXT_PARTS.validate_python(content))
    return "" if content is None and info.data.get("tool_calls") else content


class MessageParam(JsonModel):
    role: str
    name: str | None = None
    tool_calls: Array[ToolCallParam] | None = None
    tool_call_id: str | None = None
    content: Annotated[
        str,
        must_be("a string or an array of text parts"),
        BeforeValidator(_content_as_text),
        Field(default=None, validate_default=True),
    ]
    # Clients send an earlier answer back with the fields that their SDK added to it.
    annotations: Ignored = None
    parsed: Ignored = None

    def to_message(self) -> ConversationMessage:
        calls = [FunctionCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls or ()]
        return ConversationMessage(self.role, self.content, self.name, calls, self.tool_call_id)


class FunctionParam(JsonModel):
    name: str
    description: str = ""
    parameters: ObjectText = ""
    strict: bool = False


class ToolParam(JsonModel):
    type: FunctionType = "function"
    function: FunctionParam
    cache_control: Ignored = None


class FunctionNameParam(JsonModel):
    name: str


class NamedToolChoiceParam(JsonModel):
    type: FunctionType = "function"
    function: FunctionNameParam


def _read_tool_choice(choice: object) -> ToolChoice | NamedToolChoiceParam:
    if isinstance(choice, dict):
        return NamedToolChoiceParam.model_validate(choice)
    if choice in list(ToolChoice):
        return ToolChoice(str(choice))
    raise ValueError('must be "none", "auto", "required" or an object that names a function')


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
    tool_choice: Annotated[ToolChoice | NamedToolChoiceParam, PlainValidator(_read_tool_choice)] = (
        ToolChoice.AUTO
    )
    parallel_tool_calls: bool = True
    chat_template_kwargs: ObjectText = ""

    def to_conversation(self) -> Conversation:
        if isinstance(self.tool_choice, NamedToolChoiceParam):
            choice, name = ToolChoice.REQUIRED, self.tool_choice.function.name
        else:
            choice, name = self.tool_choice, None
        functions = (tool.function for tool in self.tools or ())
        return Conversation(
            [message.to_message() for message in self.messages],
            tools=[ToolDefinition(f.name, f.description, f.parameters, f.strict) for f in functions],
            tool_choice=choice,
            tool_name=name,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
        )
