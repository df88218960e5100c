"""Anthropic's Messages API, through its SDK and against the SDK's types."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from cluster.errors import Overloaded, Unavailable
from tests.router.api.agents import (
    CONTEXT,
    KIND,
    MODEL,
    ZURICH,
    Weather,
    call_text,
    last_prompt,
    post,
    say,
    thinking_server,
)
from tests.support.tokenizers import encoded

PATH = "/v1/messages"
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
QUESTION = [{"role": "user", "content": "Rain?"}]
ASKED = {"model": MODEL, "max_tokens": 1000, "messages": QUESTION}
TOOL = {"name": "Weather", "input_schema": Weather.model_json_schema()}
THINKING = {"type": "enabled", "budget_tokens": 1024}


@pytest.fixture
async def server(tmp_path):
    async with thinking_server(tmp_path) as running:
        yield running


def client_for(server, **key):
    return anthropic.AsyncAnthropic(
        base_url=f"http://127.0.0.1:{server.listeners.http_port}",
        max_retries=0,
        http_client=anthropic.DefaultAsyncHttpxClient(trust_env=False),
        _strict_response_validation=True,
        **key or {"api_key": "unused"},
    )


@pytest.fixture
async def sdk(server):
    async with client_for(server) as client:
        yield client


def comparable(message):
    blocks = [
        block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content
    ]
    return blocks, message.stop_reason, message.stop_sequence, message.usage


async def ask(sdk, **fields):
    """Asks whole and streamed, which must agree."""
    whole = await sdk.messages.create(**ASKED | fields)
    async with sdk.messages.stream(**ASKED | fields) as stream:
        streamed = await stream.get_final_message()
    assert comparable(streamed) == comparable(whole)
    return streamed


async def test_the_sdk_makes_a_round_trip_with_thinking(server, sdk):
    say(server, f"<think>Hm.</think>Looking.{call_text()}{call_text()}")
    asked = {"system": "Be brief.", "tools": [TOOL], "thinking": THINKING}
    message = await ask(sdk, **asked)
    thought, text, *calls = message.content
    assert (thought.thinking, text.text, message.stop_reason) == ("Hm.", "Looking.", "tool_use")
    assert [call.input for call in calls] == [ZURICH] * 2
    results = [
        {"type": "text", "text": "Go on."},
        {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "wet"}]},
        {"type": "tool_result", "tool_use_id": calls[1].id, "content": "late", "is_error": True},
    ]
    history = [
        *QUESTION,
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results},
    ]
    say(server, "Yes.")
    answer = await ask(sdk, messages=history, **asked)
    assert (answer.content[0].text, answer.stop_reason) == ("Yes.", "end_turn")
    assert last_prompt(server).endswith(
        f"[system]Be brief.</s>[user]Rain?</s>[assistant]<think>Hm.</think>Looking.{call_text() * 2}</s>"
        "[tool]wet</s>[tool]Error: late</s>[user]Go on.</s>[assistant]"
    )
    counted = await sdk.messages.count_tokens(model=MODEL, messages=history, **asked)
    assert counted.input_tokens == answer.usage.input_tokens == len(server.backend.last_request.prompt_ids)


async def test_the_events_come_in_anthropics_order_and_cached_tokens_are_apart(server):
    say(server, f"<think>a</think>b{call_text()}")
    server.backend.cached_tokens = 16
    body = ASKED | {"tools": [TOOL], "thinking": THINKING}
    _, events = await post(server, f"{PATH}?beta=true", body | {"stream": True})
    kinds = [
        getattr(getattr(event, "delta", event), "type", event.type)
        for event in map(EVENT.validate_python, events)
    ]
    assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "content_block_stop"),
        *("content_block_start", "input_json_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    whole = Message.model_validate((await post(server, PATH, body))[1])
    uncached = len(server.backend.last_request.prompt_ids) - 16
    for usage in (events[0]["message"]["usage"], events[-2]["usage"], whole.usage.model_dump()):
        assert (usage["input_tokens"], usage["cache_read_input_tokens"]) == (uncached, 16)


async def test_the_billing_line_does_not_reach_the_prompt(server, sdk):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    line = "x-anthropic-billing-header: cc_version=2.1.1; cch={};"
    for system in ([text(line.format(1)), text("a"), text("b")], line.format(2) + "\n\na\n\nb"):
        await ask(sdk, system=system, metadata={"user_id": "u"})
        assert last_prompt(server).startswith("[system]a\n\nb</s>[user]Rain?")
    await ask(sdk, system=line)
    assert last_prompt(server).startswith("[user]Rain?")


async def test_thinking_is_off_unless_asked_for_and_omitted_thinking_returns_in_its_signature(server, sdk):
    await ask(sdk)
    assert last_prompt(server).endswith("[assistant]<think></think>")
    say(server, "<think>Hm, é.</think>ok")
    thinking = {"type": "adaptive", "display": "omitted"}
    message = await ask(sdk, thinking=thinking)
    assert (message.content[0].thinking, message.content[1].text) == ("", "ok")
    content = [{"type": "redacted_thinking", "data": "EmwK"}, *message.content]
    await ask(
        sdk, thinking=thinking, messages=[*QUESTION, {"role": "assistant", "content": content}, *QUESTION]
    )
    assert last_prompt(server).endswith("<think>Hm, é.</think>ok</s>[user]Rain?</s>[assistant]")


async def test_each_way_of_stopping_has_its_reason(server, sdk):
    say(server, "ok END x")
    stopped = await ask(sdk, stop_sequences=["never", "END"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "ok ",
        "stop_sequence",
        "END",
    )
    say(server, call_text())
    cut = await ask(sdk, tools=[TOOL], max_tokens=len(encoded(KIND, call_text())) - 6)
    assert (cut.content[0].input, cut.stop_reason) == ({"city": "Zürich"}, "max_tokens")
    say(server, "x" * 100)
    full = await ask(sdk, system="x" * (CONTEXT - 100))
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.input_tokens + full.usage.output_tokens == CONTEXT


async def test_a_last_message_from_the_assistant_is_continued(server, sdk):
    document = {
        "type": "document",
        "title": "T",
        "source": {"type": "text", "media_type": "text/plain", "data": "D"},
    }
    await ask(
        sdk, messages=[{"role": "user", "content": [document]}, {"role": "assistant", "content": "It is"}]
    )
    assert last_prompt(server) == "[user]T\n\nD</s>[assistant]It is"


async def test_a_format_or_a_forced_tool_reaches_the_grammar(server, sdk):
    say(server, json.dumps(ZURICH))
    assert (await sdk.messages.parse(**ASKED, output_format=Weather)).parsed_output == Weather(**ZURICH)
    assert "unit" in server.backend.last_request.logits_processing.grammar
    tools = [TOOL, {"name": "other", "input_schema": {"type": "object"}}]
    for choice, names in [
        ({"type": "any"}, {"Weather", "other"}),
        ({"type": "tool", "name": "other"}, {"other"}),
    ]:
        await sdk.messages.create(**ASKED, tools=tools, tool_choice=choice)
        grammar = server.backend.last_request.logits_processing.grammar
        assert {tool["name"] for tool in tools if tool["name"] in grammar} == names
    await sdk.messages.create(**ASKED, tools=tools, tool_choice={"type": "none"})
    assert "Weather" not in last_prompt(server)


async def test_errors_have_anthropics_shape(server):
    image = {"role": "user", "content": [{"type": "image", "source": {}}]}
    invalid = 400, "invalid_request_error"
    for path, body, expected, words in [
        (PATH, {"max_tokens": None}, invalid, "max_tokens is required"),
        (PATH, {"messages": [image]}, invalid, "messages[0].content[0] has the type 'image'"),
        (PATH, {"messages": []}, invalid, "must not be empty"),
        (PATH, {"stop_sequences": [""]}, invalid, "stop_sequences"),
        (PATH, {"tools": [{"type": "web_search_20250305", "name": "a"}]}, invalid, "input_schema"),
        (PATH, {"tools": [TOOL], "tool_choice": {"type": "tool"}}, invalid, "tool_choice.name"),
        (PATH, {"system": "x" * CONTEXT}, invalid, f"tokens > {CONTEXT} maximum"),
        (f"{PATH}/count_tokens", {"model": "other"}, (404, "not_found_error"), "org/tiny"),
        (f"{PATH}/batches", {}, (404, "not_found_error"), "batches"),
    ]:
        status, reply = await post(server, path, ASKED | body)
        error = ErrorResponse.model_validate(reply).error
        assert (status, error.type) == expected and words in error.message


async def test_the_sdk_raises_for_a_full_queue_and_for_a_stream_that_fails(server, sdk):
    say(server, "xyz", Unavailable("no worker is left"))
    with pytest.raises(anthropic.APIStatusError, match="no worker is left") as failed:
        async with sdk.messages.stream(**ASKED) as stream:
            await stream.get_final_message()
    assert failed.value.body["error"]["type"] == "overloaded_error"
    server.backend.refusal = Overloaded("the queue is full")
    with pytest.raises(anthropic.RateLimitError) as raised:
        await sdk.messages.create(**ASKED)
    assert raised.value.response.headers["retry-after"] == "1"


async def test_the_key_may_come_in_either_header_and_a_model_by_another_name(tmp_path):
    async with thinking_server(tmp_path, api_key="s3cret", model_aliases=["claude"]) as server:
        for key in ({"api_key": "s3cret"}, {"auth_token": "s3cret"}):
            async with client_for(server, **key) as sdk:
                assert (await sdk.messages.create(**ASKED | {"model": "claude"})).content[0].text == "ok"
        for headers in ({}, {"x-api-key": "s3cre"}):
            status, reply = await post(server, PATH, ASKED, headers)
            assert (status, reply["type"], reply["error"]["type"]) == (401, "error", "authentication_error")


async def test_what_cannot_change_the_answer_is_accepted(server):
    fields = {
        "messages": [QUESTION[0] | {"cache_control": {"type": "ephemeral"}}],
        "thinking": THINKING | {"block_binding": {}},
        "billing_policy": {"type": "billing_policy"},
        "fallbacks": "default",
    }
    assert (await post(server, PATH, ASKED | fields))[0] == 200
