"""Chat templates, rendered with the same Jinja settings and functions as in transformers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from cluster.errors import InvalidRequest, SetupError
from router.inputs.client_json import read_object
from router.inputs.conversation import Conversation, ConversationMessage, FunctionCall, ToolDefinition

MAX_REASON_CHARS = 300


class CallStyle(NamedTuple):
    """How a template takes an earlier message's calls, where it differs from transformers' convention."""

    text_arguments: bool = False  # as JSON text, not as an object
    null_content: bool = False  # only if the message has no content


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(special_tokens, raise_exception=_refuse, strftime_now=_format_now)
        # A model's template is untrusted, so it gets wrapper functions rather than the classes.
        environment.globals["dict"] = lambda *items, **named: dict(*items, **named)
        environment.globals["namespace"] = lambda *items, **named: _DataNamespace(*items, **named)
        try:
            self._template = environment.from_string(source)
        except TemplateError as error:
            raise SetupError(f"the chat template does not compile: {error}") from None

    def render(self, chat: Conversation, style: CallStyle = CallStyle()) -> str:  # noqa: B008
        """Returns the prompt for the assistant's next turn."""
        variables = {
            "documents": None,
            **_thinking_variables(chat),
            **read_kwargs(chat.template_kwargs),
            "add_generation_prompt": chat.add_generation_prompt is not False,
            "messages": [_message_value(message, style) for message in chat.messages],
            "tools": tool_values(chat.offered_tools) or None,
        }
        try:
            return self._template.render(variables)
        except Exception as error:  # The client's values can make a template raise any exception.
            reason = str(error)[:MAX_REASON_CHARS]
            raise InvalidRequest(
                f"the model's chat template refuses messages: {reason}", "messages"
            ) from None


def read_template(path: str) -> str:
    """Reads a --chat-template file, and checks that it compiles."""
    try:
        source = Path(path).read_text("utf-8")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"cannot read --chat-template {path}: {error}") from None
    if not source.strip():
        raise SetupError(f"--chat-template {path} is empty")
    ChatTemplate(source, {})
    return source


def tool_values(tools: Sequence[ToolDefinition]) -> list[dict[str, object]]:
    """Returns the tools in OpenAI's shape, which templates expect."""
    return [
        {
            "type": "function",
            "function": {
                "name": tool.name,
                "description": tool.description,
                "parameters": parameters_of(tool),
            },
        }
        for tool in tools
    ]


def parameters_of(tool: ToolDefinition) -> dict:
    return read_object(
        tool.parameters or '{"type":"object","properties":{}}', f"tools.{tool.name}.parameters"
    )


def arguments_of(call: FunctionCall) -> object:
    """Parses a call's arguments, since templates expect an object. Malformed ones stay as text."""
    try:
        return read_object(call.arguments or "{}", "arguments")
    except InvalidRequest:
        return call.arguments


def read_kwargs(text: str) -> dict:
    kwargs = read_object(text, "chat_template_kwargs") if text else {}
    for name in ("messages", "tools"):
        if name in kwargs:
            raise InvalidRequest(f"chat_template_kwargs must not set {name}", "chat_template_kwargs")
    return kwargs


def _thinking_variables(chat: Conversation) -> dict[str, object]:
    """Families name the switch differently, and a template ignores the names that it does not know."""
    variables: dict[str, object] = {}
    thinking = chat.thinking
    if effort := chat.reasoning_effort:
        variables["reasoning_effort"] = effort
        thinking = effort != "none" if thinking is None else thinking
    if thinking is not None:
        variables["enable_thinking"] = variables["thinking"] = thinking
    return variables


def _message_value(message: ConversationMessage, style: CallStyle) -> dict[str, object]:
    # Few templates know OpenAI's newer word for the system role.
    role = "system" if message.role == "developer" else message.role
    value: dict[str, object] = {"role": role, "content": message.content}
    if message.name is not None:
        value["name"] = message.name
    if message.tool_call_id is not None:
        value["tool_call_id"] = message.tool_call_id
    if message.reasoning:
        value["reasoning"] = value["reasoning_content"] = value["thinking"] = message.reasoning
    if message.tool_calls:
        value["content"] = None if style.null_content else message.content
        value["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": call.arguments if style.text_arguments else arguments_of(call),
                },
            }
            for call in message.tool_calls
        ]
    return value


class _Sandbox(ImmutableSandboxedEnvironment):
    """Lets a template keep a list, as Kimi's does. Every list that it can reach was made for one render."""

    def is_safe_attribute(self, obj: object, attr: str, value: object) -> bool:
        return (type(obj) is list and attr in ("append", "pop")) or super().is_safe_attribute(
            obj, attr, value
        )


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in the output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _DataNamespace(Namespace):
    """Hides special attributes: library code would call a template's `__html__` outside the sandbox."""

    def __getattribute__(self, name: str) -> object:
        if name.startswith("__") and name != "__class__":
            raise AttributeError(name)
        return super().__getattribute__(name)


def _to_json(value: object, ensure_ascii: bool = False, **layout: Any) -> str:  # noqa: ANN401
    """Replaces Jinja's `tojson`, which escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
