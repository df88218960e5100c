"""The grammar of tool calls, in any of the formats of `router.inputs.call_formats`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cluster.errors import InvalidRequest
from router.inputs.call_formats import TAG, CallFormat
from router.inputs.schemas import properties
from router.inputs.schemas.rules import ANY_TEXT, Rules, literal, one_of

_OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
_OTHER_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_MAX_NESTING = 3  # Values below this depth are written as JSON, which also ends a recursive schema.


@dataclass(frozen=True, slots=True)
class Schema:
    """A JSON Schema to enforce: that of a tool's arguments or, with no `tool`, that of the answer."""

    value: dict
    strict: bool
    tool: str = ""


def calls_after_opener(rules: Rules, call_format: CallFormat, tools: Sequence[Schema], several: bool) -> str:
    """An answer's calls, without the format's `opener`, which the text before them ends with."""
    opener = "" if call_format.before else call_format.opener
    options = []
    for tool in tools:
        heads = (head.removeprefix(opener) for head in (call_format.head, *call_format.other_heads))
        head = one_of(rules.marks(head, tool.tool) for head in heads)
        options.append(f"{head} {_Arguments(rules, call_format, tool).expression()}")
    call = rules.rule(f"{rules.rule(' | '.join(options))} {rules.marks(call_format.tail)}")
    more = f"({rules.marks(call_format.between + opener)} {call})*" if several else ""
    before = rules.marks(call_format.before.removeprefix(call_format.opener))
    return rules.rule(f"{before} {call} {more} {rules.marks(call_format.after)}")


class _Arguments:
    """One tool's arguments. llguidance compiles JSON itself, and the other two syntaxes are built here."""

    def __init__(self, rules: Rules, call_format: CallFormat, schema: Schema) -> None:
        self._rules = rules
        self._format = call_format
        self._schema = schema
        self._root = schema.value

    def expression(self) -> str:
        if not (self._format.pair or self._format.quote):
            return self._rules.json(self._root, self._schema.strict)
        whole = properties.resolved_object(self._root)
        if (faults := _beyond_a_plain_object(whole)) and self._schema.strict:
            raise InvalidRequest(
                f"tools cannot be enforced: {self._schema.tool} has {faults[0]} at the top of its schema, "
                "and this model writes arguments one by one; list them in properties, or leave strict out",
                "tools",
            )
        if faults and not isinstance(whole.get("properties"), dict):
            whole = {"additionalProperties": True}
        return self._object(whole, 0) if self._format.quote else self._members(whole, "", 0)

    def _members(self, schema: dict, separator: str, depth: int) -> str:
        """The listed members in order, each optional unless it is required, and then any others."""
        names = schema.get("required")
        required = dict.fromkeys(map(str, names if isinstance(names, list) else ()))
        others = schema.get("additionalProperties", False)
        listed = dict(schema.get("properties") or {})
        listed |= {name: others for name in required if name not in listed}
        # `first` is what remains if no member has been written yet, and `later` if one has.
        first = later = '""'
        if others is not False:
            key = f"{_OTHER_KEY} & ~{one_of(map(literal, listed))}" if listed else _OTHER_KEY
            member = self._rules.rule(self._member(self._rules.terminal(key), others, depth))
            later = self._rules.rule(f"({separator} {member})*")
            first = f"({member} {later})?"
        # Gemma's template sorts keys, so the model has learnt to.
        for name in reversed(sorted(listed, key=str.lower) if self._format.quote else listed):
            member = self._rules.rule(self._member(literal(name), listed[name], depth))
            if name in required:
                first, later = f"{member} {later}", self._rules.rule(f"{separator} {member} {later}")
            else:
                first = self._rules.rule(f"{member} {later} | {first}")
                later = self._rules.rule(f"({separator} {member})? {later}")
        return first

    def _member(self, name: str, schema: object, depth: int) -> str:
        """`name` is a Lark expression."""
        rules, value = self._rules, properties.resolved(schema, self._root)
        before, _, after = (self._format.pair or "$key:$value").partition("$value")
        start, _, end = before.partition("$key")
        key = f"{rules.marks(start)} {name} {rules.marks(end)}"
        if self._format.quote:
            return f"{key} {self._quoted_value(value, depth)}"
        if not properties.keywords(value):  # Anything is valid, however the parser reads it.
            return f"{key} {self._text({}, after)}"
        if bare := properties.bare_text(value, self._root):
            texts, nullable = bare
            null = [rules.text_then('("null" | "None")', after)] if nullable else []
            return f"{key} {one_of([*(self._text(text, after) for text in texts), *null])}"
        if value.get("type") == "boolean" and properties.keywords(value) == {"type"}:
            # Qwen's templates show Python's spelling.
            return f"{key} /[Tt]rue|[Ff]alse/ {rules.marks(after)}"
        return f"{key} {self._json(value)} {rules.marks(after)}"

    def _text(self, schema: dict, end: str) -> str:
        """Bare text, and the marks that end it."""
        if values := properties.listed_values(schema):
            return self._rules.text_then(one_of(map(literal, values)), end)
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        text = f"/(?s:.){{{least},{most}}}/" if least or most != "" else ANY_TEXT
        return self._rules.text_then(self._rules.text_without(TAG.findall(end)[:1], text), end)

    def _quoted_value(self, schema: dict, depth: int) -> str:
        options, quote = [], self._format.quote
        for branch in properties.branches(schema, self._root):
            kind, keywords, nests = branch.get("type"), properties.keywords(branch), depth < _MAX_NESTING
            if properties.is_plain_text(branch):
                options.append(f"{self._rules.marks(quote)} {self._text(branch, quote)}")
            elif (
                nests
                and kind == "array"
                and keywords == {"type", "items"}
                and isinstance(branch["items"], dict)
            ):
                items = properties.resolved(branch["items"], self._root)
                item = self._rules.rule(self._quoted_value(items, depth + 1))
                options.append(f'"[" ({item} ("," {item})*)? "]"')
            elif kind == "null":
                options.append('("null" | "None")')
            elif nests and kind == "object" and "properties" in branch and not _beyond_a_plain_object(branch):
                options.append(self._rules.rule(self._object(branch, depth + 1)))
            else:
                options.append(self._json(branch))
        return one_of(options or [self._json(schema)])

    def _object(self, schema: dict, depth: int) -> str:
        members = self._members(schema, '","', depth)
        return f'"{{" {members} "}}"'

    def _json(self, schema: dict) -> str:
        return self._rules.json(properties.standing_alone(schema, self._root), self._schema.strict)


def _beyond_a_plain_object(schema: Mapping[str, object]) -> list[str]:
    faults = sorted(properties.keywords(schema) - _OBJECT_KEYWORDS)
    return faults if isinstance(schema.get("properties", {}), dict) else [*faults, "properties"]
