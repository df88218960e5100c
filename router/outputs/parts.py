"""What the message parser has found and nobody has read yet."""

from collections.abc import Sequence
from dataclasses import dataclass

from router.outputs.stops import StopMatcher
from router.outputs.tool_parser import ToolCallDelta


@dataclass(slots=True)
class Part:
    """The model wrote these in this order."""

    reasoning: str = ""
    text: str = ""
    calls: Sequence[ToolCallDelta] = ()


class Parts:
    """Keeps the order of an answer, and ends it at a stop string in its text."""

    def __init__(self, stops: StopMatcher) -> None:
        self.stops = stops
        self._parts = [Part()]

    def take(self) -> list[Part]:
        """Returns at least one part, which may be empty."""
        parts, self._parts = self._parts, [Part()]
        return parts

    def add_reasoning(self, text: str) -> None:
        if self._parts[-1].text or self._parts[-1].calls:
            self._parts.append(Part())
        self._parts[-1].reasoning += text

    def add_text(self, text: str) -> None:
        if not self.stops.matched:
            self._append_text(self.stops.push(text))

    def add_call(self, delta: ToolCallDelta) -> None:
        self.end_text()
        part = self._parts[-1]
        if part.calls and part.calls[-1].index == delta.index:
            part.calls[-1].arguments += delta.arguments
        else:
            part.calls = [*part.calls, delta]

    def end_text(self) -> None:
        """Releases text that was held because it might have become a stop string."""
        self._append_text(self.stops.flush())

    def _append_text(self, text: str) -> None:
        if text:
            if self._parts[-1].calls:
                self._parts.append(Part())
            self._parts[-1].text += text
