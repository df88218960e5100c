"""The typed models of HTTP bodies, without a server."""

import dataclasses
import json

import pydantic
import pytest

from cluster.errors import InvalidRequest
from router.api.json_model import MAX_FAULTS
from router.api.openai import requests
from router.api.openai.requests import read_chat, read_completion, read_tokenize
from router.inputs.request import GenerationRequest

HELLO = [{"role": "user", "content": "hello"}]
MANY = 2000


def refusal(read, **body):
    with pytest.raises(InvalidRequest) as raised:
        read(json.dumps(body).encode())
    assert str(raised.value).startswith(f"{raised.value.field} ")
    return raised.value


def test_every_pass_through_field_has_a_place_in_the_request():
    places = {field.name for field in dataclasses.fields(GenerationRequest)}
    assert requests.PassThroughFields.model_fields.keys() <= places


def test_null_is_unset_for_every_field():
    nulls = dict.fromkeys(requests.ChatCompletionBody.model_fields)
    bare, full = ({"messages": HELLO}, nulls | {"messages": HELLO})
    assert read_chat(json.dumps(full).encode()) == read_chat(json.dumps(bare).encode())


def test_an_integer_is_a_number_but_a_number_is_no_integer():
    assert repr(read_completion(b'{"prompt": "a", "temperature": 1}').request.temperature) == "1.0"
    assert str(refusal(read_completion, prompt="a", n=1.0)) == "n must be an integer"


def test_an_unsupported_field_passes_only_with_its_neutral_value():
    assert read_completion(b'{"prompt": "a", "top_logprobs": 0, "spaces_between_special_tokens": true}')
    assert "set it to 0" in str(refusal(read_completion, prompt="a", top_logprobs=False))
    assert "set it to true" in str(refusal(read_completion, prompt="a", spaces_between_special_tokens=1))


def test_an_unknown_field_is_named_by_its_path_and_cut_short():
    assert refusal(read_chat, messages=[HELLO[0] | {"tone": "dry"}]).field == "messages[0].tone"
    assert len(refusal(read_completion, prompt="a", **{"x" * 5000: 1}).field) <= 100


def test_tokenize_takes_a_prompt_or_a_conversation_but_not_parts_of_both():
    assert refusal(read_tokenize, messages=HELLO, prompt="a").field == "prompt"
    assert refusal(read_tokenize, prompt="a", tools=[]).field == "tools"
    assert read_tokenize(b'{"prompt": "a", "messages": null}') == ("", "a", None)


@pytest.mark.parametrize(
    "fields",
    [
        {f"unknown{number}": 1 for number in range(MANY)},
        {"stop_token_ids": [0.5] * MANY},
        {"messages": [5] * MANY},
        {"messages": [{"role": "user", "content": [5] * MANY}]},
        {"messages": [HELLO[0] | {"tool_calls": [5] * MANY}]},
        {"tools": [5] * 500},
        {"logit_bias": dict.fromkeys(map(str, range(1000)), "a")},
    ],
    ids=["unknown fields", "ids", "messages", "parts", "calls", "tools", "biases"],
)
def test_a_flood_of_faults_makes_few_errors(fields):
    with pytest.raises(pydantic.ValidationError) as raised:
        requests.ChatCompletionBody.model_validate({"messages": HELLO} | fields)
    assert raised.value.error_count() == (MAX_FAULTS if "unknown0" in fields else 1)


@pytest.mark.parametrize(
    "model",
    [
        requests.CompletionBody,
        requests.ChatCompletionBody,
        requests.TokenizeChatBody,
        requests.DetokenizeBody,
    ],
)
def test_every_array_stops_at_its_first_bad_item(model):
    def arrays(schema):
        if isinstance(schema, dict):
            if schema.get("type") == "list":
                yield schema
            yield from arrays(list(schema.values()))
        elif isinstance(schema, list):
            for item in schema:
                yield from arrays(item)

    assert {array.get("fail_fast") for array in arrays(model.__pydantic_core_schema__)} == {True}
