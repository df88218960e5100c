"""Each family of models, from its chat template to the grammar and the parser and back."""

import json
import random
from dataclasses import replace

import jsonschema
import pytest

from cluster.errors import InvalidRequest
from router.inputs.chat_format import ChatFormat
from router.inputs.conversation import (
    Conversation,
    ConversationMessage,
    FunctionCall,
    ToolChoice,
    ToolDefinition,
)
from router.inputs.request import JsonFormat, TextFormat
from router.inputs.schemas.enforcer import GrammarEnforcer
from router.inputs.schemas.grammar import constraints_of, write_grammar
from router.inputs.thinking import AnswerStart
from tests.support.families import FAMILIES, Message, asking, model

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 24},
        "zip": {"type": "string", "maxLength": 4},
        "unit": {"anyOf": [{"$ref": "#/$defs/Unit"}, {"type": "null"}]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "hot": {"type": "boolean"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}},
    },
    "required": ["city", "days"],
    "$defs": {
        "Unit": {"enum": ["C", "F"], "type": "string"},
        "Stop": {
            "type": "object",
            "properties": {
                "at": {"type": "integer", "minimum": 0, "maximum": 9},
                "unit": {"$ref": "#/$defs/Unit"},
            },
            "required": ["unit"],
            "additionalProperties": False,
        },
    },
}
ARGUMENTS = {
    "city": ' Zür"ich\\ 漢 <b>\n{x},\n',
    "zip": "123",
    "unit": None,
    "days": 3,
    "hot": True,
    "stops": [{"at": 1, "unit": "C"}, {"unit": "F"}],
}
TOOLS = [
    ToolDefinition("get_weather", "Tells it.", json.dumps(SCHEMA), True),
    ToolDefinition("get", "", "{}"),
]
QUESTION = ConversationMessage("user", "Rain?")
CHAT = Conversation([QUESTION], TOOLS)
THOUGHT = "Let me\nthink."

every_family = pytest.mark.parametrize("family", FAMILIES)
thinking_families = pytest.mark.parametrize("family", [name for name in FAMILIES if FAMILIES[name].thinks])
both_vocabularies = pytest.mark.parametrize("tags_are_tokens", [True, False], ids=["tokens", "spelt out"])


def answer(text="", calls=(), reasoning=THOUGHT):
    calls = [
        FunctionCall(f"call_{i}", name, json.dumps(arguments, ensure_ascii=False))
        for i, (name, arguments) in enumerate(calls)
    ]
    return ConversationMessage("assistant", text, tool_calls=calls, reasoning=reasoning)


def written(served, message, chat=CHAT):
    """What the template says that the model writes for a message."""
    prompt = served.format.render(chat).text
    whole = served.format.render(
        replace(chat, messages=[QUESTION, message], add_generation_prompt=False)
    ).text
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).removesuffix("</s>").removesuffix("<|call|>")


@every_family
@both_vocabularies
def test_what_a_template_renders_parses_back_and_meets_the_grammar(family, tags_are_tokens):
    served, facts = model(family, tags_are_tokens), FAMILIES[family]
    assert served.format.calls == facts.calls
    both = [("get_weather", ARGUMENTS), ("get", {})][: 2 if facts.calls.several else 1]
    cases = [
        ("", [("get", {})]),
        ("Let me see." if facts.text_with_calls else "", both),
        ("Dry <b>\n today", []),
    ]
    for text, calls in cases:
        output = written(served, answer(text, calls))
        expected = Message(THOUGHT if facts.thinks else "", text, calls, "tool_calls" if calls else "stop")
        assert served.read(asking(CHAT), served.encode(output)) == expected
        assert served.accepts(
            asking(CHAT), output.replace(', "id": "000000000"', "").replace(', "id": "000000001"', "")
        )
    assert not served.accepts(
        asking(CHAT), written(served, answer("", [("get_weather", ARGUMENTS | {"days": 0})]))
    )


@every_family
def test_whatever_a_model_draws_under_required_is_parsed_as_valid_calls(family):
    served, rng, names = model(family), random.Random(0), set()
    request = asking(replace(CHAT, tool_choice=ToolChoice.REQUIRED))
    for _ in range(12):
        message = served.read(request, served.draw(request, rng))
        assert (message.text, message.finish) == ("", "tool_calls")
        for name, arguments in message.calls:
            jsonschema.validate(arguments, SCHEMA if name == "get_weather" else {"const": {}})
            names.add(name)
    assert names == {"get_weather", "get"}


@every_family
def test_the_model_sees_its_tools_and_every_call_with_its_result(family):
    calls = answer("Wait.", [("get_weather", {"city": "Bern"}), ("get_weather", {"city": "Rome"})])
    results = [
        ConversationMessage("tool", text, tool_call_id=f"call_{i}") for i, text in enumerate(["wet", "dry"])
    ]
    text = model(family).format.render(Conversation([QUESTION, calls, *results], TOOLS)).text
    assert text.count("Tells it.") == 1
    assert text.index("Bern") < text.index("wet") < text.index("dry") > text.index("Rome")
    assert ("think." in text) == FAMILIES[family].thinks


