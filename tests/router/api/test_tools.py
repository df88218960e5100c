"""Tools, schemas, template arguments and the tokenizer's endpoints, as clients use them."""

import json
from typing import Literal

import grpc
import openai
import pydantic
import pytest

from cluster.errors import SetupError
from protos import inference_pb2 as pb
from tests.router.api.harness import Refused, serving
from tests.support import templates
from tests.support.fake_backend import FakeBackend
from tests.support.tokenizers import BOS, EOS, VOCAB_SIZE, encoded, make_service, reference

KIND = "byte_level"
QUESTION = [{"role": "user", "content": "Rain?"}]
ARGUMENTS = '{"city": "Zürich", "unit": "C"}'
TAGGED = f'<tool_call>\n{{"name": "Weather", "arguments": {ARGUMENTS}}}\n</tool_call>'
BARE = f'<|python_tag|>{{"name": "Weather", "parameters": {ARGUMENTS}}}'


class Weather(pydantic.BaseModel):
    city: str
    unit: Literal["C", "F"] | None


ZURICH = Weather(city="Zürich", unit="C")
TOOL = openai.pydantic_function_tool(Weather)


@pytest.fixture
async def qwen(tmp_path):
    async with serving(
        max_model_len=2048, chat_template=templates.written(tmp_path, templates.QWEN)
    ) as server:
        server.backend.play([*encoded(KIND, f"ok\n{TAGGED}\n{TAGGED}"), EOS])
        yield server


def last_prompt(server):
    return reference(KIND).decode(server.backend.last_request.prompt_ids)


@pytest.mark.parametrize(
    ("template", "text", "count"),
    [(templates.QWEN, f"{TAGGED}\n{TAGGED}", 2), (templates.LLAMA, BARE, 1), (None, TAGGED, 1)],
    ids=["qwen", "llama", "no tools in the template"],
)
async def test_the_sdk_gets_calls_whole_or_streamed_and_sends_results_back(tmp_path, template, text, count):
    path = template and templates.written(tmp_path, template)
    async with serving(max_model_len=2048, chat_template=path) as server, server.sdk() as sdk:
        server.backend.play([*encoded(KIND, text), EOS])
        ask = {"model": "org/tiny", "tools": [TOOL]}
        whole = await sdk.chat.completions.parse(messages=QUESTION, **ask)
        async with sdk.chat.completions.stream(messages=QUESTION, **ask) as stream:
            streamed = await stream.get_final_completion()
        for [choice] in (whole.choices, streamed.choices):
            assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
            assert [call.function.parsed_arguments for call in choice.message.tool_calls] == [ZURICH] * count
            result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "drizzle"}
            await sdk.chat.completions.create(messages=[*QUESTION, choice.message, result], **ask)
            assert all(part in last_prompt(server) for part in ('"unit": {"anyOf"', ARGUMENTS, "drizzle"))


async def test_likewise_over_grpc(qwen):
    tool = {"name": "Weather", "parameters_json": json.dumps(Weather.model_json_schema())}
    request = pb.GenerateRequest(chat={"messages": QUESTION, "tools": [tool]})
    whole = await qwen.stub.Complete(request)
    assert (whole.text, whole.finish_reason) == ("ok", pb.FINISH_REASON_TOOL_CALLS)
    assert [(c.index, c.name, c.arguments) for c in whole.tool_calls] == [
        (i, "Weather", ARGUMENTS) for i in (0, 1)
    ]
    assert qwen.backend.last_request.logits_processing is None

    request.chat.messages.add(role="assistant", tool_calls=whole.tool_calls)
    request.chat.messages.add(role="tool", content="drizzle", tool_call_id=whole.tool_calls[0].id)
    request.chat.tool_name = "Weather"
    pieces = [piece async for message in qwen.stub.Generate(request) for piece in message.tool_calls]
    assert "".join(piece.arguments for piece in pieces if piece.index == 1) == ARGUMENTS
    assert [piece.name for piece in pieces if piece.id] == ["Weather"] * 2
    assert f"{TAGGED}[tool]drizzle" in last_prompt(qwen)
    assert "Weather" in qwen.backend.last_request.logits_processing.grammar


async def test_a_call_that_is_cut_ends_with_length_and_without_tools_it_is_text(qwen):
    [choice] = (await qwen.post("/v1/chat/completions", messages=QUESTION, tools=[TOOL], max_tokens=45))[
        "choices"
    ]
    assert choice["finish_reason"] == "length"
    assert ARGUMENTS.startswith(choice["message"]["tool_calls"][0]["function"]["arguments"])
    whole = await qwen.post("/v1/chat/completions", messages=QUESTION, tools=[TOOL], tool_choice="none")
    assert (whole["choices"][0]["finish_reason"], qwen.backend.last_request.logits_processing) == (
        "stop",
        None,
    )
    assert "Weather" not in last_prompt(qwen)


