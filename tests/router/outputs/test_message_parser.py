import json
import random

import pytest

from router.inputs import thinking
from router.inputs.call_formats import FORMATS, GEMMA, GRANITE, HARMONY, LLAMA, QWEN_XML
from router.inputs.call_formats import HERMES as QWEN
from router.inputs.conversation import ToolDefinition
from router.inputs.thinking import THINK, AnswerStart
from router.outputs.message_parser import MessageParser
from router.outputs.parts import Part, Parts
from router.outputs.stops import StopMatcher
from router.outputs.tool_parser import ToolCalls, merge_call_deltas

PROPERTIES = {
    "text": {"type": "string"},
    "maybe": {"type": ["string", "null"]},
    "count": {"type": "integer"},
    "code": {"type": "string", "pattern": "^[0-9]+$"},
}
TOOLS = [ToolDefinition("f", parameters=json.dumps({"properties": PROPERTIES})), ToolDefinition("g")]
ARGUMENTS = r'{"a": {"b": "} \" </tool_call>\\"}}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
F = ("f", ARGUMENTS)


def parser_for(call_format, thinking=THINK, start=AnswerStart.BEFORE_THINKING, inline=False):
    return MessageParser(
        Parts(StopMatcher(())), thinking, start, ToolCalls(call_format, TOOLS), inline=inline
    )


def message(parser, pieces):
    parts = []
    for piece in pieces:
        if parser.needs_parsing and not parser.needs_parsing(piece):  # A lone token takes this short cut.
            parts.append(
                Part(reasoning=piece) if parser.is_thinking and not parser.inline else Part(text=piece)
            )
        else:
            parser.push(piece)
            parts += parser.parts.take()
    parser.end()
    parts += parser.parts.take()
    calls = merge_call_deltas(call for part in parts for call in part.calls)
    assert [call.index for call in calls] == list(range(parser.call_count))
    assert len({call.id for call in calls}) == len(calls)
    reasoning, text = "".join(part.reasoning for part in parts), "".join(part.text for part in parts)
    return reasoning, text, [(call.name, call.arguments) for call in calls]


def parsed(call_format, pieces):
    return message(parser_for(call_format), pieces)[1:]


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "calls"),
    [
        (QWEN, TAGGED, "", [F]),
        (QWEN, f"Let me see.\n\n{TAGGED}\n{TAGGED}\n", "Let me see.", [F, F]),
        (QWEN, f"a <{TAGGED} done", "a <done", [F]),
        (QWEN, f"<tool_call>{CALL}", "", [F]),
        (QWEN, f"<tool_call>{CALL[:-1]}\n</tool_call>{TAGGED}", "", [F, F]),
        (QWEN, '<tool_call>{"arguments": {"x": 1}, "name": "g"}</tool_call>', "", [("g", '{"x":1}')]),
        (QWEN, '<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"cut', "", [("f", '{"cut')]),
        (LLAMA, ' {"name": "f", "parameters": {}}', "", [("f", "{}")]),
        (LLAMA, f"{CALL}; {CALL}", "", [F, F]),
        (LLAMA, '{"type": "function", "name": "g", "parameters": {"x": 1}}', "", [("g", '{"x":1}')]),
    ],
)
def test_calls_are_found_however_the_text_is_cut(tool_format, text, content, calls):
    assert parsed(tool_format, [text]) == parsed(tool_format, text) == (content, calls)


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (QWEN, " a < b <tool \n"),
        (QWEN, CALL),
        (QWEN, "<tool_call> is a tag"),
        (QWEN, '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "f", "argu'),
        (LLAMA, f"Write {CALL}"),
        (LLAMA, '{"name": "f", "age": 3} and more'),
        (LLAMA, '{"name": ["f"]}'),
        (LLAMA, '{"name": "f"}'),
        (LLAMA, "{" * 3000 + "}" * 3000),
    ],
)
def test_what_is_no_call_is_content_unchanged(tool_format, text):
    assert parsed(tool_format, [text]) == parsed(tool_format, text) == (text, [])