@pytest.mark.parametrize(("family", "id_"), [("mistral-small", "000000000"), ("kimi", "functions.get:0")])
def test_a_call_and_its_result_get_the_id_that_the_template_needs(family, id_):
    messages = [
        QUESTION,
        answer("", [("get", {})]),
        ConversationMessage("tool", "noon", tool_call_id="call_0"),
    ]
    assert model(family).format.render(Conversation(messages, TOOLS)).text.count(id_) == 2


@thinking_families
@both_vocabularies
def test_a_grammar_starts_after_the_thinking(family, tags_are_tokens):
    served, chat = model(family, tags_are_tokens), Conversation([QUESTION])
    for fields, right in [
        ({"json_format": JsonFormat()}, '{"a": 1}'),
        ({"text_format": TextFormat("choice", choices=["wet", "dry"])}, "dry"),
    ]:
        request, output = asking(chat, **fields), written(served, answer(right), chat)
        assert served.accepts(request, output)
        assert not served.accepts(request, written(served, answer("maybe"), chat))
        for inline in (False, True):
            assert served.read(request, served.encode(output), inline=inline) == Message(
                THOUGHT, right, [], "stop"
            )

    required = asking(replace(CHAT, tool_choice=ToolChoice.REQUIRED))
    assert served.accepts(required, written(served, answer("", [("get", {})])))
    assert not served.accepts(required, written(served, answer("No.")))


def test_a_grammar_follows_whether_the_template_opened_or_closed_the_thinking():
    def allowed(family, thinking):
        request = asking(Conversation([QUESTION], thinking=thinking), json_format=JsonFormat())
        return [model(family).accepts(request, text) for text in ("{}", "<think>a</think>{}", "a</think>{}")]

    assert allowed("qwen3", None) == [True, True, False]
    assert allowed("qwen3.5", None) == [False, False, True]
    assert (
        allowed("qwen3", False) == allowed("qwen3.5", False) == allowed("llama", True) == [True, False, False]
    )


@every_family
def test_a_call_is_never_cut_by_a_stop_string_nor_shown_as_whole_when_cut(family):
    served, calls = model(family), [("get_weather", {"city": "Observation: wet", "days": 1})]
    output = written(served, answer("", calls, "An Observation."))
    message = served.read(asking(CHAT, stop=["Observation"]), served.encode(output))
    assert (message.calls, message.finish) == (calls, "tool_calls")
    assert served.read(asking(CHAT), served.encode(output[: output.index("wet")])).finish == "length"


def test_a_stop_string_ends_the_text_and_one_with_a_tag_ends_the_answer():
    served = model("qwen3")
    output = served.encode(written(served, answer("Wait. END", [("get", {})] * 2, "END")))
    assert served.read(asking(CHAT, stop=["END"]), output) == Message("END", "Wait. ", [], "stop")
    assert served.read(asking(CHAT, stop=["END?"]), output).text == "Wait. END"
    assert served.read(asking(CHAT, stop=["</tool_call>"]), output).calls == [("get", {})]
    assert served.read(asking(CHAT, stop=["</think>"]), output) == Message("END", "", [], "stop")


def test_a_model_that_is_not_known_to_think_keeps_the_tags_but_makes_no_call_inside_them():
    served = model("qwen3-coder", False)
    text = "<think><tool_call>\n<function=get>\n</function>\n</tool_call></think>No."
    assert served.read(asking(CHAT), served.encode(text)) == Message("", text, [], "stop")


@pytest.mark.parametrize("family", ["qwen3-coder", "gemma"])
def test_arguments_written_one_by_one_may_be_unlisted_but_a_strict_union_is_refused(family):
    def accepts(schema, arguments, strict=False):
        chat = Conversation(
            [QUESTION], [ToolDefinition("f", "", json.dumps(schema), strict)], ToolChoice.REQUIRED
        )
        return model(family).accepts(
            asking(chat), written(model(family), answer("", [("f", arguments)]), chat)
        )

    counts = {"properties": {"a": {"type": "string"}}, "additionalProperties": {"type": "integer"}}
    assert accepts(counts, {"a": "x", "b": 1, "c": 2}) and not accepts(counts, {"b": "x"})
    assert accepts({"$ref": "#/$defs/A", "$defs": {"A": counts}}, {"a": "x"}, strict=True)
    union = {"anyOf": [counts, {"required": ["b"]}]}
    assert accepts(union, {"b": 1})
    with pytest.raises(InvalidRequest, match="f has anyOf at the top"):
        accepts(union, {"b": 1}, strict=True)


