"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Holds back only the text that could still become a stop string, so a piece's cost is bounded."""

    def __init__(self, stops: Sequence[str], *, keeps_stop: bool = False) -> None:
        self.keeps_stop = keeps_stop  # whether the text ends with its stop string
        self.has_stops = bool(stops)
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str) -> str:
        """Returns the text now known to precede any stop string. Do not call it once `matched`."""
        text = self._held + piece
        if self._initials.isdisjoint(text):
            return text
        if found := [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]:
            start, self.matched = min(found)
            self._held = ""
            return text[:start] + (self.matched if self.keeps_stop else "")
        safe = self._safe_length(text)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """Returns the held text, which can no longer become a stop string because the answer has ended."""
        held, self._held = self._held, ""
        return held

    def _safe_length(self, text: str) -> int:
        for start, character in enumerate(text):
            if character in self._initials:
                rest = text[start:]
                if any(stop.startswith(rest) for stop in self._stops):
                    return start
        return len(text)
