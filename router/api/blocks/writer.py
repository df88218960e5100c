"""Cuts an answer into blocks of thinking, text and calls, for an API to write as events or as one body."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from enum import Enum, auto

from router.api.asgi import Json
from router.api.openai.writers import event
from router.outputs.answer import Finish
from router.outputs.choice import Delta


class Kind(Enum):
    THINKING = auto()
    TEXT = auto()
    CALL = auto()


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)  # of the text, or of a call's arguments
    is_cut: bool = False  # The answer reached its limit inside this block.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """One block is open at a time. A subclass's hooks call `_emit`, and run only for a stream."""

    def __init__(self, stream: bool) -> None:
        self.stream = stream
        self.last_delta: Delta | None = None  # set once the answer has ended
        self._blocks: list[Block] = []
        self._events: list[bytes] = []

    def opening(self) -> bytes:
        self._on_start()
        return self._take_events()

    def push(self, delta: Delta) -> bytes:
        """Returns the events for a delta, followed after the last delta by those that end the stream."""
        if delta.reasoning:
            self._write(Kind.THINKING, delta.reasoning)
        if delta.text:
            self._write(Kind.TEXT, delta.text)
        for call in delta.calls:
            if call.id:
                self._open(Kind.CALL, call.id, call.name)
            self._extend(call.arguments)
        if delta.finish:
            self._end(delta)
        return self._take_events()

    def failure(self, error: Exception) -> bytes:
        """Returns the events that end a stream which has failed."""
        self._on_failure(error)
        return self._take_events()

    @abstractmethod
    def body(self) -> Json:
        """The whole answer, once it has ended."""

    @abstractmethod
    def _on_start(self) -> None: ...

    @abstractmethod
    def _on_open(self, block: Block) -> None: ...

    @abstractmethod
    def _on_piece(self, block: Block, piece: str) -> None: ...

    @abstractmethod
    def _on_close(self, block: Block) -> None: ...

    @abstractmethod
    def _on_end(self) -> None: ...

    @abstractmethod
    def _on_failure(self, error: Exception) -> None: ...

    def _emit(self, kind: str, **fields: object) -> None:
        self._events.append(b"event: %b\n%b" % (kind.encode(), event({"type": kind, **fields})))

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _write(self, kind: Kind, piece: str) -> None:
        if not self._blocks or self._blocks[-1].kind is not kind:
            self._open(kind)
        self._extend(piece)

    def _open(self, kind: Kind, call_id: str = "", name: str = "") -> None:
        if self.stream and self._blocks:
            self._on_close(self._blocks[-1])
        self._blocks.append(Block(kind, len(self._blocks), call_id, name))
        if self.stream:
            self._on_open(self._blocks[-1])

    def _extend(self, piece: str) -> None:
        if piece:
            self._blocks[-1].pieces.append(piece)
            if self.stream:
                self._on_piece(self._blocks[-1], piece)

    def _end(self, delta: Delta) -> None:
        self.last_delta = delta
        if not self._blocks:  # Clients read the first block without looking whether there is one.
            self._open(Kind.TEXT)
        self._blocks[-1].is_cut = delta.finish is Finish.LENGTH
        if self.stream:
            self._on_close(self._blocks[-1])
            self._on_end()
