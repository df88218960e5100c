"""A chat's tools and calls, in each of OpenAI's shapes: functions, custom tools and `functions`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from cluster.errors import InvalidRequest
from router.api.asgi import Json
from router.api.json_model import Array, Ignored, JsonModel, ObjectOrText, ObjectText, at_most, must_be
from router.api.openai.custom_tools import GrammarParam, custom_arguments, custom_definition, custom_input
from router.inputs.conversation import FunctionCall, ToolChoice, ToolDefinition
from router.inputs.validation import MAX_TOOLS, quoted
from router.outputs.tool_parser import ToolCallDelta, merge_call_deltas


class _FunctionOrCustom(JsonModel):
    """Its `type` names the field that has the rest."""

    model_config = ConfigDict(validate_default=True)

    type: Annotated[Literal["function", "custom"], must_be("function or custom")] = "function"

    @field_validator("function", "custom", check_fields=False)
    @classmethod
    def _required_by_type(cls, value: object, info: ValidationInfo) -> object:
        if value is None and info.field_name == info.data.get("type"):
            raise ValueError("is required")
        return value


class FunctionParam(JsonModel):
    name: str
    description: str = ""
    parameters: ObjectText = ""
    strict: bool = False

    def to_tool(self) -> ToolDefinition:
        return ToolDefinition(self.name, self.description, self.parameters, self.strict)


class CustomFormatParam(JsonModel):
    type: Ignored = None
    grammar: GrammarParam | None = None


class CustomParam(JsonModel):
    name: str
    description: str = ""
    format: CustomFormatParam | None = None

    def to_tool(self) -> ToolDefinition:
        return custom_definition(self.name, self.description, self.format.grammar if self.format else None)


class ToolParam(_FunctionOrCustom):
    function: FunctionParam | None = None
    custom: CustomParam | None = None
    cache_control: Ignored = None


class FunctionCallParam(JsonModel):
    name: str
    arguments: ObjectOrText = ""
    parsed_arguments: Ignored = None


class CustomCallParam(JsonModel):
    name: str
    input: str

    @property
    def arguments(self) -> str:
        return custom_arguments(self.input)


class ToolCallParam(_FunctionOrCustom):
    function: FunctionCallParam | None = None
    custom: CustomCallParam | None = None
    id: str = ""
    index: Ignored = None
    cache_control: Ignored = None
    provider_specific_fields: Ignored = None

    def to_call(self) -> FunctionCall:
        call = getattr(self, self.type)
        return FunctionCall(self.id, call.name, call.arguments)


class NameParam(JsonModel):
    name: str
    # Clients may repeat the whole tool here.
    description: Ignored = None
    parameters: Ignored = None
    strict: Ignored = None


class NamedToolParam(_FunctionOrCustom):
    function: NameParam | None = None
    custom: NameParam | None = None

    @property
    def name(self) -> str:
        return getattr(self, self.type).name


class AllowedToolsParam(JsonModel):
    mode: Annotated[Literal["auto", "required"], must_be("auto or required")]
    tools: Annotated[Array[NamedToolParam], at_most(MAX_TOOLS)]


class AllowedChoiceParam(JsonModel):
    type: Ignored
    allowed: AllowedToolsParam = Field(alias="allowed_tools")


@dataclass(frozen=True, slots=True)
class ChosenTools:
    mode: ToolChoice
    name: str | None = None
    allowed: frozenset[str] | None = None

    def among(self, tools: Sequence[ToolDefinition]) -> Sequence[ToolDefinition]:
        if self.allowed is None:
            return tools
        if unknown := self.allowed - {tool.name for tool in tools}:
            complaint = f"tool_choice names {quoted(min(unknown))}, which is not in tools"
            raise InvalidRequest(complaint, "tool_choice")
        return [tool for tool in tools if tool.name in self.allowed]


def read_tool_choice(choice: object) -> ChosenTools:
    match choice:
        case {"type": "allowed_tools"}:
            allowed = AllowedChoiceParam.model_validate(choice).allowed
            return ChosenTools(ToolChoice(allowed.mode), allowed=frozenset(t.name for t in allowed.tools))
        case dict():
            return ChosenTools(ToolChoice.REQUIRED, NamedToolParam.model_validate(choice).name)
        case "none" | "auto" | "required":
            return ChosenTools(ToolChoice(str(choice)))
    raise ValueError('must be "none", "auto", "required" or an object that names a function')


def read_function_call(choice: object) -> ChosenTools:
    if isinstance(choice, dict):
        return ChosenTools(ToolChoice.REQUIRED, NameParam.model_validate(choice).name)
    if choice in ("none", "auto"):
        return ChosenTools(ToolChoice(str(choice)))
    raise ValueError('must be "none", "auto" or an object that names a function')


@dataclass(frozen=True, slots=True)
class CallShape:
    """How the client wants calls written."""

    custom_tools: frozenset[str] = frozenset()
    as_function_call: bool = False  # It sent `functions`, which OpenAI has deprecated.


class CallWriter:
    """Writes one choice's calls. A custom tool's text is inside JSON, so its call is held until it ends."""

    def __init__(self, shape: CallShape) -> None:
        self._shape = shape
        self._held: list[ToolCallDelta] = []

    def fields(self, deltas: Sequence[ToolCallDelta], *, last: bool, indexed: bool) -> Json:
        """Returns the fields to add to a message or to its delta."""
        ready: list[ToolCallDelta] = []
        for delta in deltas:
            if delta.id:
                ready += merge_call_deltas(self._held)
                self._held = []
            is_custom = self._held or delta.name in self._shape.custom_tools
            (self._held if is_custom else ready).append(delta)
        if last:
            ready += merge_call_deltas(self._held)
        if not ready:
            return {}
        if self._shape.as_function_call:  # A grammar allows only one call.
            return {"function_call": _function(ready[0])}
        return {"tool_calls": [({"index": c.index} if indexed else {}) | self._call(c) for c in ready]}

    def _call(self, call: ToolCallDelta) -> Json:
        if call.name in self._shape.custom_tools:
            custom = {"name": call.name, "input": custom_input(call.arguments)}
            return {"id": call.id, "type": "custom", "custom": custom}
        head: Json = {"id": call.id, "type": "function"} if call.id else {}
        return head | {"function": _function(call)}


def _function(call: ToolCallDelta) -> Json:
    return {"name": call.name, "arguments": call.arguments} if call.id else {"arguments": call.arguments}
