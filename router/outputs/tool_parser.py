"""Splitting an answer's text, as it arrives, into content and tool calls.

The parser is a state machine over characters, so its cost is linear and chunking cannot change its result.
A call is streamed once its name is known. Other JSON in a call's place is held until it closes: it is then
either a call with its keys in another order, or given back as content.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from itertools import groupby

import orjson

from router.inputs.tool_format import CLOSE_TAG, OPEN_TAG, ToolCallFormat

_HEAD = re.compile(r'\{\s*"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{')


@dataclass(slots=True)
class ToolCallDelta:
    """More of a call's arguments. A call's first delta also has its id and name."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""


def merge_call_deltas(deltas: Iterable[ToolCallDelta]) -> list[ToolCallDelta]:
    runs = (list(run) for _, run in groupby(deltas, lambda delta: delta.index))
    return [replace(run[0], arguments="".join(delta.arguments for delta in run)) for run in runs]


class _Nesting:
    """Counts the open braces in JSON text."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._escaped = False

    def take(self, character: str) -> None:
        if self._escaped:
            self._escaped = False
        elif self._in_string:
            self._escaped, self._in_string = character == "\\", character != '"'
        elif character == '"':
            self._in_string = True
        else:
            self.depth += (character == "{") - (character == "}")


class ToolCallParser:
    def __init__(self, tool_format: ToolCallFormat, names: Collection[str]) -> None:
        self.call_count = 0
        self._tagged = tool_format.tagged
        self._names = names
        self._state: Callable[[str], None] = self._in_text if tool_format.tagged else self._before_object
        self._held: list[str] = []  # not yet known to be content
        self._nesting = _Nesting()
        self._object_start = 0  # in `_held`
        self._head_tried = False
        self._tag_chars = 0  # how much of a tag `_held` ends with
        self._content: list[str] = []
        self._deltas: list[ToolCallDelta] = []

    def push(self, text: str, *, last: bool) -> tuple[str, list[ToolCallDelta]]:
        """Returns the content and the tool-call deltas that are now certain."""
        for character in text:
            self._state(character)
        if last and (not self.call_count or self._state in (self._in_text, self._in_object)):
            self._release()
        content, deltas = "".join(self._content), self._deltas
        self._content, self._deltas = [], []
        return content, deltas

    def _in_text(self, character: str) -> None:
        """White space is held too, since it is dropped if a call follows."""
        if not self._tagged:
            self._content.append(character)
        elif character == OPEN_TAG[self._tag_chars]:
            self._held.append(character)
            self._tag_chars += 1
            if self._tag_chars == len(OPEN_TAG):
                self._state, self._tag_chars = self._before_object, 0
        elif self._tag_chars:
            self._resume_text(character)
        else:
            self._held.append(character)
            if not character.isspace():
                self._release()

    def _before_object(self, character: str) -> None:
        if character == "{":
            self._nesting, self._object_start, self._head_tried = _Nesting(), len(self._held), False
            self._state = self._in_object
            self._in_object(character)
        elif character.isspace():
            self._held.append(character)
        else:
            self._resume_text(character)

    def _in_object(self, character: str) -> None:
        self._held.append(character)
        self._nesting.take(character)
        if self._nesting.depth == 2 and not self._head_tried:
            self._head_tried = True
            head = _HEAD.fullmatch("".join(self._held[self._object_start :]))
            if head and head[1] in self._names:
                self._begin_call(head[1], "{")
                self._state = self._in_arguments
        elif self._nesting.depth == 0:
            if call := self._read_whole_call("".join(self._held[self._object_start :])):
                self._begin_call(*call)
                self._state = self._after_call
            else:
                self._release()
                self._state = self._in_text

    def _in_arguments(self, character: str) -> None:
        if not self._deltas:
            self._deltas.append(ToolCallDelta(self.call_count - 1, ""))
        self._deltas[-1].arguments += character
        self._nesting.take(character)
        if self._nesting.depth == 1:
            self._state = self._after_arguments

    def _after_arguments(self, character: str) -> None:
        self._nesting.take(character)
        if self._nesting.depth == 0:
            self._state = self._after_call
        elif self._nesting.depth == 1 and character == "<":  # The model has left out the last brace.
            self._state = self._after_call
            self._after_call(character)

    def _after_call(self, character: str) -> None:
        """Drops the separators between calls: white space, the closing tag, or Llama's semicolon."""
        if character == CLOSE_TAG[self._tag_chars]:
            self._held.append(character)
            self._tag_chars += 1
            if self._tag_chars == len(CLOSE_TAG):
                self._held, self._tag_chars = [], 0
        elif self._tagged and self._tag_chars == 1:  # An opening tag begins the same way.
            self._state = self._in_text
            self._in_text(character)
        elif self._tag_chars or not (character.isspace() or character == ";"):
            if character == "{" and not self._tagged and not self._tag_chars:
                self._before_object(character)
            else:
                self._resume_text(character)

    def _resume_text(self, character: str) -> None:
        self._release()
        self._state = self._in_text
        self._in_text(character)

    def _release(self) -> None:
        self._content += self._held
        self._held, self._tag_chars = [], 0

    def _begin_call(self, name: str, arguments: str) -> None:
        self._deltas.append(ToolCallDelta(self.call_count, arguments, f"call_{secrets.token_hex(12)}", name))
        self.call_count += 1
        self._held = []

    def _read_whole_call(self, text: str) -> tuple[str, str] | None:
        absent: object = {} if self._tagged else None  # Without tags, a name alone does not make a call.
        try:
            call = orjson.loads(text)
            name, arguments = call.pop("name", None), call.pop("arguments", call.pop("parameters", absent))
            is_call = isinstance(name, str) and name in self._names and call.keys() <= {"type"}
            return (
                (name, orjson.dumps(arguments).decode()) if is_call and isinstance(arguments, dict) else None
            )
        except (orjson.JSONDecodeError, orjson.JSONEncodeError):
            return None
