"""Readers that turn a call's arguments, in any format's syntax, into JSON text as they arrive.

Each takes text that starts at the arguments' first character, and its cost is linear in that text.
"""

import re
from functools import cache
from typing import NamedTuple, Protocol

import orjson
import regex

from router.inputs.call_formats import TAG, CallFormat
from router.inputs.schemas import properties
from router.outputs.markers import SPACE, expression

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # Templates print values with `str`.


class ArgumentReader(Protocol):
    done: bool

    def read(self, text: str) -> tuple[str, str]:
        """Returns more JSON, and the text not used, which must be given again with what follows it."""


class JsonReader:
    """Passes JSON on, up to the brace that closes it."""

    _SIGNS = re.compile(r'[{}"<]|\\.?', re.DOTALL)

    def __init__(self, depth: int = 0, *, ends_at_tag: bool = False) -> None:
        self.done = False
        self._depth = depth
        self._ends_at_tag = ends_at_tag
        self._in_string = False

    def read(self, text: str) -> tuple[str, str]:
        for sign in self._SIGNS.finditer(text):
            if sign[0] == "\\":  # What it escapes has not arrived.
                return text[:-1], "\\"
            if sign[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += (sign[0] == "{") - (sign[0] == "}")
                if self._depth == 0 or (self._ends_at_tag and sign[0] == "<"):
                    self.done, end = True, sign.start() if self._depth else sign.end()
                    return text[:end], text[end:]
        return text, ""


class _PairMarks(NamedTuple):
    key: regex.Pattern[str]
    end: regex.Pattern[str]  # of the arguments
    value_end: regex.Pattern[
        str
    ]  # A closing tag counts only before a key or the end, so text may contain it.
    padded: bool  # whether a value stands on lines of its own


@cache
def _pair_marks(call_format: CallFormat) -> _PairMarks:
    before, _, after = call_format.pair.partition("$value")
    end = "|".join(map(regex.escape, TAG.findall(call_format.tail)))
    following = f"{SPACE}(?P<next>{regex.escape(before.partition('$key')[0])}|{end})"
    padded = before.endswith("\n")
    value_end = ("\n?" if padded else "") + regex.escape(after.strip()) + following
    return _PairMarks(regex.compile(expression(before)), regex.compile(end), regex.compile(value_end), padded)


class PairReader:
    """Reads arguments that are written one by one. Text is streamed, and other values wait for their end."""

    _CANDIDATE = re.compile("[<\n]")

    def __init__(self, call_format: CallFormat, schema: dict) -> None:
        self.done = False
        self._marks = _pair_marks(call_format)
        self._schema = schema
        self._json: list[str] = ["{"]
        self._separator = ""
        self._value_schema: dict | None = None  # None between values
        self._held: list[str] | None = None  # None while a value is streamed
        self._skip_newline = False

    def read(self, text: str) -> tuple[str, str]:
        while text and not self.done:
            rest = self._between_values(text) if self._value_schema is None else self._in_value(text)
            if rest is None:
                break
            text = rest
        written, self._json = "".join(self._json), []
        return written, text

    def _between_values(self, text: str) -> str | None:
        """Like `_in_value`, returns the text that is left, or None to wait for more."""
        if not (
            match := self._marks.key.match(text, partial=True) or self._marks.end.match(text, partial=True)
        ):
            return text[1:]
        if match.partial:
            return None
        if match.re is self._marks.end:
            self.done = True
            self._json.append("}")
            return text
        self._value_schema = properties.property_schema(self._schema, key := match["key"].strip())
        bare = properties.bare_text(self._value_schema, self._schema)
        self._held = None if bare and not bare[1] else []
        self._json.append(self._separator + _string(key) + (': "' if self._held is None else ": "))
        self._separator, self._skip_newline = ", ", self._marks.padded
        return text[match.end() :]

    def _in_value(self, text: str) -> str | None:
        if self._skip_newline:
            self._skip_newline = False
            return text.removeprefix("\n")
        if not (match := self._marks.value_end.match(text, partial=True)):
            end = candidate.start() if (candidate := self._CANDIDATE.search(text, 1)) else len(text)
            if self._held is None:
                self._json.append(_string(text[:end])[1:-1])
            else:
                self._held.append(text[:end])
            return text[end:]
        if match.partial:
            return None
        self._json.append('"' if self._held is None else self._typed("".join(self._held)))
        self._value_schema = None
        return text[match.start("next") :]

    def _typed(self, text: str) -> str:
        assert self._value_schema is not None
        if properties.bare_text(self._value_schema, self._schema):
            return "null" if text in ("null", "None") else _string(text)
        written = _literal(text.strip())
        kinds = {str(branch.get("type")) for branch in properties.branches(self._value_schema, self._schema)}
        # Text with a pattern is quoted under a grammar, and bare otherwise.
        is_bare = written and kinds <= {"string", "null"} and written[0] != '"' and written != "null"
        return _string(text) if is_bare or not written else written


class QuoteReader:
    """Reads Gemma's syntax: JSON with bare keys, and with unescaped text between two quote marks."""

    _DELIMITER = re.compile(r'[<":,{}\[\]]')
    _STRING_SIGN = re.compile(r'"|\\.?', re.DOTALL)

    def __init__(self, quote: str) -> None:
        self.done = False
        self._quote = quote
        self._json: list[str] = []
        self._word: list[str] = []
        self._depth = 0
        self._state = self._outside

    def read(self, text: str) -> tuple[str, str]:
        while text and not self.done and (rest := self._state(text)) is not None:
            text = rest
        written, self._json = "".join(self._json), []
        return written, text

    def _outside(self, text: str) -> str | None:
        """Like the other states, returns the text that is left, or None to wait for more."""
        if text.startswith(self._quote) or text[0] == '"':
            self._state, size = (
                (self._in_json_string, 1) if text[0] == '"' else (self._in_text, len(self._quote))
            )
            self._json.append('"')
            return text[size:]
        if self._quote.startswith(text):
            return None
        if (sign := text[0]) not in ":,{}[]":
            end = delimiter.start() if (delimiter := self._DELIMITER.search(text, 1)) else len(text)
            self._word.append(text[:end])
            return text[end:]
        word, self._word = "".join(self._word).strip(), []
        if word:
            self._json.append(_string(word) if sign == ":" else _literal(word) or _string(word))
        self._json.append(f"{sign} " if sign in ":," else sign)
        self._depth += (sign in "{[") - (sign in "}]")
        self.done = self._depth == 0
        return text[1:]

    def _in_text(self, text: str) -> str | None:
        if text.startswith(self._quote):
            self._json.append('"')
            self._state = self._outside
            return text[len(self._quote) :]
        if self._quote.startswith(text):
            return None
        end = found if (found := text.find(self._quote[0], 1)) > 0 else len(text)
        self._json.append(_string(text[:end])[1:-1])
        return text[end:]

    def _in_json_string(self, text: str) -> str | None:
        if text == "\\":
            return None
        sign = self._STRING_SIGN.search(text)
        end = len(text) if sign is None else sign.start() if sign[0] == "\\" else sign.end()
        if sign and sign[0] == '"':
            self._state = self._outside
        self._json.append(text[:end])
        return text[end:]


def _string(text: str) -> str:
    return orjson.dumps(text).decode()


def _literal(text: str) -> str:
    """Returns the text if it is JSON, and otherwise ""."""
    text = _PYTHON_WORDS.get(text, text)
    try:
        orjson.loads(text)
    except orjson.JSONDecodeError:
        return ""
    return text
