"""Showing tools and earlier calls to a model, in the format that its chat template is found to use."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby, product

import orjson

from cluster.errors import InvalidRequest
from router.inputs.call_formats import FORMATS, GEMMA, GRANITE, HARMONY, PROMPTED, CallFormat
from router.inputs.conversation import (
    Conversation,
    ConversationMessage,
    FunctionCall,
    ToolChoice,
    ToolDefinition,
)
from router.inputs.template import CallStyle, ChatTemplate, arguments_of, parameters_of, tool_values

_SAMPLE = Conversation(
    [
        ConversationMessage("user", "question"),
        ConversationMessage("assistant", "", tool_calls=[FunctionCall("sample", "called", '{"x": 1}')]),
        ConversationMessage("tool", "result", tool_call_id="sample"),
    ],
    tools=[ToolDefinition("offered_function", "Does nothing.")],
)
_SYSTEM = ConversationMessage("system", "sample instructions")
_QUESTION = ConversationMessage("user", "question")
_NO_ANSWER = ConversationMessage("assistant", "")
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
        # These two are found by rendering samples, which needs them to be off.
        self._needs_answers = self._drops_system = False
        if not self._rendered(*_SAMPLE.messages, _QUESTION):
            self._needs_answers = bool(self._rendered(*_SAMPLE.messages, _NO_ANSWER, _QUESTION))
        if with_system := self._rendered(_SYSTEM, *_SAMPLE.messages):
            self._drops_system = _SYSTEM.content not in with_system

    def render(self, chat: Conversation) -> str:
        call_format, messages = self.call_format, chat.messages
        if call_format.past_id:
            messages = list(_with_ids(messages, call_format.past_id))
        if call_format.one_a_message:
            messages = list(_with_one_call_a_message(messages))
        if self._needs_answers:
            messages = list(_with_an_answer_to_each_question(messages))
        if self._drops_system:
            messages = _with_system_in_the_last_question(messages)
        if call_format.pair:
            messages = [_with_objects_as_arguments(message) for message in messages]
        if call_format is HARMONY:
            messages = [_with_text_as_reasoning(message) for message in messages]
            chat = replace(chat, tools=[_with_text_defaults(tool) for tool in chat.offered_tools])
        if call_format is GEMMA and messages[-1].role == "tool":
            messages = _with_the_turn_left_open(messages)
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

    def _rendered(self, *messages: ConversationMessage) -> str:
        """Returns "" if the template refuses the messages."""
        try:
            return self.render(replace(_SAMPLE, messages=messages))
        except InvalidRequest:
            return ""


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


def _with_an_answer_to_each_question(
    messages: Sequence[ConversationMessage],
) -> Iterator[ConversationMessage]:
    """Mistral's templates demand that the roles alternate, and count neither calls nor their results."""
    is_answered = True
    for message in messages:
        if message.role == "user":
            if not is_answered:
                yield _NO_ANSWER
            is_answered = False
        elif message.role == "assistant" and not message.tool_calls:
            is_answered = True
        yield message


def _with_system_in_the_last_question(
    messages: Sequence[ConversationMessage],
) -> Sequence[ConversationMessage]:
    """Mistral Nemo's template puts the system message there too, but loses it once a call follows."""
    if messages[0].role not in ("system", "developer") or not (last := _last_question(messages)):
        return messages
    question = replace(messages[last], content=f"{messages[0].content}\n\n{messages[last].content}")
    return [*messages[1:last], question, *messages[last + 1 :]]


def _with_objects_as_arguments(message: ConversationMessage) -> ConversationMessage:
    """A template that lists arguments one by one fails on an earlier call that was cut or is malformed."""
    calls = [
        call
        if isinstance(arguments_of(call), dict)
        else replace(call, arguments=_dumps({"INVALID_JSON": call.arguments}))
        for call in message.tool_calls
    ]
    return replace(message, tool_calls=calls) if calls else message


def _with_text_as_reasoning(message: ConversationMessage) -> ConversationMessage:
    """gpt-oss's template shows either as the thinking before a call, and refuses a message with both."""
    if not (message.tool_calls and message.content):
        return message
    return replace(
        message, content="", reasoning="\n\n".join(filter(None, (message.reasoning, message.content)))
    )


def _with_text_defaults(tool: ToolDefinition) -> ToolDefinition:
    """gpt-oss's template fails on an enum or a union whose default is not text."""
    schema = parameters_of(tool)
    listed = schema.get("properties")
    for value in listed.values() if isinstance(listed, dict) else ():
        is_choice = isinstance(value, dict) and (value.get("enum") or value.get("oneOf"))
        if is_choice and not isinstance(value.get("default", ""), str):
            value["default"] = _dumps(value["default"])
    return replace(tool, parameters=orjson.dumps(schema).decode())


def _with_the_turn_left_open(messages: Sequence[ConversationMessage]) -> list[ConversationMessage]:
    """Gemma's template puts a message's text after its calls' results, and ends the model's turn there."""
    start = _last_question(messages)
    return [*messages[:start], *map(_with_text_as_reasoning, messages[start:])]


def _last_question(messages: Sequence[ConversationMessage]) -> int:
    return max((index for index, message in enumerate(messages) if message.role == "user"), default=0)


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
