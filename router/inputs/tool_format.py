"""A model's tool-call format, which is detected by rendering a sample call with its chat template."""

import json
import re
from dataclasses import dataclass, replace
from itertools import groupby

from cluster.errors import InvalidRequest
from router.inputs.conversation import (
    Conversation,
    ConversationMessage,
    FunctionCall,
    ToolChoice,
    ToolDefinition,
)
from router.inputs.template import ChatTemplate, arguments_of, tool_values

OPEN_TAG, CLOSE_TAG = "<tool_call>", "</tool_call>"


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    tagged: bool  # each call stands between tags; otherwise a call is the whole answer
    arguments_key: str
    several: bool  # whether a grammar lets an answer have more than one call


QWEN = ToolCallFormat(tagged=True, arguments_key="arguments", several=True)
LLAMA = ToolCallFormat(tagged=False, arguments_key="parameters", several=False)
# The format for a model that learns of tools only from instructions in its prompt. It may make just one call,
# because such a model would otherwise keep calling until max_tokens.
PROMPTED = replace(QWEN, several=False)

_SAMPLE = Conversation(
    [
        ConversationMessage("user", "question"),
        ConversationMessage("assistant", "", tool_calls=[FunctionCall("call12345", "called", '{"x": 1}')]),
        ConversationMessage("tool", "result", tool_call_id="call12345"),
    ],
    tools=[ToolDefinition("offered_function", "Does nothing.")],
)
_SAMPLE_CALLS = {
    QWEN: re.compile(OPEN_TAG + r'\s*\{"name": ?"called", ?"arguments": ?\{'),
    LLAMA: re.compile(r'\{"name": ?"called", ?"parameters": ?\{'),
}


class ToolTemplate:
    """Renders a chat that involves tools.

    A template that ignores tools, or writes calls in an unknown way, never sees them: the tools,
    calls and results become plain messages, in Qwen's format.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._native = _native_format(template)
        self.tool_format = self._native or PROMPTED

    def render(self, chat: Conversation) -> str:
        if self._native is LLAMA:
            chat = _with_one_call_a_message(chat)
        return self._template.render(chat if self._native else _as_plain_messages(chat))


def _native_format(template: ChatTemplate) -> ToolCallFormat | None:
    try:
        text = template.render(_SAMPLE)
    except InvalidRequest:
        return None
    if "offered_function" not in text:
        return None
    return next((tool_format for tool_format, call in _SAMPLE_CALLS.items() if call.search(text)), None)


def _with_one_call_a_message(chat: Conversation) -> Conversation:
    """Splits up messages with several calls, which Llama's template refuses."""
    messages: list[ConversationMessage] = []
    for message in chat.messages:
        messages += [replace(message, content="", tool_calls=[call]) for call in message.tool_calls[:-1]]
        messages.append(replace(message, tool_calls=message.tool_calls[-1:]))
    return replace(chat, messages=messages)


def _as_plain_messages(chat: Conversation) -> Conversation:
    messages: list[ConversationMessage] = []
    for are_results, run in groupby(chat.messages, lambda message: message.role == "tool"):
        if are_results:  # Consecutive results share a turn, since some templates need alternating roles.
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            messages.append(ConversationMessage("user", "\n".join(results)))
        else:
            messages += map(_with_calls_as_text, run)
    if chat.offered_tools:  # Some templates refuse a system message, so prefix the first message.
        messages[0] = replace(messages[0], content=f"{_instructions(chat)}\n\n{messages[0].content}")
    return Conversation(messages, template_kwargs=chat.template_kwargs)


def _with_calls_as_text(message: ConversationMessage) -> ConversationMessage:
    calls = (_tagged(_dumps({"name": c.name, "arguments": arguments_of(c)})) for c in message.tool_calls)
    return ConversationMessage(message.role, "\n".join(filter(None, [message.content, *calls])), message.name)


def _instructions(chat: Conversation) -> str:
    functions = "\n".join(_dumps(tool["function"]) for tool in tool_values(chat.tools))
    example = _tagged('{"name": FUNCTION_NAME, "arguments": JSON_OBJECT}')
    otherwise = "\nIf no function helps, answer in words." if chat.tool_choice is ToolChoice.AUTO else ""
    return f"You can call these functions:\n{functions}\nTo call one, write:\n{example}{otherwise}"


def _tagged(call: str) -> str:
    return f"{OPEN_TAG}\n{call}\n{CLOSE_TAG}"


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
