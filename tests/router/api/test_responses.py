"""OpenAI's Responses API, through its SDK and against the SDK's types."""

import asyncio
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from cluster.errors import Unavailable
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
from tests.router.api.harness import PATIENCE_S
from tests.support.fake_backend import HANG
from tests.support.tokenizers import EOS, encoded

PATH = "/v1/responses"
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
TOOL = {"type": "function", "name": "Weather", "parameters": Weather.model_json_schema()}
PATCH = {"type": "custom", "name": "patch"}


@pytest.fixture
async def server(tmp_path):
    async with thinking_server(tmp_path) as running:
        yield running


def without_ids(response):
    items = [{**item, "id": None, "call_id": None} for item in response["output"]]
    return {**response, "id": None, "created_at": None, "completed_at": None, "output": items}


async def ask(server, **body):
    """Asks whole and streamed. Both must have the SDK's types, and agree. Gives the response and events."""
    status, whole = await post(server, PATH, {"input": "Rain?", **body})
    assert status == 200, whole
    _, events = await post(server, PATH, {"input": "Rain?", **body, "stream": True})
    Response.model_validate(whole)
    assert [EVENT.validate_python(event).sequence_number for event in events] == list(range(len(events)))
    final = events[-1]["response"]
    assert without_ids(final) == without_ids(whole)
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final[
        "output"
    ]
    for index, item in enumerate(final["output"]):
        pieces = [event["delta"] for event in events if "delta" in event and event["output_index"] == index]
        text = item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))
        assert "".join(pieces) == text
    return whole, events


async def test_the_sdk_makes_a_round_trip_with_thinking_whole_or_streamed(server):
    asked = {"model": MODEL, "instructions": "Be brief.", "tools": [openai.pydantic_function_tool(Weather)]}
    question = [{"role": "user", "content": "Rain?"}]
    async with server.sdk() as sdk:
        say(server, f"<think>Hm.</think>Looking.{call_text()}{call_text()}")
        whole = await sdk.responses.parse(input=question, **asked)
        async with sdk.responses.stream(input=question, **asked) as stream:
            streamed = await stream.get_final_response()
        for response in (whole, streamed):
            thought, _, *calls = response.output
            assert (thought.content[0].text, response.output_text) == ("Hm.", "Looking.")
            assert [call.parsed_arguments for call in calls] == [Weather(**ZURICH)] * 2
            assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
            results = [{"type": "function_call_output", "call_id": c.call_id, "output": "wet"} for c in calls]
            say(server, json.dumps(ZURICH))
            history = [*question, *response.output, *results]
            answer = await sdk.responses.parse(input=history, text_format=Weather, **asked)
            assert answer.output_parsed == Weather(**ZURICH)
            assert "unit" in server.backend.last_request.logits_processing.grammar
            assert last_prompt(server).endswith(
                f"[system]Be brief.</s>[user]Rain?</s>[assistant]<think>Hm.</think>Looking."
                f"{call_text() * 2}</s>[tool]wet</s>[tool]wet</s>[assistant]"
            )


async def test_the_events_come_in_openais_order(server):
    say(server, f"<think>a</think>b{call_text(arguments={})}")
    server.backend.cached_tokens = 16
    response, events = await ask(server, tools=[TOOL], metadata={"a": "b"}, store=True)
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == [
        *("created", "in_progress"),
        *("output_item.added", "content_part.added", "reasoning_text.delta", "reasoning_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done"),
        *("content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    usage = response["usage"]
    assert usage["input_tokens"] == len(server.backend.last_request.prompt_ids)
    assert usage["input_tokens_details"]["cached_tokens"] == 16
    assert (response["metadata"], response["store"], response["tools"][0]["name"]) == (
        {"a": "b"},
        False,
        "Weather",
    )


async def test_the_items_do_not_depend_on_how_tokens_were_grouped(server):
    ids = [*encoded(KIND, f"<think>a</think>b{call_text()}c"), EOS]
    for cut in (len(ids) - 12, len(ids) - 1):
        server.backend.script = [ids[:20], ids[20:cut], ids[cut:]]
        response, _ = await ask(server, tools=[TOOL])
        _, before, call, after = response["output"]
        assert [item["content"][0]["text"] for item in (before, after)] == ["b", "c"]
        assert json.loads(call["arguments"]) == ZURICH


async def test_a_custom_tool_in_a_namespace_takes_free_text_and_returns_in_the_history(server):
    text = '*** Begin\n"é"'
    lark = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH"}
    tools = [{"type": "namespace", "name": "files", "description": "", "tools": [PATCH | {"format": lark}]}]
    say(server, written := call_text("files__patch", {"input": text}))
    response, _ = await ask(server, tools=tools)
    [call] = response["output"]
    assert [call[key] for key in ("type", "namespace", "name", "input")] == [
        "custom_tool_call",
        "files",
        "patch",
        text,
    ]
    result = {
        "type": "custom_tool_call_output",
        "call_id": call["call_id"],
        "output": [{"type": "input_text", "text": "done"}],
    }
    await ask(server, tools=tools, input=[{"role": "user", "content": "Go"}, call, result])
    assert "start: PATCH" in last_prompt(server) and f"{written}</s>[tool]done" in last_prompt(server)


async def test_tool_choice_and_a_custom_tools_regex_reach_the_grammar(server):
    digits = PATCH | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]+"}}
    only_weather = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "Weather"}],
    }
    for choice, present, absent in [
        ({"type": "custom", "name": "patch"}, "[0-9]+", "Weather"),
        (only_weather, "Weather", "patch"),
    ]:
        response, _ = await ask(server, tools=[TOOL, digits], tool_choice=choice)
        grammar = server.backend.last_request.logits_processing.grammar
        assert present in grammar and absent not in grammar
        assert response["tool_choice"] == choice


