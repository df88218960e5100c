"""Each grammar as a worker would follow it, with llguidance on the model's own vocabulary."""

import json
from functools import cache

import pytest
from llguidance import LLMatcher, LLTokenizer

from router.inputs.conversation import Conversation, ConversationMessage, ToolChoice, ToolDefinition
from router.inputs.request import GenerationRequest, JsonFormat
from router.inputs.schemas.grammar import constraints_of, write_grammar
from router.inputs.thinking import AnswerStart
from tests.support import templates
from tests.support.tokenizers import EOS, KINDS, VOCAB_SIZE, byte_tokens, folder, load_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/City"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city"],
    "$defs": {"City": {"enum": ["Bern", "Zürich"]}},
}
TOOLS = [ToolDefinition("weather", parameters=json.dumps(SCHEMA)), ToolDefinition("time")]
STRICT = [ToolDefinition("weather", parameters=json.dumps(SCHEMA), strict=True)]
WEATHER = '{"name": "weather", "arguments": {"city": "Bern"}}'
TAGGED = f"<tool_call>\n{WEATHER}\n</tool_call>"
BARE = WEATHER.replace("arguments", "parameters")


@cache
def vocabulary(kind):
    return LLTokenizer((folder(kind) / "tokenizer.json").read_text(), n_vocab=VOCAB_SIZE, eos_token=EOS)


@cache
def tokenizer(kind, template):
    return load_tokenizer(folder(kind), template)


def grammar(kind, template, json_format=None, **chat):
    request = GenerationRequest(
        prompts=[Conversation([ConversationMessage("user", "a")], **chat)], json_format=json_format
    )
    constraints, model = constraints_of(request, AnswerStart.BEFORE_THINKING), tokenizer(kind, template)
    return write_grammar(constraints, model.chat_format, model.added_tokens) if constraints else ""


def accepts(kind, source, text):
    added, ids = load_tokenizer(folder(kind)).added_tokens, []
    while text:
        piece = next((tag for tag in added if text.startswith(tag)), text[0])
        ids += [added[piece]] if piece in added else tokens_of(kind, piece)
        text = text[len(piece) :]
    matcher = LLMatcher(vocabulary(kind), source, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()


def tokens_of(kind, character):
    return byte_tokens(kind, character.encode())


@pytest.mark.parametrize("kind", KINDS)
def test_how_many_calls_and_of_which_tool(kind):
    def allowed(template=templates.QWEN, **choice):
        source = grammar(kind, template, tools=TOOLS, tool_choice=ToolChoice.REQUIRED, **choice)
        return [accepts(kind, source, text) for text in ("hello", TAGGED, f"{TAGGED}\n{TAGGED}")]

    assert allowed() == [False, True, True]
    assert allowed(parallel_tool_calls=False) == allowed(tool_name="weather") == [False, True, False]
    assert allowed(templates.UNKNOWN) == [False, True, False]
    assert allowed(tool_name="time") == [False, False, False]


@pytest.mark.parametrize("kind", KINDS)
def test_auto_is_free_unless_a_tool_is_strict_and_then_only_its_calls_are_held(kind):
    assert grammar(kind, templates.QWEN, tools=TOOLS) == ""
    source = grammar(kind, templates.QWEN, tools=STRICT)
    for text in ("hello {", TAGGED, f"Let me see.\n{TAGGED}"):
        assert accepts(kind, source, text), text
    assert accepts(kind, source, f"<think>hm</think>{TAGGED}")
    assert not accepts(kind, source, TAGGED.replace("Bern", "Rome"))

    source = grammar(kind, templates.LLAMA, tools=STRICT)
    assert accepts(kind, source, "hello {") and accepts(kind, source, BARE)
    assert not accepts(kind, source, BARE.replace("Bern", "Rome"))


def test_with_tools_and_a_format_the_answer_is_one_or_the_other():
    source = grammar("byte_level", templates.QWEN, JsonFormat(json.dumps(SCHEMA)), tools=TOOLS)
    assert [accepts("byte_level", source, t) for t in (TAGGED, '{"city":"Bern"}', "hello")] == [
        True,
        True,
        False,
    ]


def test_json_cannot_be_padded_even_if_the_schema_asks():
    schema = {"type": "object", "x-guidance": {"whitespace_flexible": True}}
    source = grammar("byte_level", templates.QWEN, JsonFormat(json.dumps(schema)))
    assert accepts("byte_level", source, '{"a": [1, 2],"b":"  "}')
    assert not any(accepts("byte_level", source, text) for text in ('{"a":  1}', "{\n}", " {}", "{} ", "[]"))