@pytest.mark.parametrize(
    ("call_format", "pieces", "first", "second"),
    [
        (QWEN, ['<tool_call>{"name": "f", "arguments": {"a', '": 1'], '{"a', '": 1'),
        (QWEN_XML, ["<tool_call>\n<function=f>\n<parameter=text>\nab", '"c'], '{"text": "ab', '\\"c'),
        (GEMMA, ['<|tool_call>call:f{text:<|"|>ab', "\nc"], '{"text": "ab', "\\nc"),
    ],
)
def test_content_and_arguments_flow_before_the_answer_ends(call_format, pieces, first, second):
    parser, parts = parser_for(call_format), []
    for piece in ("So " + pieces[0][:5], pieces[0][5:], pieces[1]):
        parser.push(piece)
        parts += parser.parts.take()
    assert [(part.text, [(call.name, call.arguments) for call in part.calls]) for part in parts] == [
        ("So", []),
        ("", [("f", first)]),
        ("", [("", second)]),
    ]


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("text", "12", "12"),
        ("text", "", ""),
        ("text", "\n a </parameter> b\n", "\n a </parameter> b\n"),
        ("maybe", "None", None),
        ("maybe", "12", "12"),
        ("count", "12", 12),
        ("count", "many", "many"),
        ("code", "12", "12"),
        ("code", '"12"', "12"),
        ("unlisted", "True", True),
        ("unlisted", '{"a": [1]}', {"a": [1]}),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(key, written, value):
    text = f"<function=f>\n<parameter={key}>\n{written}\n</parameter>\n</function>"
    for pieces in (text, [text]):
        _, [(_, arguments)] = parsed(QWEN_XML, pieces)
        assert json.loads(arguments) == {key: value}


BEFORE, IN, AFTER = AnswerStart.BEFORE_THINKING, AnswerStart.IN_THINKING, AnswerStart.AFTER_THINKING
MUSING = f"I could write {TAGGED} but no."


@pytest.mark.parametrize(
    ("start", "text", "reasoning", "content"),
    [
        (BEFORE, "\n<think>\na\n\nb\n</think>\n\n c\n", "a\n\nb", " c\n"),
        (BEFORE, f"<think>{MUSING}</think>No need.", MUSING, "No need."),
        (BEFORE, f"<think>{MUSING}</thi", f"{MUSING}</thi", ""),
        (BEFORE, "\n A <think>tag</think>", "", "\n A <think>tag</think>"),
        (BEFORE, " <thin", "", " <thin"),
        (IN, f"{MUSING}\n</think>\n\nb</think>", MUSING, "b</think>"),
        (IN, "<think>\na</think>b", "a", "b"),
        (AFTER, "\nb", "", "b"),
        (AnswerStart.IN_TEXT, "\n<think>a", "", "\n<think>a"),
    ],
)
def test_thinking_is_set_apart_or_left_inline_and_holds_no_call(start, text, reasoning, content):
    for pieces in (text, [text]):
        assert message(parser_for(QWEN, start=start), pieces) == (reasoning, content, [])
        assert message(parser_for(QWEN, start=start, inline=True), pieces) == ("", text, [])


NEXT = "<|end|><|start|>assistant<|channel|>"


@pytest.mark.parametrize(
    ("rest", "content", "calls"),
    [
        ("final<|message|>b", "b", []),
        ("final <|constrain|>json<|message|>{}", "{}", []),
        ("commentary to=functions.f <|constrain|>json<|message|>{}<|call|>", "", [("f", "{}")]),
        (f"commentary<|message|>Wait.{NEXT}analysis to=functions.g<|message|>{{}}", "Wait.", [("g", "{}")]),
        ("fin", "", []),
    ],
)
def test_gpt_oss_has_a_channel_for_each_part(rest, content, calls):
    text = f"<|channel|>analysis<|message|>a{NEXT}{rest}"
    for pieces in (text, [text]):
        assert message(parser_for(HARMONY, thinking.HARMONY), pieces) == ("a", content, calls)


def test_granite_wraps_its_answer():
    text = "<think>a</think><response>b</response>"
    assert message(parser_for(GRANITE, thinking.GRANITE), text) == ("a", "b", [])


def test_text_after_a_call_is_a_later_part():
    parser = parser_for(QWEN)
    parser.push(f"<think>a</think>b{TAGGED}c")
    parts = [(part.reasoning, part.text, len(part.calls)) for part in parser.parts.take()]
    assert parts == [("a", "b", 1), ("", "c", 0)]


def fragments(call_format):
    head = (call_format.before + call_format.head).replace("$name", "f").replace("$id", "0")
    arguments = call_format.one_argument("text", "1")
    marks = [head, call_format.tail, call_format.between, call_format.after, *sorted(call_format.tags)]
    return [*marks, head + arguments, arguments, arguments[:-4], "<think>", "</think>", *'{}"\\<;: \na']


@pytest.mark.parametrize("call_format", FORMATS, ids=lambda call_format: call_format.head[:20])
def test_any_text_parses_alike_in_any_pieces_and_without_calls_nothing_is_lost(call_format):
    rng, choices = random.Random(0), fragments(call_format)
    marks = thinking.HARMONY if call_format is HARMONY else THINK
    for _ in range(200):
        pieces = rng.choices(choices, k=rng.randrange(12))
        text, inline = "".join(pieces), rng.random() < 0.5
        results = [
            message(parser_for(call_format, marks, inline=inline), cut) for cut in (pieces, text, [text])
        ]
        assert results[0] == results[1] == results[2], text
        if inline and call_format is not HARMONY:
            assert results[0][2] or results[0][1] == text