async def test_thinking_returns_from_its_encrypted_content_and_effort_none_turns_it_off(server):
    say(server, "<think>Hm, é.</think>ok")
    response, _ = await ask(server, include=["reasoning.encrypted_content"])
    thought, message = response["output"]
    foreign = {"type": "reasoning", "summary": [], "encrypted_content": "gAAAAB"}
    history = [
        {"role": "user", "content": "a"},
        foreign,
        thought | {"content": None},
        message,
        {"role": "user", "content": "b"},
    ]
    await ask(server, input=history, reasoning={"effort": "none", "summary": "auto"})
    assert last_prompt(server).endswith("<think>Hm, é.</think>ok</s>[user]b</s>[assistant]<think></think>")


async def test_developer_messages_suit_a_template_that_allows_one_system_message(server):
    roles = ["developer", "user", "user", "assistant", "developer", "user"]
    await ask(
        server, instructions="0", input=[{"role": role, "content": str(n)} for n, role in enumerate(roles, 1)]
    )
    assert (
        last_prompt(server) == "[system]0\n\n1</s>[user]2\n\n3</s>[assistant]4</s>[user]5\n\n6</s>[assistant]"
    )


async def test_a_call_that_the_limit_cuts_is_incomplete(server):
    say(server, call_text())
    response, events = await ask(server, tools=[TOOL], max_output_tokens=len(encoded(KIND, call_text())) - 12)
    assert (events[-1]["type"], response["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [(item["type"], item["status"]) for item in response["output"]] == [
        ("function_call", "incomplete")
    ]


async def test_sampling_logprobs_and_counting(server):
    say(server, "xyz")
    response, _ = await ask(
        server, top_logprobs=2, temperature=0.5, seed=3, service_tier="flex", max_output_tokens=10**6
    )
    logprobs = response["output"][0]["content"][0]["logprobs"]
    assert [(entry["token"], len(entry["top_logprobs"])) for entry in logprobs] == [
        ("x", 2),
        ("y", 2),
        ("z", 2),
    ]
    sent = server.backend.last_request
    assert (sent.sampling.temperature, sent.background, sent.max_tokens) == (
        0.5,
        True,
        CONTEXT - len(sent.prompt_ids),
    )
    server.backend.script = [[*encoded(KIND, "xyz"), EOS]]
    at_once, _ = await ask(server, top_logprobs=2)
    assert at_once["output"][0]["content"][0]["logprobs"] == logprobs
    async with server.sdk() as sdk:
        assert (await sdk.responses.input_tokens.count(input="Rain?")).input_tokens == len(sent.prompt_ids)


async def test_an_empty_answer_is_an_empty_message(server):
    say(server, "")
    response, _ = await ask(server)
    assert [item["content"][0]["text"] for item in response["output"]] == [""]


async def test_what_cannot_be_served_is_named(server):
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    for body, param, words in [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "send the whole conversation"),
        ({"background": True}, "background", "flex"),
        ({"tools": [TOOL, {"type": "web_search"}]}, "tools[1]", "'web_search'"),
        ({"tools": [{"type": "function"}]}, "tools[0].name", "is required"),
        ({"input": [image]}, "input[0].content[0]", "only text"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0]", "send each item whole"),
        ({"input": [{"role": "user", "content": [{}] * 16384}]}, "input", "more than 16384"),
        ({"input": []}, "input", "input must not be empty"),
        ({"max_output_tokens": 0}, "max_output_tokens", "max_output_tokens must be from 1"),
        ({"tool_choice": {"type": "allowed_tools", "tools": [PATCH]}}, "tool_choice", "not in tools"),
        ({"input": "x" * CONTEXT}, "input", f"maximum context length is {CONTEXT} tokens"),
    ]:
        status, reply = await post(server, PATH, {"input": "a", "stream": True, **body})
        assert (status, reply["error"]["param"]) == (400, param)
        assert words in reply["error"]["message"]
    assert reply["error"]["code"] == "context_length_exceeded"


async def test_a_stream_that_fails_says_so(server):
    say(server, "xyz", Unavailable("no worker is left"))
    _, events = await post(server, PATH, {"input": "a", "stream": True})
    error, failed = map(EVENT.validate_python, events[-2:])
    assert (error.message, failed.response.status) == ("no worker is left", "failed")
    async with server.sdk() as sdk:
        with pytest.raises(openai.APIError, match="no worker is left"):
            [event async for event in await sdk.responses.create(model=MODEL, input="a", stream=True)]
    say(server, "", Unavailable("no worker is ready"))
    assert (await post(server, PATH, {"input": "a", "stream": True}))[0] == 503


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_stops_the_work(server, stream):
    say(server, "xyz", HANG)
    asking = asyncio.create_task(post(server, PATH, {"input": "a", "stream": stream}))
    async with asyncio.timeout(PATIENCE_S):
        await server.backend.opened.wait()
        await server.backend.streams[0].hanging.wait()
        asking.cancel()
        await server.backend.streams[0].closed.wait()
    assert len(server.backend.streams) == 1


async def test_what_cannot_change_the_answer_is_accepted_and_arguments_may_be_an_object(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    history = [
        {"role": "user", "content": "Rain?", **cached},
        {"type": "function_call", "call_id": "a", "name": "Weather", "arguments": ZURICH, "async": False},
        {"type": "function_call_output", "call_id": "a", "output": "wet"},
    ]
    tools = [TOOL | cached | {"async": False}]
    await ask(server, input=history, tools=tools, background_options={}, **cached)
    assert call_text() in last_prompt(server)
