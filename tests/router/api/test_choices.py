"""Several answers in one request, and what each asks of the workers."""

import asyncio
import json

import pytest

from cluster.errors import Unavailable
from cluster.requests import LogitsProcessing, Sampling
from protos.inference_pb2 import GenerateRequest, Usage
from router.inputs.request import GenerationRequest
from tests.router.api.harness import PATIENCE_S, WAYS, Refused, serving
from tests.support import tokenizers as models
from tests.support.fake_backend import HANG, FakeBackend
from tests.support.tokenizers import EOS, tokens

OK, HELLO, WORLD = tokens("byte_level", "ok", "hello", " world")
TEXTS = ["ok", "hello world", "", "okok"]
USAGE = {"prompt_tokens": 5, "completion_tokens": 9, "total_tokens": 14}
BOTH = GenerateRequest(
    prompts={"prompts": [{"text": "hello"}, {"token_ids": {"ids": [5, 6, 7]}}]}, sampling={"n": 2}
)


@pytest.fixture
def four(server):
    """Two prompts with two answers each, of different lengths."""
    answers = [[OK, EOS], [HELLO, WORLD, EOS], [EOS], [OK, OK, EOS]]
    server.backend.scripts = {number: [[id_] for id_ in answers[number % 4]] for number in range(8)}
    server.backend.cached_tokens = 1
    return server


async def test_over_http_each_prompt_has_n_choices_in_order_and_counts_once(four):
    body = {"prompt": ["hello", [5, 6, 7]], "n": 2}
    whole = await four.post("/v1/completions", **body)
    assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == list(enumerate(TEXTS))
    assert whole["usage"] == {**USAGE, "prompt_tokens_details": {"cached_tokens": 2}}

    *chunks, last = await four.post(
        "/v1/completions", **body, stream=True, stream_options={"include_usage": True}
    )
    for index, text in enumerate(TEXTS):
        own = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert "".join(choice["text"] for choice in own) == text
        assert [choice["finish_reason"] for choice in own] == [None] * (len(own) - 1) + ["stop"]
    assert last["usage"] == whole["usage"]


async def test_likewise_over_grpc(four):
    whole = await four.stub.Complete(BOTH)
    assert [(choice.index, choice.text) for choice in [whole, *whole.other_choices]] == list(enumerate(TEXTS))
    assert whole.usage == Usage(**USAGE, cached_tokens=2)

    messages = [message async for message in four.stub.Generate(BOTH)]
    assert ["".join(m.text for m in messages if m.index == index) for index in range(4)] == TEXTS
    assert sorted(m.index for m in messages if m.finish_reason) == [0, 1, 2, 3]
    assert [m.usage for m in messages if m.HasField("usage")] == [messages[-1].usage] == [whole.usage]


async def test_the_sdk_puts_streamed_choices_together(four):
    ask = {"model": "org/tiny", "messages": [{"role": "user", "content": "a"}], "n": 4}
    async with four.sdk() as sdk, sdk.chat.completions.stream(**ask) as stream:
        choices = (await stream.get_final_completion()).choices
    assert [(c.message.role, c.message.content) for c in choices] == [("assistant", text) for text in TEXTS]


async def test_later_answers_follow_the_first_and_have_seeds_of_their_own(server):
    server.backend.play([EOS])
    for seed in (7, 7, 8):
        await server.post("/v1/completions", prompt=["a", "b"], n=3, seed=seed)
    streams = server.backend.streams
    assert [s.leader for s in streams[:6]] == [None, streams[0], streams[0], None, streams[3], streams[3]]
    seeds = [stream.request.sampling.seed for stream in streams]
    assert (seeds[0], seeds[:3] * 4) == (7, seeds[:12])
    assert len(set(seeds)) == 6


async def test_if_one_choice_is_refused_or_fails_the_others_stop(server):
    server.backend.script, server.backend.room[False] = [HANG], 2
    with pytest.raises(Refused, match="needs 3 places") as refusal:
        await server.post("/v1/completions", prompt="a", n=3)
    assert refusal.value.status == 429
    server.backend.room[False], server.backend.scripts[3] = 9, [Unavailable("the worker died")]
    with pytest.raises(Refused, match="the worker died"):
        await server.post("/v1/completions", prompt="a", n=3)
    assert [stream.closed.is_set() for stream in server.backend.streams] == [True] * 5
    with pytest.raises(Refused, match="1152 choices"):
        await server.post("/v1/completions", prompt=["a"] * 9, n=128)


