"""Gathers a history of blocks into the messages that chat templates expect."""

from dataclasses import dataclass, field

from router.inputs.conversation import ConversationMessage, FunctionCall

PARAGRAPH = "\n\n"


@dataclass(slots=True)
class _Draft:
    role: str
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[FunctionCall] = field(default_factory=list)
    call_id: str | None = None


class History:
    """Neighbouring blocks of one role make one message, because many templates demand alternating roles."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []

    def add_text(self, role: str, text: str) -> None:
        if role in ("system", "developer"):
            if not text:
                return
            # Many templates refuse a later system message, and moving it up would defeat the prefix cache.
            role = "user" if self._drafts and self._drafts[-1].role != "system" else "system"
        self._current(role).texts.append(text)

    def add_thinking(self, text: str) -> None:
        if text:
            self._current("assistant").thoughts.append(text)

    def add_call(self, call: FunctionCall) -> None:
        self._current("assistant").calls.append(call)

    def add_result(self, call_id: str | None, text: str) -> None:
        self._drafts.append(_Draft("tool", [text], call_id=call_id))

    def messages(self) -> list[ConversationMessage]:
        return [
            ConversationMessage(
                draft.role,
                PARAGRAPH.join(filter(None, draft.texts)),
                tool_calls=draft.calls,
                tool_call_id=draft.call_id,
                reasoning=PARAGRAPH.join(draft.thoughts),
            )
            for draft in self._drafts
        ]

    def _current(self, role: str) -> _Draft:
        if not self._drafts or self._drafts[-1].role != role:
            self._drafts.append(_Draft(role))
        return self._drafts[-1]