async def test_bad_tools_and_formats_are_refused_by_name(qwen):
    def tool(**function):
        return {"tools": [{"type": "function", "function": {"name": "f", **function}}]}

    deep = json.loads('{"a":' * 300 + "1" + "}" * 300)
    for fields, complaint in [
        (tool(name='a"b'), "tools has the name"),
        ({"tools": [TOOL, TOOL]}, "twice"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type"),
        (tool(parameters=deep), "64 levels"),
        (tool(parameters={"not": {}}, strict=True), "tools cannot be enforced"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "any"}, "tool_choice must be"),
        (tool() | {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "not in tools"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is required"),
        ({"response_format": {"type": "regex"}}, "response_format.type"),
        ({"chat_template_kwargs": {"messages": []}}, "must not set messages"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"echo": True}, "echo is for prompts"),
    ]:
        with pytest.raises(Refused, match=complaint) as refusal:
            await qwen.post("/v1/chat/completions", messages=QUESTION, **fields)
        assert refusal.value.status == 400
    assert not qwen.backend.streams


async def test_both_apis_send_the_same_grammar_for_what_the_sdk_parses(qwen):
    qwen.backend.play([*encoded(KIND, ARGUMENTS), EOS])
    async with qwen.sdk() as sdk:
        answer = await sdk.chat.completions.parse(
            model="org/tiny", messages=QUESTION, response_format=Weather
        )
    assert answer.choices[0].message.parsed == ZURICH
    await qwen.stub.Complete(
        pb.GenerateRequest(
            chat={"messages": QUESTION}, json_schema=json.dumps(TOOL["function"]["parameters"])
        )
    )
    await qwen.post("/v1/completions", prompt="a", response_format={"type": "json_object"})
    await qwen.stub.Complete(pb.GenerateRequest(prompt="a", json_object=True))
    grammars = [stream.request.logits_processing.grammar for stream in qwen.backend.streams]
    assert grammars[0] == grammars[1] != grammars[2] == grammars[3]


async def test_template_arguments_and_tokenize_give_what_generation_would_get(qwen):
    kwargs = {"thinking": True}
    await qwen.post("/v1/chat/completions", messages=QUESTION, tools=[TOOL], chat_template_kwargs=kwargs)
    ids = qwen.backend.last_request.prompt_ids
    assert last_prompt(qwen).endswith("[assistant]<think>")
    counted = await qwen.post("/tokenize", messages=QUESTION, tools=[TOOL], chat_template_kwargs=kwargs)
    assert counted == {"tokens": ids, "count": len(ids), "max_model_len": 2048}

    chat = {"messages": QUESTION, "template_kwargs_json": json.dumps(kwargs)}
    response = await qwen.stub.Tokenize(pb.TokenizeRequest(chat=chat))
    assert (reference(KIND).decode(list(response.token_ids)), response.max_model_len) == (
        "[user]Rain?[assistant]<think>",
        2048,
    )


async def test_text_goes_to_tokens_and_back_whatever_the_context(server):
    text = "é 漢 hello</s>" * 200
    ids = reference(KIND).encode(text)
    assert (await server.post("/tokenize", prompt=text))["tokens"] == ids
    assert (await server.post("/tokenize", prompt=text, add_special_tokens=False))["tokens"] == ids[1:]
    assert (await server.stub.Tokenize(pb.TokenizeRequest(prompt=""))).token_ids == [BOS]
    assert await server.post("/detokenize", tokens=ids) == {"prompt": f"<s>{text}"}
    assert (await server.stub.Detokenize(pb.DetokenizeRequest(token_ids=ids[1:]))).text == text
    with pytest.raises(Refused, match="outside the vocabulary"):
        await server.post("/detokenize", tokens=[-1])
    with pytest.raises(grpc.RpcError, match="outside the vocabulary"):
        await server.stub.Detokenize(pb.DetokenizeRequest(token_ids=[VOCAB_SIZE]))


@pytest.mark.parametrize(
    ("source", "complaint"), [(None, "cannot read"), (" ", "empty"), ("{% if", "compile")]
)
def test_a_bad_template_file_is_a_setup_error(tmp_path, source, complaint):
    path = templates.written(tmp_path, source) if source else str(tmp_path / "missing")
    with pytest.raises(SetupError, match=complaint):
        make_service(FakeBackend(), chat_template=path)
