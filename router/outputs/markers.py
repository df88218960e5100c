"""Regular expressions for the marks that a format puts around thinking and calls, built once for a model."""

import re
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

import regex

from router.inputs.call_formats import TAG, CallFormat
from router.inputs.thinking import ThinkingFormat

# Every repetition is bounded, so text that might yet become a mark is short.
SPACE = r"\s{0,16}"
_FIELDS = {"$name": r"(?P<name>[\w.:-]{1,128})", "$id": r"\w{1,32}", "$key": r"(?P<key>[^<>\n]{1,256})"}
_ATOM = re.compile(rf"{TAG.pattern}|\$?\w+|\S")


class Kind(Enum):
    THINKING_OPENS = auto()
    THINKING_CLOSES = auto()
    CALL = auto()  # a call's head, with the first character of its arguments
    OBJECT = auto()  # the brace of a JSON object that may be a call with its keys in another order
    DROPPED = auto()


class Marker(NamedTuple):
    kind: Kind
    first: str  # its first character
    pattern: regex.Pattern[str]


class Markers:
    """The marks that count at one stage of an answer, in order of precedence."""

    def __init__(self, markers: Iterable[Marker]) -> None:
        self._by_first: dict[str, list[Marker]] = {}
        for marker in markers:
            self._by_first.setdefault(marker.first, []).append(marker)
        firsts = "|".join(map(re.escape, self._by_first)) or "(?!)"
        self.find_candidate = re.compile(firsts).search
        self.find_candidate_or_last_space = re.compile(rf"{firsts}|\s\Z").search

    def beginning_with(self, character: str) -> Sequence[Marker]:
        return self._by_first.get(character, ())


class AnswerMarkers(NamedTuple):
    at_start: Markers
    in_thinking: Markers
    before_text: Markers  # until the first character of the answer proper
    in_text: Markers
    after_call: Markers


def expression(pattern: str) -> str:
    """Matches a piece of a format, with or without white space between its parts."""
    return SPACE.join(_FIELDS.get(atom) or regex.escape(atom) for atom in _ATOM.findall(pattern))


@cache
def answer_markers(thinking: ThinkingFormat, calls: CallFormat | None) -> AnswerMarkers:
    """`calls` is None if no tools are offered."""
    header = thinking.header
    opens = _markers(Kind.THINKING_OPENS, header + thinking.opening)
    frames = (header + mark for mark in (thinking.answer_opening, *thinking.dropped) if mark)
    dropped = _markers(Kind.DROPPED, *frames)
    if header:  # Such an answer is a run of parts, and any of them may be more thinking.
        dropped += [*opens, *_markers(Kind.DROPPED, thinking.closing, header)]
    first_call = _calls(calls, header + calls.before) if calls else []
    next_call = _calls(calls, header) if calls and calls.before else []
    if calls and not calls.in_object:  # Its own tag marks it, even if the model forgets what goes before.
        first_call += next_call
    ends = _markers(Kind.DROPPED, *_call_ends(calls)) if calls else []
    calls_follow_text = calls and (calls.opener or header)
    return AnswerMarkers(
        at_start=Markers(opens),
        in_thinking=Markers(_markers(Kind.THINKING_CLOSES, thinking.closing)),
        before_text=Markers(first_call + dropped),
        in_text=Markers(first_call + dropped if calls_follow_text else dropped),
        after_call=Markers(first_call + next_call + ends + dropped),
    )


def _markers(kind: Kind, *patterns: str, then: str = "") -> list[Marker]:
    stripped = filter(None, map(str.strip, patterns))
    return [Marker(kind, pattern[0], regex.compile(expression(pattern) + then)) for pattern in stripped]


def _calls(calls: CallFormat, before: str) -> list[Marker]:
    heads = (before + head for head in (calls.head, *calls.other_heads, *calls.misspelt_heads))
    markers = _markers(Kind.CALL, *heads, then=SPACE + ("<" if calls.pair else r"\{"))
    if calls.in_object:
        markers += _markers(Kind.OBJECT, before + calls.head[: calls.head.index("{") + 1])
    return markers


def _call_ends(calls: CallFormat) -> list[str]:
    """Each stands alone, since a model may leave some out."""
    return [
        *calls.tail.removeprefix("}").split(),
        *TAG.findall(calls.tail),
        calls.between,
        calls.after,
        calls.end_token,
    ]
