"""Any input on either port is answered or refused, never with an internal error, and leaks no stream."""

import asyncio
import copy
import json
import threading
from contextlib import AsyncExitStack

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from protos import inference_pb2 as pb
from tests.router.api.harness import PATIENCE_S, events, serving
from tests.support.tokenizers import EOS, encoded

ANSWER = '<tool_call>{"name": "f", "arguments": {}}'
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
SAMPLING = {
    **{"n": 2, "max_tokens": 40, "min_tokens": 1, "seed": 1, "stop": ["zz"], "stop_token_ids": [9]},
    **{"temperature": 1, "top_p": 1, "top_k": 1, "min_p": 0, "ignore_eos": False},
    **{"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1},
}
COMMON = {
    **SAMPLING,
    **{"model": "org/tiny", "logit_bias": {"7": 1}, "cache_salt": "a", "service_tier": "flex", "best_of": 2},
    **{"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True},
    **{"prompt_logprobs": 1, "truncate_prompt_tokens": 900, "priority": 0, "skip_special_tokens": False},
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "a", "schema": SCHEMA, "strict": True},
    },
}
CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "a"}], "name": "a"},
        {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "a"},
        {"role": "tool", "content": "a", "tool_call_id": "a"},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "description": "a", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    **{"parallel_tool_calls": True, "reasoning_effort": "low", "continue_final_message": False},
    "chat_template_kwargs": {"eos_token": "a"},
}
BODIES = {
    "/v1/completions": {**COMMON, "prompt": ["a", [5, 6]], "echo": True, "logprobs": 2},
    "/v1/chat/completions": {**COMMON, **CHAT, "logprobs": True, "top_logprobs": 2},
    "/tokenize": {**CHAT, "add_special_tokens": True},
    "/detokenize": {"tokens": [5, 6], "model": "org/tiny"},
}
GRPC_CHAT = pb.Chat(
    messages=[{"role": "user", "content": "a"}, {"role": "assistant", "tool_calls": [CALL["function"]]}],
    tools=[{"name": "f", "parameters_json": json.dumps(SCHEMA)}],
)
MESSAGES = {
    "Generate": pb.GenerateRequest(chat=GRPC_CHAT, sampling=SAMPLING, logprobs=1),
    "Complete": pb.GenerateRequest(prompts={"prompts": [{"text": "a"}]}, sampling=SAMPLING, echo=True),
    "Tokenize": pb.TokenizeRequest(chat=GRPC_CHAT),
    "Detokenize": pb.DetokenizeRequest(token_ids=[5]),
}

WORDS = ["", "a", "f", "user", "tool", "text", "auto", "required", "object", "type", "$ref", "#", "\0", "{}"]
texts = st.sampled_from(WORDS) | st.text(max_size=5)
integers = st.integers(-2, 30) | st.sampled_from([399, 400, 2**31 - 1, -(2**31), 2**63, 2**64, 10**400])
scalars = st.none() | st.booleans() | integers | st.floats() | texts | st.just("\ud800")
values = scalars | st.recursive(scalars, lambda v: st.lists(v) | st.dictionaries(texts, v), max_leaves=4)
examples = settings(
    deadline=None, derandomize=True, max_examples=250, suppress_health_check=list(HealthCheck)
)


@pytest.fixture(scope="module")
def served():
    """Runs a client's coroutine against one server, on a loop that outlasts the examples."""
    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    (thread := threading.Thread(target=loop.run_forever)).start()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result(3 * PATIENCE_S)

    async def then_audit(client):
        result = await client(server)
        for stream in server.backend.streams:
            await stream.closed.wait()
        server.backend.streams.clear()
        return result

    try:
        server = run(stack.enter_async_context(serving(max_model_len=1024)))
        server.backend.script = [[*encoded("byte_level", ANSWER), EOS], [50] * 1024]
        yield lambda client: run(then_audit(client))
        run(stack.aclose())
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def post(served, path, content):
    async def client(server):
        async with server.http.post(path, data=content) as response:
            return response.status, response.content_type, await response.text()

    status, kind, text = served(client)
    if kind == "text/event-stream":
        assert events(text)[-1] == "[DONE]"
    else:
        assert ("error" in json.loads(text)) == (status != 200)
    return status


def call(served, method, content):
    async def client(server):
        responses = server.channel.unary_stream(f"/baton.v1.Inference/{method}")(content)
        try:
            assert [response async for response in responses]
        except grpc.RpcError as error:
            return error.code().name
        return "OK"

    return served(client)


def places(value):
    """Every (container, key) within a JSON value."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def change_a_field(data, message):
    field = data.draw(st.sampled_from(list(message.DESCRIPTOR.fields)))
    current = getattr(message, field.name)
    if field.name == "logit_bias":
        current[data.draw(st.integers(0, 500))] = data.draw(st.floats())
    elif field.message_type:
        if not hasattr(current, "add"):
            current.SetInParent()
        elif current and data.draw(st.booleans()):
            current = current[0]
        else:
            current = current.add()
        change_a_field(data, current)
    else:
        value = data.draw(
            {
                FieldDescriptor.TYPE_STRING: texts | values.map(json.dumps),
                FieldDescriptor.TYPE_BOOL: st.booleans(),
                FieldDescriptor.TYPE_DOUBLE: st.floats(),
                FieldDescriptor.TYPE_UINT32: st.integers(0, 500) | st.just(2**32 - 1),
            }.get(field.type, integers.filter(lambda number: -(2**31) <= number < 2**31))
        )
        current.append(value) if hasattr(current, "append") else setattr(message, field.name, value)


def test_the_requests_that_the_others_change_are_valid(served):
    assert {post(served, path, json.dumps(body)) for path, body in BODIES.items()} == {200}
    assert {call(served, name, message.SerializeToString()) for name, message in MESSAGES.items()} == {"OK"}


@pytest.mark.slow
@examples
@given(st.sampled_from(list(BODIES)), st.data())
def test_any_change_to_a_json_body(served, path, data):
    body = json.loads(json.dumps(BODIES[path]))
    for _ in range(data.draw(st.integers(1, 2))):
        spots = list(places(body))
        container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        container[key] = data.draw(values)
    assert post(served, path, json.dumps(body)) in (200, 400, 404)


@pytest.mark.slow
@examples
@given(st.sampled_from(list(MESSAGES)), st.data())
def test_any_change_to_a_message(served, method, data):
    message = copy.deepcopy(MESSAGES[method])
    for _ in range(data.draw(st.integers(1, 3))):
        change_a_field(data, message)
    assert call(served, method, message.SerializeToString()) in ("OK", "INVALID_ARGUMENT", "NOT_FOUND")


@settings(examples, max_examples=examples.max_examples // 3)
@given(st.integers(0, 3), st.integers(0, 200), st.binary(max_size=8))
def test_any_bytes_spliced_into_either(served, which, position, junk):
    def spliced(content):
        return content[:position] + junk + content[position + 1 :]

    (path, body), (method, message) = list(BODIES.items())[which], list(MESSAGES.items())[which]
    assert post(served, path, spliced(json.dumps(body).encode())) in (200, 400, 404)
    assert call(served, method, spliced(message.SerializeToString())) in (
        "OK",
        "INVALID_ARGUMENT",
        "NOT_FOUND",
    )
