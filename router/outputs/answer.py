"""Turning an answer's tokens into text, and finding its end: a stop token, a stop string or the limit."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any

from router.outputs.detokenizer import Detokenizer
from router.outputs.message_parser import MessageParser
from router.outputs.stops import StopMatcher


class Finish(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    TOOL_CALLS = "tool_calls"


class Answer:
    """Takes tokens one by one, so the result does not depend on how they were grouped on the way here."""

    def __init__(
        self,
        detokenizer: Detokenizer,
        *,
        stop: Sequence[str],
        stop_ids: frozenset[int],
        max_tokens: int,
        keeps_stop: bool = False,
    ) -> None:
        """With `keeps_stop`, the stop string or stop token stays in the text."""
        self._detokenizer = detokenizer
        self._stops = StopMatcher(stop, keeps_stop=keeps_stop)
        self._stop_ids = stop_ids
        self._max_tokens = max_tokens
        self.token_count = 0
        self.reasoning_tokens = 0
        self.char_count = 0  # includes text that the stop matcher holds back or cuts off
        self.finish: Finish | None = None

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    def extend(self, token_ids: list[int]) -> tuple[str, list[int]]:
        """Returns the new text, and the tokens up to the answer's end. Do not call it after `finish`."""
        text = ""
        for index, token_id in enumerate(token_ids):
            text += self._take(token_id)
            if self.finish:
                return text, token_ids[: index + 1]
        return text, token_ids

    def _take(self, token_id: int) -> str:
        self.token_count += 1
        if token_id in self._stop_ids:
            return self._end(Finish.STOP, self._detokenizer.push(token_id) if self._stops.keeps_stop else "")
        piece = self._detokenizer.push(token_id)
        self.char_count += len(piece)
        text = self._stops.push(piece)
        if self._stops.matched:
            self.finish = Finish.STOP
        elif self.token_count == self._max_tokens:
            text += self._end(Finish.LENGTH)
        return text

    def _end(self, reason: Finish, last_piece: str = "") -> str:
        text = self._stops.push(last_piece + self._detokenizer.flush()) + self._stops.flush()
        self.finish = Finish.STOP if self._stops.matched else reason
        return text


class ParsedAnswer(Answer):
    """An answer that may have thinking or calls. Its text goes to `parser`, and `extend` returns none."""

    def __init__(self, parser: MessageParser, detokenizer: Detokenizer, **ends: Any) -> None:  # noqa: ANN401
        super().__init__(detokenizer, **ends)
        self.parser = parser

    @property
    def stop_string(self) -> str | None:
        return self.parser.parts.stops.matched or self._stops.matched

    def take_plain(self, token_id: int) -> str | None:
        """Takes one token. Returns its text if that could skip the parser, which saves most of the work."""
        parser, text = self.parser, Answer._take(self, token_id)
        if self.finish or not parser.needs_parsing or parser.needs_parsing(text):
            self._parse(text)
            return None
        self.reasoning_tokens += parser.is_thinking
        return text

    def _take(self, token_id: int) -> str:
        self._parse(super()._take(token_id))
        return ""

    def _parse(self, text: str) -> None:
        parser, was_thinking = self.parser, self.parser.is_thinking
        parser.push(text)
        self.reasoning_tokens += was_thinking or parser.is_thinking
        if self.finish:
            parser.end()
        if parser.parts.stops.matched:
            self.finish = Finish.STOP
        if self.finish is Finish.STOP and parser.call_count:
            # Clients run a call only if it is whole, and LENGTH is how they learn that one was cut.
            self.finish = Finish.LENGTH if parser.is_in_arguments else Finish.TOOL_CALLS
