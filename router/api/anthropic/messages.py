"""The system prompt and the messages of a request, block by block."""

import re
from typing import Annotated

from router.api.blocks.fields import by_type, one_of, text_as_block
from router.api.blocks.history import PARAGRAPH, History
from router.api.blocks.opaque_thinking import unpack_thinking
from router.api.json_model import Array, Ignored, JsonModel, ObjectText
from router.inputs.conversation import FunctionCall

# Claude Code begins its system prompt with this line. It changes with every request, so that nothing
# after it could come from the prefix cache.
_BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:[^\n]*\s*", re.IGNORECASE)
_TEXT_ONLY = "the model reads only text"
_STRING_IS_TEXT = text_as_block("text", type="text")


class _Block(JsonModel):
    type: str
    cache_control: Ignored = None  # Every prefix is cached.


class TextBlock(_Block):
    text: str
    citations: Ignored = None
    parsed_output: Ignored = None  # The SDK adds this to an answer, which clients send back.

    def add_to(self, history: History, role: str) -> None:
        history.add_text(role, _BILLING_LINE.sub("", self.text) if role == "system" else self.text)


class PlainTextSource(JsonModel):
    type: str
    data: str
    media_type: Ignored = None


class DocumentBlock(_Block):
    source: Annotated[PlainTextSource, by_type({"text": PlainTextSource}, advice=_TEXT_ONLY)]
    title: str = ""
    context: str = ""
    citations: Ignored = None

    @property
    def text(self) -> str:
        return PARAGRAPH.join(filter(None, (self.title, self.context, self.source.data)))

    def add_to(self, history: History, role: str) -> None:
        history.add_text(role, self.text)


class ThinkingBlock(_Block):
    thinking: str = ""
    signature: str = ""
    data: Ignored = None  # of a redacted block, which only Anthropic can read

    def add_to(self, history: History, role: str) -> None:
        history.add_thinking(self.thinking or unpack_thinking(self.signature))


class ToolUseBlock(_Block):
    id: str
    name: str
    input: ObjectText
    caller: Ignored = None

    def add_to(self, history: History, role: str) -> None:
        history.add_call(FunctionCall(self.id, self.name, self.input))


_READABLE: dict[str, type[JsonModel]] = {"text": TextBlock, "document": DocumentBlock}


class ToolResultBlock(_Block):
    tool_use_id: str
    content: Annotated[
        Array[Annotated[TextBlock | DocumentBlock, by_type(_READABLE, advice=_TEXT_ONLY)]], _STRING_IS_TEXT
    ] = []  # noqa: RUF012  # pydantic copies a default.
    is_error: bool = False
    status: Ignored = None

    def add_to(self, history: History, role: str) -> None:
        text = PARAGRAPH.join(block.text for block in self.content)
        history.add_result(self.tool_use_id, f"Error: {text}" if self.is_error else text)


_BLOCKS = _READABLE | {
    "thinking": ThinkingBlock,
    "redacted_thinking": ThinkingBlock,
    "tool_use": ToolUseBlock,
    "tool_result": ToolResultBlock,
}
ContentBlock = Annotated[
    TextBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    by_type(_BLOCKS, advice=_TEXT_ONLY),
]
SystemPrompt = Annotated[
    Array[Annotated[TextBlock, by_type({"text": TextBlock}, advice=_TEXT_ONLY)]], _STRING_IS_TEXT
]


class MessageParam(JsonModel):
    role: Annotated[str, one_of("user", "assistant", "system")]
    content: Annotated[Array[ContentBlock], _STRING_IS_TEXT]
    cache_control: Ignored = None

    def add_to(self, history: History) -> None:
        # Templates need a call's result directly after the call.
        for block in sorted(self.content, key=lambda block: not isinstance(block, ToolResultBlock)):
            block.add_to(history, self.role)
