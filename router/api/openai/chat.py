"""Reading a conversation: its messages, its tools and its template's variables."""

from cluster.errors import InvalidRequest
from router.api.openai.fields import Fields
from router.inputs.conversation import (
    Conversation,
    ConversationMessage,
    FunctionCall,
    ToolChoice,
    ToolDefinition,
)
from router.inputs.validation import MAX_MESSAGES, MAX_TOOL_CALLS, MAX_TOOLS, check_count, quoted

MAX_CONTENT_PARTS = 16384  # in all of a request's messages together


def read_conversation(fields: Fields, messages: list) -> Conversation:
    check_count("messages", len(messages), MAX_MESSAGES)  # before converting a million
    _check_total(messages, "content", MAX_CONTENT_PARTS, "content parts")
    _check_total(messages, "tool_calls", MAX_TOOL_CALLS, "tool calls")
    mode, name = _read_tool_choice(fields)
    return Conversation(
        [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)],
        tools=[_read_tool(tool) for tool in fields.take_objects("tools", MAX_TOOLS)],
        tool_choice=mode,
        tool_name=name,
        parallel_tool_calls=fields.take("parallel_tool_calls", bool, True),
        template_kwargs=fields.take_json_text("chat_template_kwargs"),
    )


def _check_total(messages: list, key: str, limit: int, what: str) -> None:
    values = (message.get(key) for message in messages if isinstance(message, dict))
    if sum(len(value) for value in values if isinstance(value, list)) > limit:
        raise InvalidRequest(f"messages has more than {limit} {what}", "messages")


def _read_message(value: object, path: str) -> ConversationMessage:
    fields = Fields(value, path)
    role, name, content = fields.require("role", str), fields.take("name", str), fields.take_any("content")
    calls = [_read_call(call) for call in fields.take_objects("tool_calls", MAX_TOOL_CALLS)]
    call_id = fields.take("tool_call_id", str)
    # Clients send an earlier answer back with the fields that their SDK gave it.
    fields.refuse_rest(frozenset({"annotations", "parsed"}))
    if isinstance(content, list):
        content = "".join(_read_part(part, f"{path}.content[{index}]") for index, part in enumerate(content))
    elif content is None and calls:
        content = ""
    if not isinstance(content, str):
        raise fields.error("content", "must be a string or an array of text parts")
    return ConversationMessage(role, content, name, calls, call_id)


def _read_part(value: object, path: str) -> str:
    fields = Fields(value, path)
    if (kind := fields.require("type", str)) != "text":
        raise fields.error("type", f"is {quoted(kind)}, and only text is supported")
    text = fields.require("text", str)
    fields.refuse_rest(frozenset({"cache_control", "id", "index"}))
    return text


def _read_call(fields: Fields) -> FunctionCall:
    function = _function_of(fields)
    call = FunctionCall(
        fields.take("id", str, ""), function.require("name", str), function.take("arguments", str, "")
    )
    fields.refuse_rest(frozenset({"index"}))
    function.refuse_rest(frozenset({"parsed_arguments"}))
    return call


def _read_tool(fields: Fields) -> ToolDefinition:
    function = _function_of(fields)
    tool = ToolDefinition(
        function.require("name", str),
        function.take("description", str, ""),
        function.take_json_text("parameters"),
        function.take("strict", bool, False),
    )
    fields.refuse_rest(frozenset({"cache_control"}))
    function.refuse_rest()
    return tool


def _read_tool_choice(fields: Fields) -> tuple[ToolChoice, str | None]:
    choice = fields.take_any("tool_choice")
    if choice is None:
        return ToolChoice.AUTO, None
    if isinstance(choice, str) and choice in list(ToolChoice):
        return ToolChoice(choice), None
    if not isinstance(choice, dict):
        raise fields.error(
            "tool_choice", 'must be "none", "auto", "required" or an object that names a function'
        )
    function = _function_of(outer := Fields(choice, "tool_choice"))
    name = function.require("name", str)
    outer.refuse_rest()
    function.refuse_rest()
    return ToolChoice.REQUIRED, name


def _function_of(fields: Fields) -> Fields:
    if (kind := fields.take("type", str, "function")) != "function":
        raise fields.error("type", f"is {quoted(kind)}, and only function is supported")
    return fields.require_object("function")
