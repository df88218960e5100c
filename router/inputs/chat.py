"""A conversation, as both APIs describe it. JSON from the client stays text until a thread reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True, slots=True)
class Message:
    role: str
    content: str
    name: str | None = None
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str | None = None


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: str = ""  # a JSON Schema's text; empty if it takes none
    strict: bool = False


class ToolMode(StrEnum):
    NONE = "none"
    AUTO = "auto"
    REQUIRED = "required"


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_mode: ToolMode = ToolMode.AUTO
    tool_name: str | None = None  # with REQUIRED: exactly one call, of this tool
    parallel_tool_calls: bool = True
    template_kwargs: str = ""  # a JSON object's text

    @property
    def offered_tools(self) -> Sequence[Tool]:
        """Those that the model is shown."""
        return () if self.tool_mode is ToolMode.NONE else self.tools

    @property
    def involves_tools(self) -> bool:
        return bool(self.offered_tools) or any(m.tool_calls or m.role == "tool" for m in self.messages)
