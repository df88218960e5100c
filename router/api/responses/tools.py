"""A request's tools. The model sees each as a function: a custom tool has one argument, `input`."""

from typing import Annotated, NamedTuple

import orjson
from pydantic import Field, PlainValidator

from router.api.asgi import Json
from router.api.blocks.fields import by_type, one_of, read_by_type
from router.api.json_model import Array, Ignored, JsonModel, ObjectText, at_most, unsupported
from router.api.openai.custom_tools import GrammarParam, custom_definition
from router.inputs.conversation import ToolChoice, ToolDefinition
from router.inputs.validation import MAX_TOOLS

_NOT_HOSTED = "Baton runs no tools of its own, so leave this one out"


class _ToolParam(JsonModel):
    type: str
    name: str
    description: str = ""
    defer_loading: Ignored = None
    allowed_callers: Ignored = None
    cache_control: Ignored = None
    is_async: Annotated[object, unsupported(False)] = Field(None, alias="async")

    def echo(self) -> Json:
        return {"type": self.type, "name": self.name, "description": self.description}


class FunctionToolParam(_ToolParam):
    parameters: ObjectText = ""
    strict: bool = False
    output_schema: Ignored = None

    def to_definition(self, name: str) -> ToolDefinition:
        return ToolDefinition(name, self.description, self.parameters, self.strict)

    def echo(self) -> Json:
        return super().echo() | {
            "parameters": orjson.Fragment(self.parameters or "null"),
            "strict": self.strict,
        }


class FreeTextParam(JsonModel):
    type: str = "text"


class GrammarFormatParam(GrammarParam):
    type: str


class CustomToolParam(_ToolParam):
    format: Annotated[
        FreeTextParam | GrammarFormatParam, by_type({"text": FreeTextParam, "grammar": GrammarFormatParam})
    ] = FreeTextParam()

    def to_definition(self, name: str) -> ToolDefinition:
        grammar = self.format if isinstance(self.format, GrammarParam) else None
        return custom_definition(name, self.description, grammar)

    def echo(self) -> Json:
        return super().echo() | {"format": self.format.model_dump()}


_CALLABLE: dict[str, type[JsonModel]] = {"function": FunctionToolParam, "custom": CustomToolParam}
CallableTool = Annotated[FunctionToolParam | CustomToolParam, by_type(_CALLABLE, advice=_NOT_HOSTED)]


class NamespaceParam(_ToolParam):
    tools: Annotated[Array[CallableTool], at_most(MAX_TOOLS)]

    def echo(self) -> Json:
        return super().echo() | {"tools": [tool.echo() for tool in self.tools]}


Tool = Annotated[
    FunctionToolParam | CustomToolParam | NamespaceParam,
    by_type(_CALLABLE | {"namespace": NamespaceParam}, advice=_NOT_HOSTED),
]


class OfferedTool(NamedTuple):
    namespace: str | None
    param: FunctionToolParam | CustomToolParam

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.param.name)


def flattened(tools: list[Tool]) -> list[OfferedTool]:
    offered = []
    for tool in tools:
        if isinstance(tool, NamespaceParam):
            offered += [OfferedTool(tool.name, member) for member in tool.tools]
        else:
            offered.append(OfferedTool(None, tool))
    return offered


def full_name(namespace: str | None, name: str) -> str:
    """The name that the model sees. Some models' call formats give a dot a meaning of its own."""
    return f"{namespace}__{name}" if namespace else name


class NamedToolParam(JsonModel):
    type: str
    name: str
    namespace: str | None = None

    @property
    def full_name(self) -> str:
        return full_name(self.namespace, self.name)


_NAMED: dict[str, type[JsonModel]] = {"function": NamedToolParam, "custom": NamedToolParam}


class AllowedToolsParam(JsonModel):
    type: str
    mode: Annotated[str, one_of("auto", "required")] = "auto"
    tools: Annotated[
        Array[Annotated[NamedToolParam, by_type(_NAMED, advice=_NOT_HOSTED)]], at_most(MAX_TOOLS)
    ]


def _read_choice(choice: object) -> object:
    if isinstance(choice, dict):
        return read_by_type(choice, _NAMED | {"allowed_tools": AllowedToolsParam}, advice=_NOT_HOSTED)
    if choice in list(ToolChoice):
        return ToolChoice(str(choice))
    raise ValueError('must be "none", "auto", "required" or an object that names tools')


ToolChoiceParam = Annotated[ToolChoice | NamedToolParam | AllowedToolsParam, PlainValidator(_read_choice)]
