"""The openai SDK's own conveniences, unchanged, on the real model."""

import asyncio
import json
import re
from collections import Counter
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.end_to_end.schemas import SCHEMAS

QUESTION = [{"role": "user", "content": "Which country is Paris in?"}]


class Place(pydantic.BaseModel):
    country: Literal["Peru", "France", "Japan"]
    is_capital: bool
    districts: int | None = pydantic.Field(ge=1, le=99)


def settings(cluster):
    return {"model": cluster.model, "messages": QUESTION, "temperature": 0, "max_completion_tokens": 60}


def async_client(cluster):
    return openai.AsyncOpenAI(base_url=f"{cluster.http_url}/v1", api_key="unused", max_retries=0)


async def test_parse_gives_the_same_model_sync_async_and_streamed(real_cluster):
    asked = settings(real_cluster) | {"response_format": Place}

    async def streamed():
        async with client.chat.completions.stream(**asked) as stream:
            return await stream.get_final_completion()

    async with async_client(real_cluster) as client:
        results = await asyncio.gather(
            asyncio.to_thread(real_cluster.openai.chat.completions.parse, **asked),
            client.chat.completions.parse(**asked),
            streamed(),
        )
    first, *others = [result.choices[0].message.parsed for result in results]
    assert first.country == "France" and others == [first, first]


def test_a_pydantic_tool_is_called_and_its_result_is_read(real_cluster):
    chat, tools = real_cluster.openai.chat.completions, [openai.pydantic_function_tool(Place)]
    asked = settings(real_cluster) | {"tools": tools, "parallel_tool_calls": False}
    with chat.stream(**asked, tool_choice="required") as stream:
        message = stream.get_final_completion().choices[0].message
    [call] = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Place)
    history = [*QUESTION, message, {"role": "tool", "tool_call_id": call.id, "content": "France"}]
    reply = chat.create(**asked | {"messages": history, "max_completion_tokens": 8}, tool_choice="none")
    assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls


@pytest.mark.long
async def test_two_hundred_sampled_answers_meet_their_schemas(real_cluster):
    async def sample(name, schema, temperature):
        result = await client.chat.completions.create(
            model=real_cluster.model,
            messages=[{"role": "user", "content": f"Make up a short {name}, as JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": name, "schema": schema}},
            temperature=temperature,
            max_completion_tokens=150,
            n=20,
            seed=len(name),
        )
        for choice in result.choices:
            if choice.finish_reason != "length":
                jsonschema.validate(json.loads(choice.message.content), schema)
        return [(name, choice.finish_reason) for choice in result.choices]

    endings = Counter()
    async with async_client(real_cluster) as client:
        for name, schema in SCHEMAS.items():
            for answers in await asyncio.gather(*(sample(name, schema, heat) for heat in (0.7, 1.3))):
                endings.update(answers)
    print(sorted(endings.items()))
    assert endings.total() == 200
    assert all(endings[name, "stop"] >= 10 for name in SCHEMAS), "too few whole answers to prove anything"


def test_vllms_constraints_and_prompt_logprobs(real_cluster):
    def reply(**extras):
        return real_cluster.openai.chat.completions.create(**settings(real_cluster), extra_body=extras)

    assert reply(guided_choice=["Japan", "France"]).choices[0].message.content in ("Japan", "France")
    grammar = 'root ::= "In " country "."\ncountry ::= "Japan" | "France"'
    assert reply(structured_outputs={"grammar": grammar}).choices[0].message.content == "In France."
    scored = reply(guided_regex="[0-9]{2}", prompt_logprobs=1)
    assert re.fullmatch("[0-9]{2}", scored.choices[0].message.content)
    assert len(scored.prompt_logprobs) == scored.usage.prompt_tokens
