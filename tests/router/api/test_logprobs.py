import asyncio
import math

import pytest

from protos.inference_pb2 import FINISH_REASON_LENGTH, GenerateRequest
from protos.worker_pb2 import Logprobs
from router.api.openai.logprobs import completion_columns
from router.inputs.request import GenerationRequest
from router.outputs.choice import LOGPROBS_SLICE_TOKENS, TokenWithLogprobs
from tests.router.api.harness import Refused, serving
from tests.support.fake_backend import HANG, FakeBackend
from tests.support.tokenizers import BOS, EOS, byte_tokens, make_service, one_shot, tokens

KIND = "byte_level"
OK, HELLO, WORLD = tokens(KIND, "ok", "hello", " world")
LIKELIEST = one_shot(KIND, [10])


def joined(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
    parts = [choice["logprobs"] for choice in choices if choice["logprobs"]]
    columns = {name: [item for part in parts for item in part[name]] for name in parts[0]}
    return "".join(choice["text"] for choice in choices), columns


@pytest.mark.parametrize("prompt", ["hello world", [BOS, HELLO, WORLD]])
async def test_echo_gives_logprobs_for_the_prompt_then_the_answer_streamed_or_not(server, prompt):
    server.backend.play([OK, EOS])
    body = {"prompt": prompt, "echo": True, "logprobs": 1}
    names, logprobs = ["<s>", "hello", " world", "ok", "</s>"], [None, -101, -102, -103, -104]
    tops = [
        logprob and {LIKELIEST: -0.25, name: logprob} for name, logprob in zip(names, logprobs, strict=True)
    ]
    columns = {"tokens": names, "token_logprobs": logprobs, "top_logprobs": tops}
    expected = ("hello worldok", columns | {"text_offset": [0, 0, 5, 11, 13]})
    assert joined([await server.post("/v1/completions", **body)]) == expected
    assert joined(await server.post("/v1/completions", **body, stream=True)) == expected


async def test_with_max_tokens_0_only_the_prompt_comes_back(server):
    server.backend.play([OK], HANG)
    whole = await server.post("/v1/completions", prompt="hello", echo=True, logprobs=0, max_tokens=0)
    text, columns = joined([whole])
    assert (text, columns["token_logprobs"], whole["choices"][0]["finish_reason"]) == (
        "hello",
        [None, -101],
        "length",
    )
    assert (whole["usage"]["completion_tokens"], server.backend.last_request.max_tokens) == (0, 1)

    request = GenerateRequest(prompt="hello", echo=True, logprobs=2, sampling={"max_tokens": 0})
    response = await server.stub.Complete(request)
    first, second = response.prompt_logprobs
    assert (response.text, response.finish_reason) == ("hello", FINISH_REASON_LENGTH)
    assert not (response.token_ids or response.logprobs or first.HasField("logprob"))
    assert (second.token_id, second.token, second.logprob) == (HELLO, b"hello", -101)
    assert [(top.token_id, top.logprob) for top in second.top] == [(10, -0.25), (11, -0.5)]


async def test_echo_alone_asks_for_no_logprobs(server):
    server.backend.play([OK, EOS])
    [choice] = (await server.post("/v1/completions", prompt="a</s>é", echo=True))["choices"]
    assert (choice["text"], choice["logprobs"]) == ("a</s>éok", None)
    assert server.backend.last_request.prompt_top_logprobs is None


async def test_prompt_logprobs_are_computed_once_for_all_choices_even_if_another_starts_first(server):
    server.backend.play([EOS])
    server.backend.scripts[0] = [*[ready := asyncio.Event()] * 9, [EOS]]
    ready.set()
    whole = await server.post("/v1/completions", prompt="hello", echo=True, logprobs=1, n=2)
    assert joined([whole], 0) == joined([whole], 1)
    assert [stream.request.prompt_top_logprobs for stream in server.backend.streams] == [1, None]


async def test_chat_logprobs_have_bytes_and_end_with_a_stop_string(server):
    ids = [*byte_tokens(KIND, "é".encode()), OK]
    server.backend.script = [[*ids, HELLO], HANG]
    ask = {"model": "org/tiny", "messages": [{"role": "user", "content": "a"}], "stop": "k"}
    async with server.sdk() as sdk:
        whole = await sdk.chat.completions.create(**ask, logprobs=True, top_logprobs=2)
        async with sdk.chat.completions.stream(**ask, logprobs=True, top_logprobs=2) as stream:
            chunks = [event.chunk async for event in stream if event.type == "chunk"]
    content = whole.choices[0].logprobs.content
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == content
    assert [(e.token, bytes(e.bytes)) for e in content] == [
        (r"bytes:\xc3", b"\xc3"),
        (r"bytes:\xa9", b"\xa9"),
        ("ok", b"ok"),
    ]
    assert [entry.logprob + whole.usage.prompt_tokens for entry in content] == [-100, -101, -102]
    assert [top.logprob for top in content[0].top_logprobs] == [-0.25, -0.5]

    response = await server.stub.Complete(GenerateRequest(prompt="a", logprobs=0, sampling={"stop": ["k"]}))
    assert [entry.token_id for entry in response.logprobs] == list(response.token_ids) == ids


def test_of_two_tokens_with_one_name_the_likelier_is_listed_and_infinity_is_a_number():
    logprobs = Logprobs(logprob=-math.inf, top_ids=[1, 2], top_logprobs=[-1, -2])
    columns = completion_columns([TokenWithLogprobs(3, 0, logprobs)], {1: b"a", 2: b"a", 3: b"b"})
    assert (columns["top_logprobs"], columns["token_logprobs"]) == ([{"a": -1, "b": -9999}], [-9999])


async def test_a_backlog_of_logprobs_comes_in_slices_and_others_run_between_them():
    backend, turns = FakeBackend(), []
    backend.script = [[OK] * 999 + [EOS]]
    request = GenerationRequest(prompts=[[OK] * 1000], echo=True, logprobs=20)
    with await make_service(backend, max_model_len=4096).start(request) as generation:
        async for delta in generation:
            assert len(delta.logprobs) <= LOGPROBS_SLICE_TOKENS
            asyncio.get_running_loop().call_soon(turns.append, len(delta.logprobs))
    assert sum(turns) >= 2000 - LOGPROBS_SLICE_TOKENS


async def test_a_body_of_many_writes_is_whole_and_an_echo_too_large_is_refused():
    async with serving(max_model_len=4096) as server:
        server.backend.play([EOS])
        body = {"prompt": [OK] * 2000, "echo": True, "logprobs": 20}
        text, columns = joined([await server.post("/v1/completions", **body)])
        assert (text, columns["text_offset"]) == ("ok" * 2000, list(range(0, 4001, 2)))
        with pytest.raises(Refused, match="echo would return more"):
            await server.post("/v1/completions", **body, n=128)
