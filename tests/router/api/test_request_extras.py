"""What vLLM adds to a request, and what OpenAI's API allows beyond the common fields."""

import json
from typing import Annotated, Literal

import grpc
import openai
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from protos import inference_pb2 as pb
from tests.router.api.harness import WAYS, Refused, serving
from tests.support import templates
from tests.support.tokenizers import BOS, EOS, VOCAB_SIZE, encoded, exported, reference, tokens

KIND = "byte_level"
CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = [{"role": "user", "content": "hello"}]
LOOKAHEAD = {"type": "string", "pattern": "^(?!\\.)[a-z.]+$"}


@pytest.fixture
async def qwen(tmp_path):
    async with serving(
        max_model_len=4096, chat_template=templates.written(tmp_path, templates.QWEN)
    ) as server:
        server.backend.play([EOS])
        yield server


def last_prompt(server):
    return reference(KIND).decode(server.backend.last_request.prompt_ids)


def allowed(server, *texts):
    """Whether a worker would let the model write each text, for the last request."""
    vocabulary = LLTokenizer(exported(KIND)["tokenizer"], n_vocab=VOCAB_SIZE, eos_token=EOS)

    def accepts(ids):
        matcher = LLMatcher(vocabulary, server.backend.last_request.logits_processing.grammar, log_level=0)
        return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()

    return [accepts(encoded(KIND, text)) for text in texts]


def tool(parameters, name="f", **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {json.dumps(arguments)}}}\n</tool_call>'


async def test_each_kind_of_structured_output_holds_the_answer_on_both_apis(qwen):
    schema = {"type": "array", "items": {"type": "integer"}}
    for kind, value, right, wrong in [
        ("choice", ["yes", 'a "b"\n\x7f/', "yes sir"], 'a "b"\n\x7f/', "ye"),
        ("regex", "^\\d+/\\/\n[a-c]$", "12//\nb", "12//\nbb"),
        ("grammar", 'root ::= "(" item ")"\nitem ::= [0-9]+ | root', "((1))", "((1)"),
        ("grammar", 'start: "a" NUMBER // a comment\n%import common.NUMBER', "a1.5", "a"),
        ("json", schema, "[1, 2]", '["a"]'),
        ("json", json.dumps(schema), "[]", "{}"),
    ]:
        await qwen.post(TEXT, prompt="a", **{f"guided_{kind}": value})
        assert allowed(qwen, right, wrong) == [True, False]
        await qwen.post(CHAT, messages=HELLO, structured_outputs={kind: value})
        assert allowed(qwen, right, f"<think>hm</think>{right}", wrong) == [True, True, False]
        if kind != "json":
            await qwen.stub.Complete(
                pb.GenerateRequest(prompt="a", **{kind: {"texts": value} if kind == "choice" else value})
            )
            assert allowed(qwen, right, wrong) == [True, False]

    for fields, complaint in [
        ({"guided_choice": []}, "guided_choice must not be empty"),
        ({"guided_regex": "a(?!b)"}, "guided_regex cannot be enforced: .*look-around"),
        ({"guided_grammar": 'root ::= "a" missing'}, "guided_grammar cannot be enforced: .*missing"),
        ({"guided_grammar": "start: ("}, "guided_grammar cannot be enforced"),
        ({"guided_json": "{"}, "guided_json is not valid JSON"),
        (
            {"structured_outputs": {"regex": "a", "choice": ["a"]}},
            "choice and structured_outputs.regex are both",
        ),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "and response_format are both"),
    ]:
        with pytest.raises(Refused, match=complaint):
            await qwen.post(TEXT, prompt="a", **fields)


