"""The body of /v1/responses, and its translation into the router's own request."""

from typing import Annotated

import orjson
from pydantic import Field

from router.api.asgi import Json
from router.api.blocks.fields import FEW_ENOUGH_BLOCKS, SamplingFields, by_type, one_of, refused
from router.api.blocks.history import History
from router.api.json_model import Array, Ignored, JsonModel, ObjectText, at_most
from router.api.openai.tools import ChosenTools
from router.api.responses.items import Input
from router.api.responses.tools import AllowedToolsParam, NamedToolParam, Tool, ToolChoiceParam, flattened
from router.inputs.conversation import Conversation, ToolChoice
from router.inputs.request import GenerationRequest, JsonFormat
from router.inputs.validation import EFFORTS, MAX_TOOLS

FIELD_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
MAX_INCLUDES = 64

NeedsStorage = Annotated[object, refused("Baton stores nothing, so send the whole conversation in input")]


class PlainFormatParam(JsonModel):
    type: str = "text"

    def to_json_format(self) -> JsonFormat | None:
        return JsonFormat() if self.type == "json_object" else None

    def echo(self) -> Json:
        return {"type": self.type}


class SchemaFormatParam(JsonModel):
    type: str
    schema_text: ObjectText = Field(alias="schema")  # `schema` is a method of pydantic's models
    name: str = ""
    strict: bool = False
    description: Ignored = None

    def to_json_format(self) -> JsonFormat:
        return JsonFormat(self.schema_text, self.strict)

    def echo(self) -> Json:
        schema = orjson.Fragment(self.schema_text)
        return {"type": self.type, "name": self.name, "schema": schema, "strict": self.strict}


class TextParam(JsonModel):
    format: Annotated[
        PlainFormatParam | SchemaFormatParam,
        by_type(
            {"text": PlainFormatParam, "json_object": PlainFormatParam, "json_schema": SchemaFormatParam}
        ),
    ] = PlainFormatParam()
    verbosity: Ignored = None


class ReasoningParam(JsonModel):
    effort: Annotated[str, one_of(*EFFORTS)] | None = None
    summary: Ignored = None  # The thinking is always returned whole.
    generate_summary: Ignored = None
    context: Ignored = None
    mode: Ignored = None


class ResponsesBody(SamplingFields):
    previous_response_id: NeedsStorage = None
    conversation: NeedsStorage = None
    prompt: NeedsStorage = None
    background: Annotated[object, refused('use stream, or service_tier "flex" for a low priority')] = None
    moderation: Annotated[object, refused("leave it out")] = None

    input: Input
    instructions: str | None = None
    tools: Annotated[Array[Tool], FEW_ENOUGH_BLOCKS, at_most(MAX_TOOLS)] | None = None
    tool_choice: ToolChoiceParam = ToolChoice.AUTO
    parallel_tool_calls: bool = True
    text: TextParam = TextParam()
    reasoning: ReasoningParam = ReasoningParam()
    chat_template_kwargs: ObjectText = ""
    max_output_tokens: int | None = None
    include: Annotated[Array[str], at_most(MAX_INCLUDES)] | None = None
    top_logprobs: int = 0
    service_tier: str | None = None
    priority: int = 0  # As in vLLM, a higher number is served later.
    metadata: ObjectText = "{}"
    stream: bool = False

    # An input that does not fit is refused, and is never shortened.
    truncation: Ignored = None
    context_management: Ignored = None
    max_tool_calls: Ignored = None  # It counts only the tools that OpenAI runs.
    store: Ignored = None
    storage_routing: Ignored = None
    stream_options: Ignored = None
    user: Ignored = None
    request_id: Ignored = None
    client_metadata: Ignored = None
    safety_identifier: Ignored = None
    access_programs: Ignored = None
    image: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    cache_control: Ignored = None
    background_options: Ignored = None

    def includes(self, name: str) -> bool:
        return name in (self.include or ())

    def to_request(self) -> GenerationRequest:
        wants_logprobs = self.top_logprobs or self.includes("message.output_text.logprobs")
        return GenerationRequest(
            prompts=[self.to_conversation()],
            max_tokens=self.max_output_tokens,
            clamp_max_tokens=True,
            logprobs=self.top_logprobs if wants_logprobs else None,
            json_format=self.text.format.to_json_format(),
            background=self.service_tier == "flex" or self.priority > 0,
            priority=self.priority,
            **self.sampling(),
        )

    def to_conversation(self) -> Conversation:
        history = History()
        history.add_text("system", self.instructions or "")
        for item in self.input:
            item.add_to(history)
        tools = [tool.param.to_definition(tool.full_name) for tool in flattened(self.tools or [])]
        chosen = self._chosen_tools()
        return Conversation(
            history.messages(),
            tools=chosen.among(tools),
            tool_choice=chosen.mode,
            tool_name=chosen.name,
            parallel_tool_calls=self.parallel_tool_calls,
            template_kwargs=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )

    def _chosen_tools(self) -> ChosenTools:
        choice = self.tool_choice
        if isinstance(choice, NamedToolParam):
            return ChosenTools(ToolChoice.REQUIRED, choice.full_name)
        if isinstance(choice, AllowedToolsParam):
            return ChosenTools(ToolChoice(choice.mode), allowed=frozenset(t.full_name for t in choice.tools))
        return ChosenTools(choice)

    def echo(self) -> Json:
        """The request's settings, which a response repeats."""
        choice = self.tool_choice
        return {
            "instructions": self.instructions,
            "tools": [tool.echo() for tool in self.tools or ()],
            "tool_choice": choice if isinstance(choice, ToolChoice) else _choice_echo(choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format.echo()},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "max_output_tokens": self.max_output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_logprobs": self.top_logprobs,
            "service_tier": "flex" if self.service_tier == "flex" else "default",
            "metadata": orjson.Fragment(self.metadata),
            "truncation": "disabled",
            "previous_response_id": None,
            "background": False,
            "store": False,
        }


def _choice_echo(choice: NamedToolParam | AllowedToolsParam) -> Json:
    if isinstance(choice, NamedToolParam):
        return choice.model_dump(exclude_none=True)
    return {"type": choice.type, "mode": choice.mode, "tools": list(map(_choice_echo, choice.tools))}
