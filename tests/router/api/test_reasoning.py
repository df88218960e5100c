"""Thinking, as clients of both APIs see it."""

import json

import pytest

from protos import inference_pb2 as pb
from tests.router.api.harness import Refused, serving
from tests.support import templates
from tests.support.families import FAMILIES
from tests.support.tokenizers import EOS, encoded, reference

KIND = "byte_level"
CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Rain?"}]
THINKING = '<think>\nhm "é"\n</think>'
OUTPUT = f"{THINKING}\n\nhello world"


def thinker(tmp_path, family="qwen3", **settings):
    path = templates.written(tmp_path, FAMILIES[family].source)
    return serving(max_model_len=2048, chat_template=path, **settings)


def last_prompt(server):
    return reference(KIND).decode(server.backend.last_request.prompt_ids)


async def test_thinking_comes_apart_from_the_answer_on_every_path(tmp_path):
    async with thinker(tmp_path) as server, server.sdk() as sdk:
        server.backend.play([*encoded(KIND, OUTPUT), EOS])
        whole = await sdk.chat.completions.create(model="org/tiny", messages=QUESTION)
        async with sdk.chat.completions.stream(model="org/tiny", messages=QUESTION) as stream:
            streamed = await stream.get_final_completion()
        for message in (whole.choices[0].message, streamed.choices[0].message):
            assert (message.reasoning, message.reasoning_content) == ('hm "é"',) * 2
            assert message.content == "hello world"
        assert whole.usage.completion_tokens_details.reasoning_tokens == len(encoded(KIND, THINKING))

        request = pb.GenerateRequest(chat={"messages": QUESTION})
        pieces = [piece async for piece in server.stub.Generate(request)]
        for messages in (pieces, [await server.stub.Complete(request)]):
            assert "".join(message.reasoning for message in messages) == 'hm "é"'
            assert "".join(message.text for message in messages) == "hello world"
            assert messages[-1].usage.reasoning_tokens == len(encoded(KIND, THINKING))

        [hidden] = (await server.post(CHAT, messages=QUESTION, include_reasoning=False))["choices"]
        assert hidden["message"] == {"role": "assistant", "content": "hello world", "refusal": None}
        assert (await server.ask("http", "a", max_tokens=99)).text == OUTPUT


async def test_a_template_may_open_the_thinking_and_an_effort_of_none_closes_it(tmp_path):
    async with thinker(tmp_path, "qwen3.5") as server:
        server.backend.play([*encoded(KIND, "hm</think>ok"), EOS])
        [opened] = (await server.post(CHAT, messages=QUESTION, reasoning_effort="high"))["choices"]
        assert (opened["message"]["reasoning"], opened["message"]["content"]) == ("hm", "ok")
        [cut] = (await server.post(CHAT, messages=QUESTION, max_tokens=2))["choices"]
        assert (cut["message"]["reasoning"], cut["message"]["content"], cut["finish_reason"]) == (
            "hm",
            "",
            "length",
        )

        server.backend.play([*encoded(KIND, "ok"), EOS])
        assert (await server.ask("http-stream", QUESTION, reasoning_effort="none")).text == "ok"
        assert last_prompt(server).endswith("</think>\n\n")
        closed = await server.stub.Complete(
            pb.GenerateRequest(chat={"messages": QUESTION, "reasoning_effort": "none"})
        )
        assert (closed.reasoning, closed.text) == ("", "ok")
        with pytest.raises(Refused, match="reasoning_effort must be one of none, minimal"):
            await server.post(CHAT, messages=QUESTION, reasoning_effort="great")


async def test_the_flag_keeps_thinking_inline(tmp_path):
    async with thinker(tmp_path, inline_reasoning=True) as server:
        server.backend.play([*encoded(KIND, OUTPUT), EOS])
        for way in ("http", "http-stream", "grpc-stream"):
            assert (await server.ask(way, QUESTION)).text == OUTPUT
        assert "reasoning" not in json.dumps((await server.post(CHAT, messages=QUESTION))["choices"])


async def test_earlier_reasoning_reaches_the_template_under_either_name(tmp_path):
    async with thinker(tmp_path) as server:
        server.backend.play([EOS])
        for way, name in [("http", "reasoning_content"), ("http", "reasoning"), ("grpc", "reasoning")]:
            await server.ask(
                way, [*QUESTION, {"role": "assistant", "content": "Hello", name: "hm"}, *QUESTION]
            )
            assert "<think>\nhm\n</think>\n\nHello" in last_prompt(server)


async def test_a_backlog_keeps_the_order_of_calls_and_text(tmp_path):
    call = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    async with thinker(tmp_path) as server:
        server.backend.script = [[*encoded(KIND, f"<think>a</think>{call}b"), EOS]]
        tools = [{"function": {"name": "f"}}]
        deltas = [
            c["choices"][0]["delta"]
            for c in await server.post(CHAT, messages=QUESTION, tools=tools, stream=True)
        ]
        assert [(d.get("reasoning"), d["content"], "tool_calls" in d) for d in deltas] == [
            ("a", "", True),
            (None, "b", False),
        ]
