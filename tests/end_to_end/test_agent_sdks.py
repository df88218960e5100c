"""Agents' SDKs with only the address changed, on the real model.

The real model was not trained on tools, so its call is forced. A scripted model covers the SDKs' defaults.
"""

import asyncio
import re
import subprocess
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.router.api.agents import MODEL, call_text, say, thinking_server
from tests.support.live import fresh_salt
from tests.support.outside_clients import AGENT_SDKS, python_with, run_client
from tests.support.tokenizers import reference

ROOT = Path(__file__).parents[2]
QUESTION = [{"role": "user", "content": "Which country is Paris in?"}]
RAIN = "It is raining in Paris."


class Place(pydantic.BaseModel):
    country: Literal["Peru", "France", "Japan"]


def test_responses_and_messages_each_make_a_tool_round_trip(real_cluster):
    responses = real_cluster.openai.with_options(
        _extra_kwargs={"_strict_response_validation": True}
    ).responses
    asked = {"model": real_cluster.model, "temperature": 0, "tools": [openai.pydantic_function_tool(Place)]}
    with responses.stream(
        input=QUESTION, tool_choice={"type": "function", "name": "Place"}, **asked
    ) as stream:
        [call] = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Place)
    history = [*QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": "France"}]
    answer = responses.parse(input=history, tool_choice="none", text_format=Place, **asked)
    assert answer.output_parsed == Place(country="France")

    client = anthropic.Anthropic(
        base_url=real_cluster.http_url, api_key="unused", _strict_response_validation=True
    )
    tools = [{"name": "Place", "input_schema": Place.model_json_schema()}]
    asked = {"model": real_cluster.model, "tools": tools, "tool_choice": {"type": "tool", "name": "Place"}}
    sampling = {"max_tokens": 40, "extra_body": {"temperature": 0, "cache_salt": fresh_salt()}}
    system = "x-anthropic-billing-header: cch={};\nBe brief."
    with client.messages.stream(messages=QUESTION, system=system.format(1), **asked, **sampling) as stream:
        first = stream.get_final_message()
    [call] = first.content
    assert first.stop_reason == "tool_use" and Place(**call.input)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "France"}
    history = [*QUESTION, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    usage = client.messages.create(messages=history, system=system.format(2), **asked, **sampling).usage
    counted = client.messages.count_tokens(messages=history, system=system.format(3), **asked)
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert usage.cache_read_input_tokens > first.usage.input_tokens - 16


@pytest.fixture(scope="module")
def agent_python(tmp_path_factory):
    return python_with("agents", AGENT_SDKS, tmp_path_factory)


def runs_of_both_sdks(python, url, model, tool_choice):
    by_provider = run_client(python, "with_litellm.py", url, model, tool_choice)
    overflows = {provider: outcome["overflow"] for provider, outcome in by_provider.items()}
    assert overflows == dict.fromkeys(by_provider, "ContextWindowExceededError")
    runs = run_client(python, "with_agents.py", url, model, tool_choice)
    return runs + [run for outcome in by_provider.values() for run in outcome["runs"]]


@pytest.mark.long
def test_openai_agents_and_litellm_on_the_real_model(real_cluster, agent_python):
    runs = runs_of_both_sdks(agent_python, real_cluster.http_url, real_cluster.model, "required")
    assert [(run["results"], bool(run["answer"])) for run in runs] == [([RAIN], True)] * 10


@pytest.mark.long
async def test_openai_agents_and_litellm_with_their_defaults_on_a_model_that_thinks(tmp_path, agent_python):
    def open_scripted(request):
        prompts.append(prompt := reference("byte_level").decode(request.prompt_ids))
        reply = "Wet." if RAIN in prompt else call_text("weather", {"city": "Paris"})
        say(server, reply if prompt.endswith("</think>") else f"<think>Hm.</think>{reply}")
        return open_stream(request)

    prompts = []
    async with thinking_server(tmp_path) as server:
        open_stream, server.backend.open = server.backend.open, open_scripted
        url = f"http://127.0.0.1:{server.listeners.http_port}"
        runs = await asyncio.to_thread(runs_of_both_sdks, agent_python, url, MODEL, "auto")
    assert runs == [{"results": [RAIN], "answer": "Wet."}] * 10
    assert "[assistant]<think>Hm.</think><tool_call>" in prompts[-1]


@pytest.mark.long
def test_the_recipe_for_grpc_stubs_needs_neither_torch_nor_ray(real_cluster, tmp_path, tmp_path_factory):
    python = python_with("grpc", ["grpcio-tools"], tmp_path_factory)
    recipe = re.search(
        r"^python -m grpc_tools.*?(?=```)", (ROOT / "docs/clients.md").read_text(), re.M | re.S
    )[0]
    example = re.search(r"```python\n(import grpc.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[1]
    here = {"cwd": tmp_path, "env": {"PATH": str(python.parent), "BATON": str(ROOT)}, "text": True}
    subprocess.run(recipe, shell=True, check=True, **here)
    example = example.replace("127.0.0.1:9000", real_cluster.grpc_url.removeprefix("grpc://"))
    assert re.fullmatch(r"(?s).+\n\d+ tokens\n", subprocess.check_output([python, "-c", example], **here))
    for heavy in ("torch", "ray"):
        assert subprocess.run([python, "-c", f"import {heavy}"], capture_output=True, **here).returncode
