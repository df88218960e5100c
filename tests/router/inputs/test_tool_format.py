import json

import pytest

from router.inputs.call_formats import HERMES, LLAMA, PROMPTED
from router.inputs.conversation import (
    Conversation,
    ConversationMessage,
    FunctionCall,
    ToolChoice,
    ToolDefinition,
)
from router.inputs.template import ChatTemplate
from router.inputs.tool_format import ToolTemplate
from tests.support import templates
from tests.support.tokenizers import TEMPLATE, reference

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [ToolDefinition("weather", "Tells the weather.", json.dumps(SCHEMA))]
MESSAGES = [
    ConversationMessage("user", "Rain?"),
    ConversationMessage("assistant", "", tool_calls=[FunctionCall("c1", "weather", '{"city":"Zürich"}')]),
    ConversationMessage("tool", "wet", tool_call_id="c1"),
    ConversationMessage("tool", "cold", tool_call_id="c1"),
]


def tool_template(source):
    return ToolTemplate(ChatTemplate(source, {}))


@pytest.mark.parametrize(("source", "tool_format"), [(templates.QWEN, HERMES), (templates.LLAMA, LLAMA)])
def test_a_known_template_gets_what_transformers_would_give_it(source, tool_format):
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Zürich"}}}
    messages = [{"role": message.role, "content": message.content} for message in MESSAGES]
    messages[1]["tool_calls"] = [call]
    function = {"name": "weather", "description": "Tells the weather.", "parameters": SCHEMA}
    expected = reference("byte_level").apply_chat_template(
        messages, [{"type": "function", "function": function}], chat_template=source, tokenize=False
    )
    template = tool_template(source)
    assert (template.call_format, template.render(Conversation(MESSAGES, TOOLS))) == (tool_format, expected)


@pytest.mark.parametrize("source", [TEMPLATE, templates.UNKNOWN], ids=["ignores tools", "unknown format"])
def test_any_other_template_gets_tools_calls_and_results_as_plain_messages(source):
    template = tool_template(source)
    text = template.render(Conversation(MESSAGES, TOOLS))
    assert template.call_format == PROMPTED
    assert text.count("Tells the weather.") == 1
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>' in text
    assert "<tool_response>\nwet\n</tool_response>\n<tool_response>\ncold" in text
    assert (text.count("[user]"), text.count("[tool]")) == (2, 0)


@pytest.mark.parametrize("source", [TEMPLATE, templates.QWEN])
def test_with_tool_choice_none_the_model_sees_past_calls_but_no_tools(source):
    text = tool_template(source).render(Conversation(MESSAGES, TOOLS, ToolChoice.NONE))
    assert "Zürich" in text
    assert "Tells the weather." not in text


def test_malformed_arguments_of_a_past_call_are_shown_as_they_were():
    cut = ConversationMessage("assistant", "", tool_calls=[FunctionCall("c1", "weather", "{cut off")])
    assert "{cut off" in tool_template(templates.QWEN).render(Conversation([cut], TOOLS))


def test_llama_is_shown_several_calls_as_several_messages():
    both = ConversationMessage(
        "assistant", "", tool_calls=[FunctionCall("c1", "first", "{}"), FunctionCall("c2", "second", "{}")]
    )
    text = tool_template(templates.LLAMA).render(Conversation([both]))
    assert text.index('[assistant]{"name": "first"') < text.index('[assistant]{"name": "second"')
