"""The items of a request's `input`."""

from typing import Annotated

from pydantic import Field

from router.api.blocks.fields import FEW_ENOUGH_BLOCKS, by_type, one_of, text_as_block
from router.api.blocks.history import PARAGRAPH, History
from router.api.blocks.opaque_thinking import unpack_thinking
from router.api.json_model import Array, Ignored, JsonModel, ObjectOrText
from router.api.openai.custom_tools import custom_arguments
from router.api.responses.tools import full_name
from router.inputs.conversation import FunctionCall


class TextPart(JsonModel):
    type: str
    text: str
    # Clients send an earlier answer back whole, with the fields that their SDK added to it.
    annotations: Ignored = None
    logprobs: Ignored = None
    parsed: Ignored = None
    prompt_cache_breakpoint: Ignored = None
    cache_control: Ignored = None


class RefusalPart(JsonModel):
    type: str
    text: str = Field(alias="refusal")


_PARTS: dict[str, type[JsonModel]] = {
    **dict.fromkeys(("input_text", "output_text", "text", "reasoning_text", "summary_text"), TextPart),
    "refusal": RefusalPart,
}
Parts = Annotated[
    Array[Annotated[TextPart | RefusalPart, by_type(_PARTS, advice="the model reads only text")]],
    text_as_block("text", type="input_text"),
]


class _Item(JsonModel):
    type: str = "message"
    id: Ignored = None
    status: Ignored = None
    cache_control: Ignored = None
    provider_specific_fields: Ignored = None


class MessageItem(_Item):
    role: Annotated[str, one_of("user", "assistant", "system", "developer")]
    content: Parts
    phase: Ignored = None

    def add_to(self, history: History) -> None:
        history.add_text(self.role, "".join(part.text for part in self.content))


class ReasoningItem(_Item):
    content: Parts | None = None
    summary: Parts | None = None
    encrypted_content: str = ""

    def add_to(self, history: History) -> None:
        content, summary = (
            PARAGRAPH.join(p.text for p in parts or ()) for parts in (self.content, self.summary)
        )
        history.add_thinking(content or unpack_thinking(self.encrypted_content) or summary)


class _CallItem(_Item):
    call_id: str
    name: str
    namespace: str | None = None
    caller: Ignored = None
    is_async: Ignored = Field(None, alias="async")

    def _add_call(self, history: History, arguments: str) -> None:
        history.add_call(FunctionCall(self.call_id, full_name(self.namespace, self.name), arguments))


class FunctionCallItem(_CallItem):
    arguments: ObjectOrText = ""
    parsed_arguments: Ignored = None

    def add_to(self, history: History) -> None:
        self._add_call(history, self.arguments)


class CustomCallItem(_CallItem):
    input: str

    def add_to(self, history: History) -> None:
        self._add_call(history, custom_arguments(self.input))


class CallOutputItem(_Item):
    call_id: str | None = None
    output: Parts
    name: Ignored = None
    namespace: Ignored = None
    caller: Ignored = None

    def add_to(self, history: History) -> None:
        history.add_result(self.call_id, "".join(part.text for part in self.output))


_ITEMS: dict[str, type[JsonModel]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": CallOutputItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": CallOutputItem,
}
Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem,
    by_type(_ITEMS, default="message", advice="it stores nothing, so send each item whole"),
]
Input = Annotated[Array[Item], text_as_block("content", role="user"), FEW_ENOUGH_BLOCKS]