async def test_what_cannot_be_enforced_is_passed_over_unless_the_schema_is_strict(qwen):
    properties = {
        "path": LOOKAHEAD,
        "n": {"type": "integer"},
        "odd": {"type": "float"},
        "far": {"$ref": "urn:a"},
    }
    schema = {"type": "object", "properties": properties, "required": ["path"]}
    await qwen.post(CHAT, messages=HELLO, tools=[tool({}, "g"), tool(schema)], parallel_tool_calls=False)
    arguments = [{"path": ".A", "odd": 1.5, "far": []}, {"path": 1}, {"path": "a", "n": "a"}]
    assert allowed(qwen, *map(call, arguments)) == [True, False, False]
    assert json.dumps(LOOKAHEAD) in last_prompt(qwen)

    strict = tool({"properties": {"path": LOOKAHEAD}}, "read", strict=True)
    with pytest.raises(Refused, match=r"keyword pattern in properties.path of the tool read .*look-around"):
        await qwen.post(CHAT, messages=HELLO, tools=[tool(schema), strict])

    def formatted(schema, **more):
        return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **more}}

    await qwen.post(CHAT, messages=HELLO, response_format=formatted(LOOKAHEAD))
    assert allowed(qwen, '".A"', "1") == [True, False]
    await qwen.stub.Complete(
        pb.GenerateRequest(prompt="a", json_schema=json.dumps(LOOKAHEAD), lenient_schema=True)
    )
    with pytest.raises(Refused, match="keyword pattern in the schema"):
        await qwen.post(CHAT, messages=HELLO, response_format=formatted(LOOKAHEAD, strict=True))
    with pytest.raises(Refused, match=r"keyword type .*Invalid type: strong.*correct it"):
        await qwen.post(CHAT, messages=HELLO, response_format=formatted({"type": "strong"}))


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]


async def test_a_tagged_union_is_accepted_and_its_tag_is_always_written(qwen):
    for more in ({}, {"strict": True}):
        form = {
            "type": "json_schema",
            "json_schema": {"name": "a", "schema": Home.model_json_schema(), **more},
        }
        await qwen.post(CHAT, messages=HELLO, response_format=form)
        assert allowed(qwen, '{"pet": {"kind": "cat", "lives": 9}}', '{"pet": {"lives": 9}}') == [True, False]


async def test_a_tool_that_lists_no_parameters_gets_none(qwen):
    for parameters in ({}, {"type": "object"}, {"properties": {}}, None):
        await qwen.post(CHAT, messages=HELLO, tools=[tool(parameters)], tool_choice="required")
        assert allowed(qwen, call({}), call({"a": 1})) == [True, False]


async def test_what_the_spec_allows_or_cannot_change_the_answer_is_accepted(qwen):
    past = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {"city": "Bern"}}}
    messages = [
        {"role": "user", "content": "hello", "cache_control": {"type": "ephemeral"}},
        {"role": "assistant", "content": None},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "never"}], "refusal": None},
        {"role": "assistant", "refusal": "no way", "tool_calls": [past], "provider_specific_fields": {}},
    ]
    fields = {"reasoning_effort": "low", "add_generation_prompt": True, "top_p": 0, "verbosity": "low"}
    fields |= {"use_beam_search": False, "length_penalty": 1.0, "prompt_cache_options": {"ttl": "30m"}}
    [choice] = (await qwen.post(CHAT, messages=messages, logprobs=True, **fields))["choices"]
    assert choice["message"]["refusal"] is choice["logprobs"]["refusal"] is None
    assert all(text in last_prompt(qwen) for text in ("never", "no way", '"arguments": {"city": "Bern"}'))
    assert (qwen.backend.last_request.sampling.top_k, qwen.backend.last_request.sampling.top_p) == (1, 1)


async def test_every_field_at_fault_is_named_at_once(qwen):
    fields = {"audio": {"voice": "a"}, "use_beam_search": True, "seed": "a", "temprature": 1}
    for faults in (fields, {"temperature": -1, "top_p": 2}):
        with pytest.raises(Refused) as refusal:
            await qwen.post(CHAT, messages=HELLO, **faults)
        assert {fault.split()[0] for fault in str(refusal.value).split("; ")} == set(faults)


