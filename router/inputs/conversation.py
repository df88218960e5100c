"""A conversation, in a form that does not depend on the protocol.

JSON from the client is kept as text, so that large values are parsed on a tokenizer thread.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


@dataclass(frozen=True, slots=True)
class FunctionCall:
    """A tool call in an earlier assistant message."""

    id: str
    name: str
    arguments: str  # JSON text


@dataclass(frozen=True, slots=True)
class ConversationMessage:
    role: str
    content: str
    name: str | None = None
    tool_calls: Sequence[FunctionCall] = ()
    tool_call_id: str | None = None
    reasoning: str = ""  # what an assistant thought before this message


@dataclass(frozen=True, slots=True)
class ToolDefinition:
    name: str
    description: str = ""
    parameters: str = ""  # a JSON Schema's text; empty if the tool takes no arguments
    strict: bool = False


class ToolChoice(StrEnum):
    NONE = "none"
    AUTO = "auto"
    REQUIRED = "required"


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: Sequence[ConversationMessage]
    tools: Sequence[ToolDefinition] = ()
    tool_choice: ToolChoice = ToolChoice.AUTO
    tool_name: str | None = None  # with REQUIRED: exactly one call, of this tool
    parallel_tool_calls: bool = True
    template_kwargs: str = ""  # a JSON object's text; it overrides the next four fields
    thinking: bool | None = None  # None leaves it to `reasoning_effort`, and then to the template
    reasoning_effort: str | None = None  # "none" turns thinking off, and any other value turns it on
    add_generation_prompt: bool | None = None  # None means yes, unless the last message is continued
    continue_final_message: bool = False

    @property
    def offered_tools(self) -> Sequence[ToolDefinition]:
        """The tools that the model is shown."""
        return () if self.tool_choice is ToolChoice.NONE else self.tools

    @property
    def involves_tools(self) -> bool:
        return bool(self.offered_tools) or any(m.tool_calls or m.role == "tool" for m in self.messages)
