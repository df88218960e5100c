"""The grammar of a request's whole answer: its thinking, then its constrained text or its tool calls."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from router.inputs.call_formats import TAG
from router.inputs.chat_format import ChatFormat
from router.inputs.conversation import Conversation, ToolChoice
from router.inputs.request import GenerationRequest, TextFormat
from router.inputs.schemas import properties
from router.inputs.schemas.calls import Schema, calls_after_opener
from router.inputs.schemas.rules import ANY_TEXT, Rules, literal, one_of
from router.inputs.thinking import AnswerStart

# A regex is written between slashes, on one line.
_REGEX_ESCAPES = {"/": r"\/", "\n": r"\n", "\r": r"\r", "\\\n": r"\n", "\\\r": r"\r"}


@dataclass(frozen=True, slots=True)
class Constraints:
    """What an answer must meet."""

    schemas: Sequence[Schema]  # the tools that may be called, then the answer's schema if it has one
    text_format: TextFormat | None
    chat: Conversation | None
    start: AnswerStart


def constraints_of(request: GenerationRequest, start: AnswerStart) -> Constraints | None:
    """Returns None if the answer is free.

    With `tool_choice: auto`, calls are constrained only by a strict tool, a format for the answer, or
    `parallel_tool_calls: false`.
    """
    chat, json_format, schemas = request.chat, request.json_format, []
    if chat and chat.offered_tools:
        binds = chat.tool_choice is ToolChoice.REQUIRED or not chat.parallel_tool_calls
        if binds or json_format or request.text_format or any(tool.strict for tool in chat.tools):
            tools = (tool for tool in chat.tools if chat.tool_name in (None, tool.name))
            schemas += [Schema(properties.arguments_schema(tool), tool.strict, tool.name) for tool in tools]
    if json_format:
        schemas.append(
            Schema(properties.answer_schema(json_format.schema, json_format.field), json_format.strict)
        )
    return Constraints(schemas, request.text_format, chat, start) if schemas or request.text_format else None


def write_grammar(
    constraints: Constraints, chat_format: ChatFormat | None, added_tokens: Mapping[str, int]
) -> str:
    """A client's own grammar must already be in Lark."""
    rules, chat = Rules(added_tokens), constraints.chat
    content = _content(rules, constraints)
    if not (chat and chat_format):
        return rules.grammar(content)
    return rules.grammar(_ChatAnswer(rules, chat_format, chat, constraints).expression(content))


def _content(rules: Rules, constraints: Constraints) -> str:
    """Returns "" if an answer's text is free."""
    match constraints.text_format:
        case TextFormat(choices=[_, *_] as choices):
            return rules.terminal(" | ".join(map(literal, choices)))
        case TextFormat(regex=str(regex)):
            escaped = re.sub(r"\\.|[/\n\r]", lambda m: _REGEX_ESCAPES.get(m[0], m[0]), regex, flags=re.DOTALL)
            return rules.terminal(f"/{escaped}/")
        case TextFormat(grammar=str(grammar)):
            return rules.rule(f"%lark {{\n{grammar}\n}}")
    return next(
        (rules.json(schema.value, schema.strict) for schema in constraints.schemas if not schema.tool), ""
    )


class _ChatAnswer:
    def __init__(
        self, rules: Rules, chat_format: ChatFormat, chat: Conversation, constraints: Constraints
    ) -> None:
        self._rules = rules
        self._chat = chat
        self._format = chat_format
        self._thinking = chat_format.thinking
        self._start = constraints.start
        self._tools = [schema for schema in constraints.schemas if schema.tool]

    def expression(self, content: str) -> str:
        rules, thinking = self._rules, self._thinking
        answer = rules.rule(self._answer(content))
        if self._start is AnswerStart.IN_THINKING:
            return f"{self._thought()} {answer}"
        if self._start is AnswerStart.AFTER_THINKING and thinking.lead:
            return f"{literal(thinking.lead)}? {answer}"
        # Free text may always begin with thinking, as it could with no grammar.
        is_free = not content and self._chat.tool_choice is not ToolChoice.REQUIRED
        if self._start is AnswerStart.BEFORE_THINKING and (self._format.expects_thinking or is_free):
            return f"({rules.marks(thinking.lead + thinking.opening)} {self._thought()})? {answer}"
        return answer

    def _thought(self) -> str:
        """Any text, in which the model may mention the tags of a call, and then the end of the thinking."""
        rules, closing = self._rules, self._thinking.closing
        text = rules.text_without([closing])
        tokens = (
            []
            if self._thinking.header
            else list(filter(None, map(rules.token, sorted(self._format.calls.tags))))
        )
        mentions = f"({text} {one_of(tokens)})*" if tokens else ""
        gap = rules.marks(self._thinking.header) or r"/\n{1,2}/?"
        return f"{mentions} {rules.text_then(text, closing)} {gap}"

    def _answer(self, content: str) -> str:
        rules, chat, call_format = self._rules, self._chat, self._format.calls
        opening = "" if self._start is AnswerStart.IN_TEXT else rules.marks(self._thinking.answer_opening)
        if not self._tools:
            return f"{opening} {content}"

        several = call_format.several and chat.parallel_tool_calls and chat.tool_name is None
        rest = calls_after_opener(rules, call_format, self._tools, several)
        optional = token + "?" if (token := rules.token(call_format.optional_token)) else ""
        calls = f"{optional} {rules.marks(call_format.opener)} {rest}"
        if self._start is AnswerStart.IN_TEXT and self._thinking.header:
            calls = f"{rules.marks(self._thinking.closing + self._thinking.header)} {calls}"
        if chat.tool_choice is ToolChoice.REQUIRED:
            return calls
        if content:
            return f"{calls} | {opening} {content}"
        prose = self._prose()
        if call_format.opener:
            return f"{prose} | {rules.text_then(prose, call_format.opener)} {rest}"
        return f"{calls} | {opening} {prose}"

    def _prose(self) -> str:
        """Text in which the parser will find neither thinking nor a call."""
        call_format = self._format.calls
        text = rf"{ANY_TEXT} & ~(/\s*/ {literal(self._thinking.opening.strip())} {ANY_TEXT})"
        if call_format.opener:
            heads = (call_format.before, call_format.head, *call_format.misspelt_heads)
            starts = {(tag[0] if (tag := TAG.match(head)) else head.partition("$")[0]) for head in heads}
            return self._rules.text_without(sorted(start for start in starts if start[:1] not in "{"), text)
        return self._rules.terminal(text if self._thinking.header else rf"{text} & /[^{{\s](?s:.*)/")
