"""Showing tools and earlier calls to a model, in the format that its chat template is found to use."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby, product

from cluster.errors import InvalidRequest
from router.inputs.call_formats import FORMATS, GRANITE, HARMONY, PROMPTED, CallFormat
from router.inputs.conversation import (
    Conversation,
    ConversationMessage,
    FunctionCall,
    ToolChoice,
    ToolDefinition,
)
from router.inputs.template import CallStyle, ChatTemplate, arguments_of, tool_values

_SAMPLE = Conversation(
    [
        ConversationMessage("user", "question"),
        ConversationMessage("assistant", "", tool_calls=[FunctionCall("sample", "called", '{"x": 1}')]),
        ConversationMessage("tool", "result", tool_call_id="sample"),
    ],
    tools=[ToolDefinition("offered_function", "Does nothing.")],
)
_STYLES = (CallStyle(), CallStyle(text_arguments=True), CallStyle(text_arguments=True, null_content=True))


class ToolTemplate:
    """Renders a chat that involves tools, and makes up for what the template lacks.

    If it does not show tools, the first message describes them. If it does not show earlier calls in a known
    format, they become the text of their messages.
    """

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.call_format, self._style, sample = _detect(template)
        self._shows_tools = self.call_format is not PROMPTED and "offered_function" in sample

    def render(self, chat: Conversation) -> str:
        call_format, messages = self.call_format, chat.messages
        if call_format.past_id:
            messages = list(_with_ids(messages, call_format.past_id))
        if call_format.one_a_message:
            messages = list(_with_one_call_a_message(messages))
        if call_format is HARMONY:
            messages = [_with_text_as_reasoning(message) for message in messages]
        if self._style is None:
            messages = [_with_calls_as_text(message, call_format) for message in messages]
        if call_format is PROMPTED:
            messages = list(_with_results_from_the_user(messages))
        if chat.offered_tools and not self._shows_tools:
            # Some templates refuse a system message, so prefix the first message.
            first = replace(
                messages[0], content=f"{_instructions(chat, call_format)}\n\n{messages[0].content}"
            )
            messages, chat = [first, *messages[1:]], replace(chat, tools=())
        return self._template.render(replace(chat, messages=messages), self._style or CallStyle())


def _detect(template: ChatTemplate) -> tuple[CallFormat, CallStyle | None, str]:
    """Renders a sample call. Returns its format, how the template takes calls if it does, and the text."""
    samples = {}
    for past_id, style in product({call_format.past_id for call_format in FORMATS}, _STYLES):
        messages = list(_with_ids(_SAMPLE.messages, past_id)) if past_id else _SAMPLE.messages
        try:
            samples[past_id, style] = template.render(replace(_SAMPLE, messages=messages), style)
        except InvalidRequest:
            samples[past_id, style] = ""
    # Two formats may differ only in white space, so an exact match goes first.
    for exact, call_format, style in product((True, False), FORMATS, _STYLES):
        if _has_sample_call(sample := samples[call_format.past_id, style], call_format, exact):
            return call_format, style, sample
    # Granite's template names its tag in its instructions, and leaves earlier calls out.
    if GRANITE.opener in (sample := samples["", _STYLES[0]]) and "called" not in sample:
        return GRANITE, None, sample
    return PROMPTED, None, ""


def _has_sample_call(text: str, call_format: CallFormat, exact: bool) -> bool:
    for head in (call_format.head, *call_format.other_heads):
        call = call_format.before + head.replace("$name", "called") + call_format.one_argument("x", "1")
        if not exact:
            call, text = "".join(call.split()), "".join(text.split())
        if re.search(r"\w+".join(map(re.escape, call.split("$id"))), text):
            return True
    return False


def _with_ids(messages: Sequence[ConversationMessage], past_id: str) -> Iterator[ConversationMessage]:
    """Numbers the calls, because a client's ids may come from any model."""
    numbers, ids = count(), dict[str | None, str]()
    for message in messages:
        calls = [replace(c, id=past_id.format(name=c.name, number=next(numbers))) for c in message.tool_calls]
        ids.update((old.id, new.id) for old, new in zip(message.tool_calls, calls, strict=True))
        if message.role == "tool":
            unmatched = past_id.format(name=message.name or "unknown", number=0)
            yield replace(message, tool_call_id=ids.get(message.tool_call_id, unmatched))
        else:
            yield replace(message, tool_calls=calls)


def _with_one_call_a_message(messages: Sequence[ConversationMessage]) -> Iterator[ConversationMessage]:
    """Each call is followed by its own result, since such a template does not show ids."""
    position = 0
    while position < len(messages):
        message, position = messages[position], position + 1
        if len(message.tool_calls) <= 1:
            yield message
            continue
        results: dict[str | None, list[ConversationMessage]] = {}
        while position < len(messages) and messages[position].role == "tool":
            results.setdefault(messages[position].tool_call_id, []).append(messages[position])
            position += 1
        for call in message.tool_calls:
            yield replace(message, tool_calls=[call])
            message = replace(message, content="", reasoning="")
            if own := results.get(call.id):
                yield own.pop(0)
        yield from (result for others in results.values() for result in others)


def _with_text_as_reasoning(message: ConversationMessage) -> ConversationMessage:
    """gpt-oss's template shows either as the thinking before a call, and refuses a message with both."""
    if not (message.tool_calls and message.content and message.reasoning):
        return message
    return replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.content}")


def _with_calls_as_text(message: ConversationMessage, call_format: CallFormat) -> ConversationMessage:
    if not message.tool_calls:
        return message
    calls = call_format.write(*((call.name, _dumps(arguments_of(call))) for call in message.tool_calls))
    return replace(
        message, content=f"{message.content}\n{calls}" if message.content else calls, tool_calls=()
    )


def _with_results_from_the_user(messages: Sequence[ConversationMessage]) -> Iterator[ConversationMessage]:
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:  # Consecutive results share a turn, since some templates need alternating roles.
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            yield ConversationMessage("user", "\n".join(results))
        else:
            yield from run


def _instructions(chat: Conversation, call_format: CallFormat) -> str:
    functions = "\n".join(_dumps(tool["function"]) for tool in tool_values(chat.tools))
    is_json = not (call_format.pair or call_format.quote)
    arguments = "JSON_OBJECT" if is_json else call_format.one_argument("KEY", "VALUE")
    example = call_format.write(("FUNCTION_NAME", arguments)).replace('"FUNCTION_NAME"', "FUNCTION_NAME")
    example = example.replace("$id", "0")
    otherwise = "\nIf no function helps, answer in words." if chat.tool_choice is ToolChoice.AUTO else ""
    return f"You can call these functions:\n{functions}\nTo call one, write:\n{example}{otherwise}"


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