async def test_a_request_that_no_queue_could_hold_is_not_told_to_try_again():
    async with serving(max_queue=5) as server:
        server.backend.play([EOS])
        for tier, places in (("auto", 5), ("flex", 3)):
            await server.post("/v1/completions", prompt="a", n=places, service_tier=tier)
            with pytest.raises(Refused, match=f"{places} places") as refusal:
                await server.post("/v1/completions", prompt="a", n=places + 1, service_tier=tier)
            assert refusal.value.status == 400


async def test_a_client_that_leaves_stops_every_choice_and_task(server):
    server.backend.play([OK], HANG)
    await (call := server.stub.Generate(BOTH)).read()
    call.cancel()
    for stream in server.backend.streams:
        await asyncio.wait_for(stream.closed.wait(), PATIENCE_S)
    assert not [task for task in asyncio.all_tasks() if "_forward" in repr(task) and not task.cancelling()]


async def test_logits_processing_reaches_the_workers_and_a_plain_request_has_none(server):
    server.backend.play([EOS])
    fields = {"presence_penalty": 1.5, "frequency_penalty": -2, "repetition_penalty": 1.25, "min_tokens": 20}
    fields["logit_bias"] = {7: -100}
    for way in WAYS:
        await server.ask(way, **fields)
        assert server.backend.last_request.logits_processing == LogitsProcessing(**fields)
        await server.ask(way, presence_penalty=0, repetition_penalty=1)
        ask = server.backend.last_request
        assert (ask.logits_processing, ask.top_logprobs, ask.prompt_top_logprobs, ask.deadline_s) == (
            None,
        ) * 4


async def test_each_logits_processor_field_counts_alone(server):
    server.backend.play([EOS])
    fields = {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 2, "min_tokens": 1}
    for name, value in {**fields, "logit_bias": {7: 1}}.items():
        await server.ask("http", **{name: value})
        assert server.backend.last_request.logits_processing == LogitsProcessing(**{name: value})


async def test_salt_priority_and_deadline_reach_the_workers(server):
    server.backend.play([EOS])
    await server.post("/v1/completions", prompt="a", cache_salt="ann", service_tier="flex")
    await server.stub.Complete(GenerateRequest(prompt="a", cache_salt="bob", background=True), timeout=600)
    await server.post("/v1/completions", prompt="a", service_tier="auto")
    asks = [stream.request for stream in server.backend.streams]
    assert [(ask.cache_salt, ask.background) for ask in asks] == [("ann", True), ("bob", True), ("", False)]
    assert 500 < asks[1].deadline_s < 700


async def test_usage_can_come_with_every_chunk(server):
    server.backend.play([OK, OK, EOS])
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await server.post("/v1/completions", prompt="a", stream=True, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]


async def test_the_models_defaults_fill_in_only_what_is_unset(tmp_path, monkeypatch):
    defaults = {"temperature": 0.5, "top_p": 0.75, "top_k": 20, "min_p": 0.25}
    (tmp_path / "generation_config.json").write_text(json.dumps({**defaults, "repetition_penalty": 1.5}))
    tokenizer = models.load_tokenizer(models.folder("byte_level"))
    monkeypatch.setattr(models, "load_tokenizer", lambda *_: tokenizer)
    monkeypatch.setattr(models, "folder", lambda _: tmp_path)
    service = models.make_service(backend := FakeBackend())
    neutral = {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
    for fields, sampling, logits_processing in [
        ({}, Sampling(**defaults), LogitsProcessing(repetition_penalty=1.5)),
        (neutral, Sampling(), None),
    ]:
        with await service.start(GenerationRequest(prompts=["a"], seed=0, **fields)):
            assert (backend.last_request.sampling, backend.last_request.logits_processing) == (
                sampling,
                logits_processing,
            )
