import asyncio

import openai
import pytest

from cluster.errors import Overloaded, Unavailable
from router.api.openai.chat import MAX_CONTENT_PARTS
from router.api.openai.requests import read_completion
from router.inputs.validation import MAX_BODY_BYTES
from tests.router.api.harness import PATIENCE_S, events, serving
from tests.support.fake_backend import TIMINGS
from tests.support.tokenizers import EOS, byte_tokens, reference, tokens

KIND = "byte_level"
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
async def sdk(server):
    async with server.sdk() as client:
        server.backend.play([*tokens(KIND, "hello", " world"), EOS])
        yield client


async def error_of(request, status):
    async with request as response:
        assert response.status == status
        error = (await response.json())["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


async def test_the_sdk_completes_and_lists_models(sdk):
    [model] = (await sdk.models.list()).data
    assert (model.id, model.max_model_len) == ("org/tiny", 64)
    assert (await sdk.models.retrieve("org/tiny")).id == "org/tiny"
    with pytest.raises(openai.NotFoundError):
        await sdk.models.retrieve("other")

    completion = await sdk.completions.create(model=model.id, prompt="hello")
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == ("hello world", "stop")
    assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (2, 5)
    assert completion.timings == TIMINGS


async def test_the_sdk_chats_and_sends_the_answer_back(sdk):
    message = (await sdk.chat.completions.create(model="org/tiny", messages=HELLO)).choices[0].message
    assert (message.role, message.content) == ("assistant", "hello world")
    async with sdk.chat.completions.stream(
        model="org/tiny", messages=[HELLO[0], message.model_dump()], stream_options={"include_usage": True}
    ) as stream:
        final = await stream.get_final_completion()
    assert (final.choices[0].message.role, final.choices[0].message.content) == ("assistant", "hello world")
    assert final.usage.completion_tokens == 3


async def test_the_sdk_raises_when_a_stream_fails(sdk, server):
    server.backend.play(tokens(KIND, "hello"), Unavailable("the worker died"))
    stream = await sdk.chat.completions.create(model="org/tiny", messages=HELLO, stream=True)
    assert (await anext(stream)).choices[0].delta.content == "hello"
    with pytest.raises(openai.APIError, match="the worker died"):
        await anext(stream)


async def test_usage_is_streamed_only_when_asked_for(server):
    server.backend.play([*tokens(KIND, "ok"), EOS])
    body = {"prompt": "hello", "stream": True}
    async with server.http.post("/v1/completions", json=body) as response:
        assert response.content_type == "text/event-stream"
        *chunks, done = events(await response.text())
    assert done == "[DONE]"
    assert [set(chunk) for chunk in chunks] == [{"id", "object", "created", "model", "choices"}] * 2
    assert "token_ids" not in chunks[0]["choices"][0]

    body["stream_options"] = {"include_usage": True}
    async with server.http.post("/v1/completions", json=body) as response:
        *chunks, totals, done = events(await response.text())
    assert [chunk["usage"] for chunk in chunks] == [None, None]
    assert (totals["choices"], totals["usage"]["total_tokens"], totals["timings"]) == ([], 4, TIMINGS)


async def test_no_text_can_break_an_event(server):
    text = "\n\ndata: \r\x85\u2028\u2029"
    server.backend.play([*byte_tokens(KIND, text.encode()), EOS])
    assert (await server.ask("http-stream", max_tokens=30)).text == text


async def test_default_lengths(server):
    server.backend.play([EOS])
    await server.ask("http", "hello")
    assert server.backend.last_request.max_tokens == 16
    await server.ask("http", HELLO)
    assert server.backend.last_request.max_tokens == 64 - len(server.backend.last_request.prompt_ids)
    await server.ask("http", HELLO, max_completion_tokens=3)
    assert server.backend.last_request.max_tokens == 3


async def test_text_parts_are_kept_in_order_and_developer_is_system(server):
    server.backend.play([EOS])
    parts = [{"type": "text", "text": "hello"}, {"type": "text", "text": " world"}]
    await server.ask("http", [{"role": "developer", "content": parts}])
    same = [{"role": "system", "content": "hello world"}]
    expected = reference(KIND).apply_chat_template(same, add_generation_prompt=True)["input_ids"]
    assert server.backend.last_request.prompt_ids == expected


async def test_neutral_null_and_harmless_fields_pass(server):
    server.backend.play([EOS])
    neutral = {"n": 1, "echo": False, "logprobs": False, "presence_penalty": 0.0, "repetition_penalty": 1.0}
    neutral |= {"tools": [], "logit_bias": {}, "response_format": {"type": "text"}, "min_tokens": 0}
    others = {
        "seed": None,
        "stop": None,
        "anything": None,
        "user": "ann",
        "metadata": {"a": "b"},
        "store": True,
    }
    for prompt in (["hello"], [[5, 6]], HELLO):
        assert (await server.ask("http", prompt, **neutral, **others)).finish == "stop"


async def test_unsupported_and_mistyped_fields_are_refused_by_name(server):
    bad = {
        "n": [0, True],
        "best_of": [2],
        "suffix": ["a"],
        "logprobs": [21, True],
        "echo": [1],
        "presence_penalty": ["0.5"],
        "min_tokens": [1.5],
        "logit_bias": [{"a": 1}, {"-5": 1}, {"٥": 1}, {"5": True}, {"9" * 5000: 1}, []],
        "tools": [[{"type": "function"}]],
        "response_format": ["json"],
        "cache_salt": [5],
        "temprature": [0],
        "prompt": [
            None,
            5,
            ["a", 5],
            ["a", ""],
            ["a"] * 1025,
            [5, True],
            [5, 1.5],
            [5, "a"],
            [10**30],
            [[]],
            {},
        ],
        "max_tokens": [True, 1.5, "5", 10**30],
        "temperature": [True, "0", 10**30, []],
        "seed": [False, 2**63, 2**64],
        "stop": [5, [5], ""],
        "stop_token_ids": [5, [True]],
        "stream": [1, "true"],
        "stream_options": [True],
        "model": [5],
    }
    for field, values in bad.items():
        for value in values:
            error = await error_of(
                server.http.post("/v1/completions", json={"prompt": "a", field: value}), 400
            )
            assert (error["param"], field in error["message"]) == (field, True), value
    assert not server.backend.streams


async def test_bad_messages_are_refused_by_path(server):
    image = {"type": "image_url", "image_url": {"url": "data:,"}}
    text = {"type": "text", "text": ""}
    for fields, param in [
        ({}, "messages"),
        ({"messages": ["hello"]}, "messages[0]"),
        ({"messages": [{"content": "a"}]}, "messages[0].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": [text, image]}]}, "messages[0].content[1].type"),
        ({"messages": [{"role": "user", "content": [text] * (MAX_CONTENT_PARTS + 1)}]}, "messages"),
        (
            {"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
        ({"messages": HELLO, "max_tokens": 1, "max_completion_tokens": 2}, "max_completion_tokens"),
    ]:
        assert (await error_of(server.http.post("/v1/chat/completions", json=fields), 400))["param"] == param


async def test_malformed_bodies(server):
    def nested(levels):
        return b'{"prompt": "a", "metadata": %b}' % (b"[" * (levels - 1) + b"]" * (levels - 1))

    for body in [
        b"",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b'{"prompt": "a", "top_p": 1e999}',
        b'{"prompt": "a", "seed": %b}' % (b"9" * 5000),
        nested(1025),
        nested(100_000),
    ]:
        await error_of(server.http.post("/v1/completions", data=body), 400)
    assert read_completion(nested(1024)).request.prompts == ["a"]


async def test_a_body_of_unstated_length_is_cut_off_at_the_limit(server):
    async def pieces():
        for _ in range(MAX_BODY_BYTES // 2**20 + 1):
            yield b" " * 2**20

    await error_of(server.http.post("/v1/completions", data=pieces()), 413)


async def test_a_client_that_leaves_during_its_upload_is_no_error(server, caplog):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.listeners.http_port)
    writer.write(
        b"POST /v1/completions HTTP/1.1\r\nhost: a\r\nexpect: 100-continue\r\ncontent-length: 9\r\n\r\n"
    )
    assert b"100 Continue" in await reader.readline()
    writer.close()
    await asyncio.wait_for(server.listeners.stop(PATIENCE_S), PATIENCE_S)
    assert not caplog.records


async def test_unknown_routes_and_a_full_queue(server):
    await error_of(server.http.get("/v1/nothing"), 404)
    await error_of(server.http.get("/v1/completions"), 405)
    server.backend.refusal = Overloaded("full")
    async with server.http.post("/v1/completions", json={"prompt": "a"}) as response:
        assert (response.status, response.headers["Retry-After"]) == (429, "1")


async def test_health_metrics_and_cluster(server):
    async with server.http.get("/health") as response:
        assert response.status == 200
    async with server.http.get("/metrics") as response:
        assert (response.content_type, await response.read()) == (
            "text/plain",
            await server.backend.metrics(),
        )
    async with server.http.get("/v1/cluster") as response:
        starting, ready = (await response.json())["workers"]
    assert set(starting) == set(ready)
    assert (starting["pids"], starting["kv_pages_held"]) == ([], 0)
    assert (ready["id"], ready["pids"], ready["kv_pages_held"]) == ("decode-a1b2", [4242], 41)

    server.backend.is_ready, server.backend.refusal = False, Unavailable("the control plane is away")
    await error_of(server.http.get("/health"), 503)
    await error_of(server.http.get("/v1/cluster"), 503)


async def test_only_health_needs_no_key():
    async with serving(api_key="s3cret") as server:
        async with server.http.get("/health") as response:
            assert response.status == 200
        for path in ("/metrics", "/v1/cluster", "/v1/models", "/v1/models/org/tiny"):
            await error_of(server.http.get(path), 401)
            async with server.http.get(path, headers={"Authorization": "Bearer s3cret"}) as response:
                assert response.status == 200
        await error_of(server.http.get("/v1/models/health"), 401)
        for path in ("/tokenize", "/detokenize"):
            await error_of(server.http.post(path, json={}), 401)


@pytest.mark.parametrize("include_usage", [False, True])
@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
    ],
)
async def test_chunks_of_text_alone_equal_those_that_are_built_whole(server, path, prompt, include_usage):
    server.backend.play([*byte_tokens("byte_level", 'a""\\\n\u2028é'.encode()), EOS])
    ask = {**prompt, "stream": True, "stream_options": {"include_usage": include_usage}}
    plain, built = await server.post(path, **ask), await server.post(path, **ask, return_token_ids=True)
    for chunk in built:
        for choice in chunk["choices"]:
            del choice["token_ids"]
    anonymous = {"id": "", "created": 0}
    assert [chunk | anonymous for chunk in plain] == [chunk | anonymous for chunk in built]
