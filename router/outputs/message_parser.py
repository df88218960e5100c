"""Splitting a chat's answer, as it arrives, into reasoning, text and tool calls.

The parser is a state machine that holds back only text which might yet become a mark. Its cost is linear, and
how the text is cut cannot change its result. A call is streamed once its name is known. Other JSON in a
call's place is held until it closes: it is then either a call with its keys in another order, or text.
"""

from collections.abc import Callable

import regex

from router.inputs.thinking import AnswerStart, ThinkingFormat
from router.outputs.arguments import ArgumentReader, JsonReader
from router.outputs.markers import Kind, Markers, answer_markers
from router.outputs.parts import Parts
from router.outputs.tool_parser import ToolCallDelta, ToolCalls

# A state takes the unread text. It returns what is left of it, or None to wait for more.
State = Callable[[str], str | None]


class MessageParser:
    def __init__(
        self,
        parts: Parts,
        thinking: ThinkingFormat,
        start: AnswerStart,
        calls: ToolCalls | None,
        *,
        inline: bool,
    ) -> None:
        """With `inline`, thinking stays in the text with its marks. It is still not searched for calls."""
        self.parts = parts
        self.is_thinking = start is AnswerStart.IN_THINKING
        self.inline = inline
        # Most tokens change nothing. While this is set, text in which it finds nothing need not be pushed.
        self.needs_parsing: Callable[[str], object] | None = None
        self._calls = calls
        self._header = thinking.header
        self._markers = answer_markers(thinking, calls and calls.format)
        self._text_markers = self._markers.before_text
        self._state: State = self._at_start
        self._unread = ""
        if start is AnswerStart.IN_TEXT:
            self._state, self._text_markers = self._in_text, self._markers.in_text
        elif not self.is_thinking:
            self._unread = thinking.header
        self._ended = False
        self._space = ""  # white space that is dropped if a call or the end of the thinking follows
        self._skips_newlines = start in (AnswerStart.IN_THINKING, AnswerStart.AFTER_THINKING) and not inline
        self._reader: ArgumentReader = JsonReader()
        self._object: list[str] = []  # the marks before a JSON object that may be a call, then its pieces

    @property
    def call_count(self) -> int:
        return self._calls.count if self._calls else 0

    @property
    def is_in_arguments(self) -> bool:
        return self._state == self._in_arguments

    def push(self, text: str) -> None:
        text = self._unread + text
        while text and not self.parts.stops.matched and (rest := self._state(text)) is not None:
            text = rest
        self._unread = text
        self.needs_parsing = None
        if not (text or self._space or self._skips_newlines or self.parts.stops.has_stops):
            if self._state == self._in_thinking:
                self.needs_parsing = self._markers.in_thinking.find_candidate_or_last_space
            elif self._state == self._in_text and self._text_markers is self._markers.in_text:
                self.needs_parsing = self._markers.in_text.find_candidate_or_last_space

    def end(self) -> None:
        self._ended = True
        self.push("")
        if self._state == self._in_object:
            self._add_text("".join(self._object) + self._unread)
        if self._space and (self.inline or not self.is_thinking):
            self.parts.add_text(self._space)
        self.parts.end_text()

    def _at_start(self, text: str) -> str | None:
        if rest := text.lstrip():
            self._space += text[: len(text) - len(rest)]
        else:
            self._space += text
            return ""
        if found := self._mark_at(rest, self._markers.at_start):
            return self._on_mark(*found) if rest == text else rest
        self._state = self._in_thinking if self.is_thinking else self._in_text
        space, self._space = self._space, ""
        (self._add_reasoning if self.is_thinking else self._add_text)(space)
        return rest

    def _in_thinking(self, text: str) -> str | None:
        return self._scan(text, self._markers.in_thinking, self._add_reasoning)

    def _in_text(self, text: str) -> str | None:
        return self._scan(text, self._text_markers, self._add_text)

    def _scan(self, text: str, markers: Markers, add: Callable[[str], None]) -> str | None:
        if not (candidate := markers.find_candidate(text)):
            add(text)
            return ""
        if not (start := candidate.start()) and (found := self._mark_at(text, markers)):
            return self._on_mark(*found)
        add(text[: start or 1])
        return text[start or 1 :]

    def _mark_at(self, text: str, markers: Markers) -> tuple[Kind, regex.Match[str]] | None:
        """The mark that `text` begins with, or may yet begin with."""
        for kind, _, pattern in markers.beginning_with(text[0]):
            if not (match := pattern.match(text, partial=True)):
                continue
            if match.partial:
                # At the answer's end, the start of a mark is text, unless no text could stand there.
                counts = not self._ended or self._state == self._after_call
                counts = counts or bool(self._header and text.startswith(self._header))
            else:
                counts = kind is not Kind.CALL or bool(self._calls and match["name"] in self._calls.tools)
            if counts:
                return kind, match
        return None

    def _on_mark(self, kind: Kind, match: regex.Match[str]) -> str | None:
        if match.partial:
            return None
        mark, rest = match[0], match.string[match.end() :]
        if kind is Kind.CALL:
            assert self._calls
            self._begin_call(self._calls.begin(match["name"]))
            self._reader, self._state = self._calls.reader(match["name"]), self._in_arguments
            return mark[-1] + rest
        if kind is Kind.OBJECT:
            self._reader, self._object, self._state = JsonReader(), [mark[:-1]], self._in_object
            return mark[-1] + rest
        if kind is not Kind.DROPPED:
            self.is_thinking = kind is Kind.THINKING_OPENS
            self._state = self._in_thinking if self.is_thinking else self._in_text
            if self.inline:
                self.parts.add_text(self._space + mark.removeprefix(self._header))
            else:
                self.parts.end_text()
            self._space, self._skips_newlines = "", not self.inline
        return rest

    def _in_arguments(self, text: str) -> str | None:
        assert self._calls
        arguments, rest = self._reader.read(text)
        if arguments:
            self.parts.add_call(ToolCallDelta(self._calls.count - 1, arguments))
        if not self._reader.done:
            return None if rest == text else rest
        if self._calls.format.in_object:  # A model may leave out the object's last brace.
            self._reader, self._state = JsonReader(1, ends_at_tag=True), self._after_arguments
        else:
            self._state = self._after_call
        return rest

    def _after_arguments(self, text: str) -> str | None:
        _, rest = self._reader.read(text)
        if self._reader.done:
            self._state = self._after_call
            return rest
        return None if rest == text else rest

    def _in_object(self, text: str) -> str | None:
        assert self._calls
        piece, rest = self._reader.read(text)
        self._object.append(piece)
        if not self._reader.done:
            return None if rest == text else rest
        if call := self._calls.whole("".join(self._object[1:])):
            self._begin_call(call)
            self._state = self._after_call
        else:
            self._state = self._in_text
            self._add_text("".join(self._object))
        return rest

    def _after_call(self, text: str) -> str | None:
        if text[0].isspace():
            return text.lstrip()
        if found := self._mark_at(text, self._markers.after_call):
            return self._on_mark(*found)
        self._state = self._in_text
        return text

    def _begin_call(self, call: ToolCallDelta) -> None:
        self._space, self._text_markers = "", self._markers.in_text
        self.parts.add_call(call)

    def _add_reasoning(self, text: str) -> None:
        if self.inline:
            self.parts.add_text(text)
        elif text := self._trimmed(text, "\n"):
            self.parts.add_reasoning(text)

    def _add_text(self, text: str) -> None:
        if text := self._trimmed(text, None if self._calls else ""):
            self._text_markers = self._markers.in_text
            self.parts.add_text(text)

    def _trimmed(self, text: str, held: str | None) -> str:
        """Drops the newlines that follow a thinking mark, and holds back the characters `held` at the end."""
        if self._skips_newlines:
            text = text.lstrip("\n")
            self._skips_newlines = not text
        if not (body := text.rstrip(held)):
            self._space += text
            return ""
        space, self._space = self._space, text[len(body) :]
        return space + body