async def test_allowed_tools_custom_tools_and_the_old_functions(qwen):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [tool(None, "g")]}}
    await qwen.post(CHAT, messages=HELLO, tools=[tool({}), tool({}, "g")], tool_choice=choice)
    assert allowed(qwen, call({}, "g"), call({}), "hello") == [True, False, False]

    qwen.backend.play([*encoded(KIND, call({"input": 'say "a"'})), EOS])
    async with qwen.sdk() as sdk:
        ask = {"model": "org/tiny", "tools": [{"type": "custom", "custom": {"name": "f"}}]}
        message = (await sdk.chat.completions.create(messages=HELLO, **ask)).choices[0].message
        assert (message.tool_calls[0].custom.name, message.tool_calls[0].custom.input) == ("f", 'say "a"')
        chunks = await qwen.post(CHAT, messages=[*HELLO, message.model_dump()], stream=True, **ask)
        [streamed] = [each for chunk in chunks for each in chunk["choices"][0]["delta"].get("tool_calls", ())]
        assert streamed["custom"] == {"name": "f", "input": 'say "a"'}
        assert call({"input": 'say "a"'}) in last_prompt(qwen)

        ask = {"model": "org/tiny", "functions": [{"name": "f"}], "function_call": {"name": "f"}}
        [old] = (await sdk.chat.completions.create(messages=HELLO, **ask)).choices
        assert (old.finish_reason, old.message.function_call.name) == ("function_call", "f")
        result = {"role": "function", "name": "f", "content": "done"}
        await sdk.chat.completions.create(messages=[*HELLO, old.message, result], **ask)
        assert "</tool_call>[tool]done" in last_prompt(qwen)


async def test_a_custom_tools_regex_is_enforced_in_chats_and_in_responses(qwen):
    for regex in (r"^[0-9]+\$$", r"[0-9]+\$"):
        grammar = {"syntax": "regex", "definition": regex}
        custom = {"name": "f", "format": {"type": "grammar", "grammar": grammar}}
        for path, body in [
            (CHAT, {"messages": HELLO, "tools": [{"type": "custom", "custom": custom}]}),
            (
                RESPONSES,
                {
                    "input": "a",
                    "tools": [custom | {"type": "custom", "format": {"type": "grammar", **grammar}}],
                },
            ),
        ]:
            await qwen.post(path, **body)
            assert allowed(qwen, call({"input": "12$"}), call({"input": "12"})) == [True, False]


async def test_too_long_a_prompt_has_the_code_and_words_that_agents_look_for(server):
    async with server.sdk() as sdk:
        for content, max_tokens in [("a" * 99, None), ("a" * 9999, None), ("a", 60)]:
            with pytest.raises(
                openai.BadRequestError, match="maximum context length is 64 tokens"
            ) as refusal:
                messages = [{"role": "user", "content": content}]
                await sdk.chat.completions.create(model="org/tiny", messages=messages, max_tokens=max_tokens)
            assert refusal.value.code == "context_length_exceeded"


async def test_the_last_message_is_continued_however_that_is_asked(server):
    server.backend.play([EOS])
    messages = [*HELLO, {"role": "assistant", "content": "It is "}]
    expected = reference(KIND).apply_chat_template(messages, continue_final_message=True)["input_ids"]
    for fields in (
        {"continue_final_message": True},
        {"continue_final_message": True, "add_generation_prompt": False},
        {"chat_template_kwargs": {"continue_final_message": True, "add_generation_prompt": False}},
    ):
        await server.post(CHAT, messages=messages, **fields)
        assert server.backend.last_request.prompt_ids == expected
        assert (await server.post("/tokenize", messages=messages, **fields))["tokens"] == expected
    await server.stub.Complete(
        pb.GenerateRequest(chat={"messages": messages, "continue_final_message": True})
    )
    assert server.backend.last_request.prompt_ids == expected

    closed = reference(KIND).apply_chat_template(messages)["input_ids"]
    for fields in (
        {"add_generation_prompt": False},
        {"chat_template_kwargs": {"add_generation_prompt": False}},
    ):
        await server.post(CHAT, messages=messages, **fields)
        assert server.backend.last_request.prompt_ids == closed
    with pytest.raises(Refused, match="cannot both be true"):
        await server.post(CHAT, messages=messages, continue_final_message=True, add_generation_prompt=True)


async def test_leading_system_messages_are_joined_for_a_template_that_takes_one(server):
    server.backend.play([EOS])
    await server.ask(
        "http", [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}, *HELLO]
    )
    assert "[system] a\n\nb</s>" in last_prompt(server)


