"""Any change to a body of Responses or Messages is answered or refused, never with an internal error."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.router.api.test_any_input import SCHEMA, examples, places, served, values  # noqa: F401

TEXT = {"type": "text", "text": "a"}
NAMED = {"type": "function", "name": "f"}
RESPONSE = {
    **{"model": "org/tiny", "instructions": "a", "max_output_tokens": 40, "top_logprobs": 1, "stream": True},
    **{"metadata": {"a": "b"}, "include": ["reasoning.encrypted_content"], "reasoning": {"effort": "low"}},
    "input": [
        {"role": "user", "content": [TEXT]},
        {"type": "reasoning", "summary": [], "encrypted_content": "baton:YQ=="},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "g", "namespace": "n", "input": "a"},
        {"type": "function_call_output", "call_id": "a", "output": "a"},
    ],
    "tools": [
        {**NAMED, "parameters": SCHEMA, "strict": True},
        {"type": "custom", "name": "h", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}},
        {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "g"}]},
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [NAMED]},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
}
MESSAGE = {
    **{"model": "org/tiny", "system": [TEXT], "max_tokens": 40, "stop_sequences": ["zz"], "stream": False},
    "messages": [
        {"role": "user", "content": [{"type": "document", "source": {"type": "text", "data": "a"}}]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "", "signature": "baton:YQ=="},
                {"type": "tool_use", "id": "a", "name": "f", "input": {"a": "b"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [TEXT]}]},
        {"role": "assistant", "content": "a"},
    ],
    "tools": [{"name": "f", "input_schema": SCHEMA, "input_examples": [{"a": "b"}]}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": False},
    "thinking": {"type": "adaptive", "display": "omitted"},
    "output_config": {"effort": "low"},
}
BODIES = {
    "/v1/responses": RESPONSE,
    "/v1/responses/input_tokens": RESPONSE,
    "/v1/messages": MESSAGE,
    "/v1/messages/count_tokens": MESSAGE,
}


def status_of(run, path, body):
    async def client(server):
        async with server.http.post(path, data=json.dumps(body)) as response:
            assert "event: error" not in await response.text()
            return response.status

    return run(client)


def test_the_bodies_that_the_next_test_changes_are_valid(served):  # noqa: F811
    assert [status_of(served, path, body) for path, body in BODIES.items()] == [200] * 4


@pytest.mark.slow
@settings(examples, max_examples=150)
@given(st.sampled_from(list(BODIES)), st.data())
def test_any_change_to_a_body(served, path, data):  # noqa: F811
    body = json.loads(json.dumps(BODIES[path]))
    for _ in range(data.draw(st.integers(1, 2))):
        spots = list(places(body))
        container, key = spots[data.draw(st.integers(0, len(spots) - 1))]
        container[key] = data.draw(values)
    assert status_of(served, path, body) in (200, 400, 404)
