"""The bodies of /v1/messages and its count_tokens, and their translation into the router's own request."""

from typing import Annotated

from pydantic import Field

from cluster.errors import InvalidRequest
from router.api.anthropic.messages import MessageParam, SystemPrompt
from router.api.blocks.fields import FEW_ENOUGH_BLOCKS, SamplingFields, by_type, one_of, refused
from router.api.blocks.history import History
from router.api.json_model import Array, Ignored, JsonModel, ObjectText, at_most, only
from router.inputs.conversation import Conversation, ToolChoice, ToolDefinition
from router.inputs.request import GenerationRequest, JsonFormat
from router.inputs.validation import MAX_MESSAGES, MAX_STOP_STRINGS, MAX_TOOLS

FIELD_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}
MAX_EXAMPLES = 32

_TOOL_CHOICES = {
    "auto": ToolChoice.AUTO,
    "any": ToolChoice.REQUIRED,
    "tool": ToolChoice.REQUIRED,
    "none": ToolChoice.NONE,
}


class ToolParam(JsonModel):
    type: str = "custom"
    name: str
    description: str = ""
    input_schema: ObjectText
    input_examples: Annotated[Array[ObjectText], at_most(MAX_EXAMPLES)] | None = None
    strict: bool = False
    cache_control: Ignored = None
    defer_loading: Ignored = None
    eager_input_streaming: Ignored = None
    allowed_callers: Ignored = None

    def to_definition(self) -> ToolDefinition:
        examples = "".join(f"\nExample input: {example}" for example in self.input_examples or ())
        return ToolDefinition(self.name, self.description + examples, self.input_schema, self.strict)


Tool = Annotated[
    ToolParam,
    by_type({"custom": ToolParam}, default="custom", advice="give the tool an input_schema, and no type"),
]


class ToolChoiceParam(JsonModel):
    type: Annotated[str, one_of(*_TOOL_CHOICES)] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class ThinkingParam(JsonModel):
    type: Annotated[str, one_of("enabled", "adaptive", "between_tools", "disabled")]
    display: str = "summarized"
    budget_tokens: int | None = None  # Only max_tokens bounds the thinking.
    block_binding: Ignored = None


class FormatParam(JsonModel):
    type: Annotated[str, only("json_schema")]
    schema_text: ObjectText = Field(alias="schema")  # `schema` is a method of pydantic's models


class OutputConfigParam(JsonModel):
    effort: Annotated[str, one_of("low", "medium", "high", "xhigh", "max")] | None = None
    format: FormatParam | None = None
    task_budget: Ignored = None


class CountTokensBody(SamplingFields):
    """Takes all that a message's body may have, since some clients count with the body that they send."""

    messages: Annotated[Array[MessageParam], FEW_ENOUGH_BLOCKS, at_most(MAX_MESSAGES)]
    system: Annotated[SystemPrompt, FEW_ENOUGH_BLOCKS] | None = None
    tools: Annotated[Array[Tool], at_most(MAX_TOOLS)] | None = None
    tool_choice: ToolChoiceParam = ToolChoiceParam()
    thinking: ThinkingParam = ThinkingParam(type="disabled")
    output_config: OutputConfigParam = OutputConfigParam()
    output_format: FormatParam | None = None  # the earlier place of output_config.format
    chat_template_kwargs: ObjectText = ""
    max_tokens: int | None = None
    stop_sequences: Annotated[Array[str], at_most(MAX_STOP_STRINGS)] | None = None
    stream: bool = False

    metadata: Ignored = None
    cache_control: Ignored = None
    context_management: Ignored = None  # A history that does not fit is refused, and is never edited.
    diagnostics: Ignored = None
    inference_geo: Ignored = None
    service_tier: Ignored = None
    speed: Ignored = None
    billing_policy: Ignored = None
    fallbacks: Ignored = None  # They are for a model that declines, which Baton never reports.
    container: Annotated[object, refused("Baton runs no tools, so leave it out")] = None
    mcp_servers: Annotated[object, refused("list the server's tools in tools, and call them yourself")] = None

    def to_conversation(self) -> Conversation:
        choice = self.tool_choice
        if (choice.type == "tool") != (choice.name is not None):
            raise InvalidRequest(
                'tool_choice.name goes with the type "tool", and only with it', "tool_choice.name"
            )
        if not self.messages:
            raise InvalidRequest("messages must not be empty", "messages")
        history = History()
        for block in self.system or ():
            block.add_to(history, "system")
        for message in self.messages:
            message.add_to(history)
        messages = history.messages()
        # A last message from the assistant is the start of the answer.
        started = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        if started and not messages[-1].content:
            messages, started = messages[:-1], False
        return Conversation(
            messages,
            tools=[tool.to_definition() for tool in self.tools or ()],
            tool_choice=_TOOL_CHOICES[choice.type],
            tool_name=choice.name,
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            template_kwargs=self.chat_template_kwargs,
            thinking=self.thinking.type != "disabled",
            reasoning_effort=self.output_config.effort,
            add_generation_prompt=not started,
            continue_final_message=started,
        )


class MessagesBody(CountTokensBody):
    max_tokens: int

    def to_request(self) -> GenerationRequest:
        wanted = self.output_config.format or self.output_format
        return GenerationRequest(
            prompts=[self.to_conversation()],
            max_tokens=self.max_tokens,
            clamp_max_tokens=True,  # Agents ask for more than a small model's whole context.
            stop=self.stop_sequences or (),
            json_format=JsonFormat(wanted.schema_text, strict=True) if wanted else None,
            **self.sampling(),
        )
