import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.inputs.tool_format import LLAMA, QWEN
from router.outputs.tool_parser import ToolCallParser, merge_call_deltas

ARGUMENTS = r'{"a": {"b": "} \" </tool_call>\\"}}'
CALL = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
F = ("f", ARGUMENTS)


def parsed(tool_format, pieces):
    parser = ToolCallParser(tool_format, {"f", "g"})
    results = [*(parser.push(piece, last=False) for piece in pieces), parser.push("", last=True)]
    calls = merge_call_deltas(piece for _, new in results for piece in new)
    assert [call.index for call in calls] == list(range(parser.call_count))
    assert len({call.id for call in calls}) == len(calls)
    return "".join(content for content, _ in results), [(call.name, call.arguments) for call in calls]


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


def test_content_and_arguments_flow_before_the_answer_ends():
    parser = ToolCallParser(QWEN, {"f"})
    assert parser.push("So <tool", last=False) == ("So", [])
    _, [first] = parser.push('_call>{"name": "f", "arguments": {"a', last=False)
    _, [second] = parser.push('": 1', last=False)
    assert (first.name, first.arguments, second.name, second.arguments) == ("f", '{"a', "", '": 1')


FRAGMENTS = ["<tool_call>", "</tool_call>", '{"name": "f", "arguments": ', CALL, *'{}"\\<; \na']


@settings(deadline=None, derandomize=True, max_examples=150)
@given(st.sampled_from([QWEN, LLAMA]), st.lists(st.sampled_from(FRAGMENTS), max_size=12))
def test_any_text_parses_alike_in_any_pieces_and_without_calls_nothing_is_lost(tool_format, pieces):
    text = "".join(pieces)
    content, calls = parsed(tool_format, pieces)
    assert (content, calls) == parsed(tool_format, text) == parsed(tool_format, [text])
    assert calls or content == text