@pytest.mark.parametrize("way", WAYS)
async def test_the_stop_string_and_special_tokens_can_stay_in_the_text(server, way):
    server.backend.play([BOS, *tokens(KIND, "ok E", "N", "D x"), EOS])
    assert (await server.ask(way, stop=["END"], include_stop_str_in_output=True)).text == "ok END"
    assert (await server.ask(way, skip_special_tokens=False)).text == "<s>ok END x"
    both = await server.ask(way, HELLO, skip_special_tokens=False, include_stop_str_in_output=True)
    assert both.text == "<s>ok END x</s>"


async def test_a_prompt_is_truncated_from_the_left(server):
    server.backend.play([EOS])
    text = "abcdefghij" * 999
    ids = reference(KIND).encode(text)
    for prompt in (text, ids):
        reply = await server.post(TEXT, prompt=prompt, truncate_prompt_tokens=3, echo=True)
        assert (server.backend.last_request.prompt_ids, reply["choices"][0]["text"]) == (ids[-3:], "hij")
        await server.post(TEXT, prompt=prompt, truncate_prompt_tokens=-1, max_tokens=4)
        assert server.backend.last_request.prompt_ids == ids[-60:]
    await server.post(CHAT, messages=HELLO, truncate_prompt_tokens=2)
    assert last_prompt(server) == "t]"
    request = pb.GenerateRequest(token_ids={"ids": ids}, truncate_prompt_tokens=5)
    assert (await server.stub.Complete(request)).usage.prompt_tokens == 5
    await server.post(TEXT, prompt="a", truncate_prompt_tokens=9, add_special_tokens=False)
    assert last_prompt(server) == "a"
    with pytest.raises(Refused, match="truncate_prompt_tokens must be at least 1"):
        await server.post(TEXT, prompt="a", truncate_prompt_tokens=0)


async def test_prompt_logprobs_have_vllms_shape(server):
    server.backend.play([*tokens(KIND, "ok"), EOS])
    [ten, eleven, ok] = [reference(KIND).decode([10]), reference(KIND).decode([11]), *tokens(KIND, "ok")]
    best = {"10": {"logprob": -0.25, "rank": 1, "decoded_token": ten}}
    second = {"11": {"logprob": -0.5, "rank": 2, "decoded_token": eleven}}
    expected = [
        None,
        {str(ok): {"logprob": -101, "rank": None, "decoded_token": "ok"}} | best | second,
        best | second,
    ]
    ask = {"prompt": [BOS, ok, 10], "prompt_logprobs": 2}
    choices = (await server.post(TEXT, n=2, **ask))["choices"]
    assert [(c["prompt_logprobs"], c["text"], c["logprobs"]) for c in choices] == [(expected, "ok", None)] * 2
    assert (await server.post(TEXT, stream=True, **ask))[0]["choices"][0]["prompt_logprobs"] == expected
    [echoed] = (await server.post(TEXT, echo=True, logprobs=0, **ask))["choices"]
    assert (echoed["prompt_logprobs"], echoed["logprobs"]["top_logprobs"][1]) == (expected, {"ok": -101})
    chat = await server.post(CHAT, messages=HELLO, prompt_logprobs=0)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]

    request = pb.GenerateRequest(token_ids={"ids": ask["prompt"]}, prompt_logprobs=1)
    response = await server.stub.Complete(request)
    assert [(entry.logprob, len(entry.top)) for entry in response.prompt_logprobs] == [
        (0, 0),
        (-101, 1),
        (-102, 1),
    ]
    assert (response.text, list(response.logprobs)) == ("ok", [])
    with pytest.raises(grpc.RpcError, match="prompt_logprobs must be from 0 to 20"):
        await server.stub.Complete(pb.GenerateRequest(prompt="a", prompt_logprobs=21))


async def test_a_priority_above_zero_yields_to_other_requests(server):
    server.backend.play([EOS])
    for priority in (-1, 0, 1):
        await server.post(TEXT, prompt="a", priority=priority)
    assert [stream.request.background for stream in server.backend.streams] == [False, False, True]
