"""Writing a grammar in llguidance's Lark syntax, for one model's vocabulary."""

import re
from collections.abc import Iterable, Mapping

import orjson

from router.inputs.call_formats import TAG

MAX_GRAMMAR_CHARS = 512 * 1024
ANY_TEXT = "/(?s:.*)/"
# Allow only one space after a comma or colon, because small models would pad with white space for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ID = "/[A-Za-z0-9]{1,9}/"
_PARTS = re.compile(rf"({TAG.pattern}|\$id|\$name)")


class GrammarTooLarge(Exception):
    pass


class Rules:
    """Each method returns a Lark expression, and adds the rules that it needs.

    llguidance matches an added token such as Qwen's tags by its id only, never by its text. Its lexer is
    greedy, so free text and the mark that ends it must be one terminal, unless that mark is such a token.
    """

    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._names: dict[tuple[str, str], str] = {}
        self._chars = self._work = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for (_, body), name in self._names.items())])

    def rule(self, body: str) -> str:
        return self._named("rule", body)

    def terminal(self, body: str) -> str:
        return self._named("TEXT", body)

    def token(self, tag: str) -> str:
        """Returns "" if the tag is not one token."""
        return f"<[{self._added_tokens[tag]}]>" if tag in self._added_tokens else ""

    def marks(self, pattern: str, name: str = "") -> str:
        """A piece of a format. `name` stands in for its `$name`."""
        return " ".join(self._pieces(pattern, name))

    def text_without(self, marks: Iterable[str], text: str = ANY_TEXT) -> str:
        return self.terminal(f"{text} & ~({ANY_TEXT} ({' | '.join(map(literal, marks))}) {ANY_TEXT})")

    def text_then(self, text: str, pattern: str) -> str:
        """The terminal `text`, which cannot contain the first mark of `pattern`, and then `pattern`."""
        first, *rest = self._pieces(pattern, "")
        return " ".join(
            [f"{text} {first}" if first.startswith("<[") else self.terminal(f"{text} {first}"), *rest]
        )

    def json(self, schema: dict, strict: bool) -> str:
        return self.rule("%json " + orjson.dumps(schema | {"x-guidance": json_options(strict)}).decode())

    def _named(self, kind: str, body: str) -> str:
        """A schema's references can multiply its rules, so repeated ones count against a limit too."""
        self._work += len(body)
        if (kind, body) not in self._names:
            self._names[kind, body] = f"{kind}_{len(self._names)}"
            self._chars += len(body)
        if self._chars > MAX_GRAMMAR_CHARS or self._work > 2 * MAX_GRAMMAR_CHARS:
            raise GrammarTooLarge
        return self._names[kind, body]

    def _pieces(self, pattern: str, name: str) -> list[str]:
        pieces, text = [], ""
        for part in _PARTS.split(pattern):
            if special := _ID if part == "$id" else self.token(part) if TAG.fullmatch(part) else "":
                pieces += [literal(text), special] if text else [special]
                text = ""
            else:
                text += name if part == "$name" else part
        return [*pieces, literal(text)] if text else pieces


def json_options(strict: bool) -> dict[str, object]:
    return {**_LAYOUT, "lenient": not strict, "coerce_one_of": not strict}


def literal(text: str) -> str:
    return orjson.dumps(text).decode().replace("\x7f", "\\u007f")


def one_of(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"
