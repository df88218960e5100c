"""Reading one tool call after another, from where the message parser finds that each begins."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import orjson

from router.inputs.call_formats import CallFormat
from router.inputs.conversation import ToolDefinition
from router.inputs.template import parameters_of
from router.outputs.arguments import ArgumentReader, JsonReader, PairReader, QuoteReader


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


class ToolCalls:
    """The calls of one answer."""

    def __init__(self, call_format: CallFormat, tools: Sequence[ToolDefinition]) -> None:
        self.format = call_format
        self.tools = {tool.name: tool for tool in tools}
        self.count = 0

    def begin(self, name: str, arguments: str = "") -> ToolCallDelta:
        self.count += 1
        return ToolCallDelta(self.count - 1, arguments, f"call_{secrets.token_hex(12)}", name)

    def reader(self, name: str) -> ArgumentReader:
        if not self.format.pair:
            return QuoteReader(self.format.quote) if self.format.quote else JsonReader()
        return PairReader(self.format, parameters_of(self.tools[name]))

    def whole(self, text: str) -> ToolCallDelta | None:
        """Reads a JSON object that does not begin as a call should. Returns None if it is no call."""
        absent: object = {} if self.format.opener else None  # Without tags, a name alone makes no call.
        try:
            call = orjson.loads(text)
            name, arguments = call.pop("name", None), call.pop("arguments", call.pop("parameters", absent))
            arguments = orjson.loads(arguments) if isinstance(arguments, str) else arguments
            is_call = isinstance(name, str) and name in self.tools and call.keys() <= {"type", "id"}
            if is_call and isinstance(arguments, dict):
                return self.begin(name, orjson.dumps(arguments).decode())
        except (orjson.JSONDecodeError, orjson.JSONEncodeError):
            pass
        return None