def test_the_token_after_a_call_ends_the_answer_and_gpt_oss_gets_an_effort_that_it_knows():
    served = model("gpt-oss")
    output = written(served, answer("", [("get", {})])) + "<|call|>more"
    assert served.read(asking(CHAT), served.encode(output)) == Message(
        THOUGHT, "", [("get", {})], "tool_calls"
    )
    assert served.format.render(replace(CHAT, reasoning_effort="xhigh")).text.startswith("high[")


@pytest.mark.parametrize("family", ["qwen3-coder", "gemma"])
async def test_no_schema_of_a_tool_that_is_not_strict_is_refused(family):
    words = [
        "string",
        "object",
        "array",
        "null",
        "#",
        "#/$defs/a",
        "#/anyOf/0",
        "(",
        "",
        "a",
        0,
        -1,
        2,
        None,
        True,
    ]
    keywords = ["type", "enum", "const", "minLength", "maxLength", "pattern", "required", "$ref", "format"]

    def schema(depth):
        made = {key: rng.choice([rng.choice(words), rng.sample(words, 2)]) for key in rng.sample(keywords, 1)}
        for key in rng.sample(
            ["properties", "properties", "$defs", "anyOf", "items", "additionalProperties"], depth
        ):
            child = schema(depth - 1) if rng.random() < 0.9 else rng.choice(words)
            made[key] = (
                [child] if key == "anyOf" else {"a": child} if key in ("properties", "$defs") else child
            )
        return made

    wide = {f"p{i}": {"$ref": "#/$defs/a"} for i in range(300)}
    endless = {"properties": wide, "$defs": {"a": {"type": "object", "properties": wide}}}
    rng, served, enforcer = random.Random(0), model(family), GrammarEnforcer()

    async def write(constraints):
        return write_grammar(constraints, served.format, served.tokenizer.added_tokens)

    for value in [endless, *(schema(2) for _ in range(15))]:
        request = asking(
            Conversation([QUESTION], [ToolDefinition("f", "", json.dumps(value))], ToolChoice.REQUIRED)
        )
        assert await enforcer.grammar(request, constraints_of(request, AnswerStart.IN_TEXT), write)


def rendered(source, *messages, tools=TOOLS):
    return ChatFormat(source, source, {}, ()).render(Conversation([QUESTION, *messages], tools)).text


RESULT = ConversationMessage("tool", "noon", tool_call_id="call_0")


def test_the_user_may_speak_after_a_result_although_the_template_demands_alternating_roles():
    alternation = (
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('must alternate') if (m.role == 'user') != (loop.index0 is even) }}{% endfor %}"
    )
    source, history = FAMILIES["mistral-nemo"].source, [answer("", [("get", {})]), RESULT, QUESTION]
    assert rendered(alternation + source, *history).endswith("noon[assistant]</s>[user]Rain?[assistant]")
    assert rendered(source, *history).endswith("noon[user]Rain?[assistant]")


def test_a_system_message_outlasts_a_call_although_the_template_would_lose_it():
    source = "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}"
    source += FAMILIES["mistral-nemo"].source
    messages = [ConversationMessage("system", "Be brief."), QUESTION, answer("", [("get", {})]), RESULT]
    text = ChatFormat(source, source, {}, ()).render(Conversation(messages, TOOLS)).text
    assert "[user]Be brief.\n\nRain?[assistant][TOOL_CALLS]" in text


@every_family
def test_an_earlier_call_that_was_cut_does_not_end_the_conversation(family):
    cut = ConversationMessage("assistant", "", tool_calls=[FunctionCall("call_0", "get", '{"city": "Ber')])
    assert "Ber" in rendered(FAMILIES[family].source, cut, RESULT)


def test_gpt_oss_is_shown_a_default_that_is_not_text():
    defaults = "{% for t in tools or () %}{% for p in (t.function.parameters.properties or {}).values() %}"
    defaults += "{{ 'default: ' + p.default }};{% endfor %}{% endfor %}"
    properties = {"a": {"enum": [1, 2], "default": 1}, "b": {"oneOf": [{}], "default": None}}
    tools = [ToolDefinition("f", "", json.dumps({"properties": properties}))]
    assert rendered(defaults + FAMILIES["gpt-oss"].source, tools=tools).startswith(
        "default: 1;default: null;"
    )


def test_gemma_sees_the_text_before_a_call_of_this_turn_as_thinking():
    history = [answer("Wait.", [("get", {})], ""), RESULT]
    text = rendered(FAMILIES["gemma"].source, *history, QUESTION, *history)
    assert text.index("<channel|>Wait.") < text.index("thought\nWait.\n<channel|><|tool_call>")


def test_a_later_system_message_that_the_template_would_drop_comes_from_the_user():
    source = "{% for m in messages if loop_test %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    later = ConversationMessage("developer", "Be brief.")
    dropping = source.replace("loop_test", "m.role != 'system' or m is sameas messages[0]")
    assert rendered(dropping, later, tools=()) == "[user]Rain?[user]Be brief."
    assert rendered(source.replace("loop_test", "true"), later, tools=()) == "[user]Rain?[system]Be brief."
