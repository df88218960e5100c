"""What must be the same over HTTP and gRPC, streamed or not."""

import asyncio
import logging
import math

import pytest

from cluster.errors import Overloaded, Unavailable
from cluster.requests import Sampling
from tests.router.api.harness import PATIENCE_S, WAYS, Refused, Reply, serving
from tests.support.fake_backend import HANG
from tests.support.tokenizers import BOS, EOS, KINDS, SECOND_EOS, VOCAB_SIZE, byte_tokens, reference, tokens

HELLO = [{"role": "user", "content": "hello"}]
LETTER = 50


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
async def either(kind):
    async with serving(kind) as server:
        yield server


async def expect(server, reply, *prompt, **sampling):
    for way in WAYS:
        assert await server.ask(way, *prompt, **sampling) == reply, way
        assert server.backend.streams[-1].closed.is_set()


async def expect_refusal(server, http_status, grpc_status, complaint, *prompt, **fields):
    for way in WAYS:
        with pytest.raises(Refused, match=complaint) as refusal:
            await server.ask(way, *prompt, **fields)
        assert refusal.value.status == (http_status if way.startswith("http") else grpc_status), way


async def test_characters_split_between_tokens(either, kind):
    ids = [*byte_tokens(kind, "é 漢 🚀".encode()), EOS]
    either.backend.play(ids)
    await expect(either, Reply("é 漢 🚀", ids, "stop", len(ids)))


async def test_a_limit_inside_a_character_is_flushed(either, kind):
    ids = tokens(kind, "ok") + byte_tokens(kind, "é".encode()[:1])
    either.backend.play(ids, HANG)
    await expect(either, Reply("ok\ufffd", ids, "length", 2), max_tokens=2)


async def test_a_stop_string_across_tokens_stops_the_work(either, kind):
    ids = tokens(kind, "ok E", "N", "D x")
    for script in ([[id_] for id_ in ids], [ids + ids]):
        either.backend.script = [*script, HANG]
        await expect(either, Reply("ok ", ids, "stop", 3), stop=["END"])


async def test_an_unfinished_stop_string_is_released(either, kind):
    ids = [*tokens(kind, "ok E", "N"), EOS]
    either.backend.play(ids)
    await expect(either, Reply("ok EN", ids, "stop", 3), stop=["END"])


async def test_a_completion_keeps_its_leading_space_and_a_chat_answer_decodes_alone(either, kind):
    ids = [*tokens(kind, " world"), EOS]
    either.backend.play(ids)
    alone = " world" if kind == "byte_level" else "world"
    await expect(either, Reply(" world", ids, "stop", 2), "hello")
    await expect(either, Reply(alone, ids, "stop", 2), HELLO)
    await expect(either, Reply(alone, ids, "stop", 2), [BOS])


async def test_prompts_reach_the_workers_with_one_bos(either, kind):
    either.backend.play([EOS])
    templated = reference(kind).apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    for prompt, expected in [
        (HELLO, templated),
        ("hello", reference(kind).encode("hello")),
        ([BOS, 9], [BOS, 9]),
    ]:
        for way in WAYS:
            await either.ask(way, prompt)
            assert either.backend.last_request.prompt_ids == expected
            assert expected.count(BOS) == 1


async def test_each_eos_ends_the_answer_unless_ignored(either, kind):
    [ok] = tokens(kind, "ok")
    for eos in (EOS, SECOND_EOS):
        either.backend.play([ok, eos, ok])
        await expect(either, Reply("ok", [ok, eos], "stop", 2), max_tokens=3)
        await expect(either, Reply("okok", [ok, eos, ok], "length", 3), max_tokens=3, ignore_eos=True)


async def test_the_first_token_is_checked_like_any_other(either, kind):
    [ok] = tokens(kind, "ok")
    either.backend.play([EOS], HANG)
    await expect(either, Reply("", [EOS], "stop", 1), max_tokens=1)
    either.backend.play([ok], HANG)
    await expect(either, Reply("o", [ok], "stop", 1), stop=["k"], max_tokens=1)
    await expect(either, Reply("", [ok], "stop", 1), stop_token_ids=[ok], ignore_eos=True)
    await expect(either, Reply("ok", [ok], "length", 1), max_tokens=1)


async def test_the_context_limit_with_max_tokens_unset(either, kind):
    either.backend.play(ids := tokens(kind, "ok"), HANG)
    await expect(either, Reply("ok", ids, "length", 1), [LETTER] * 63)
    await expect_refusal(either, 400, "INVALID_ARGUMENT", "64 tokens", [LETTER] * 64)
    assert [stream.request.max_tokens for stream in either.backend.streams] == [1] * len(WAYS)


async def test_sampling_settings_and_their_defaults(server):
    server.backend.play([EOS])
    settings = {"temperature": 1e-40, "top_k": 3, "top_p": 1e-9, "min_p": 0.25, "seed": 2**63 - 1}
    for way in WAYS:
        await server.ask(way, **settings)
        assert server.backend.last_request.sampling == Sampling(**settings)
        await server.ask(way, seed=0)
        assert server.backend.last_request.sampling == Sampling(temperature=1.0)
        await server.ask(way, seed=0, temperature=0)
        assert server.backend.last_request.sampling == Sampling(temperature=0.0)


async def test_bad_input_leaves_a_neighbouring_stream_unharmed(either, kind):
    [ok], resume = tokens(kind, "ok"), asyncio.Event()
    either.backend.play([ok], resume, [ok, EOS])
    neighbour = asyncio.create_task(either.ask("http-stream"))
    await either.backend.opened.wait()
    invalid = (either, 400, "INVALID_ARGUMENT")
    await expect_refusal(*invalid, "temperature|JSON", temperature=math.nan)
    await expect_refusal(*invalid, "temperature", temperature=-1)
    await expect_refusal(*invalid, "empty", "")
    await expect_refusal(*invalid, "empty", [])
    await expect_refusal(*invalid, "vocabulary", [VOCAB_SIZE])
    resume.set()
    assert await neighbour == Reply("okok", [ok, ok, EOS], "stop", 3)


async def test_each_failure_has_its_status(server):
    await expect_refusal(server, 404, "NOT_FOUND", "other", model="other")
    await expect_refusal(server, 413, "RESOURCE_EXHAUSTED", "8388608", "x" * 2**23)
    server.backend.script = [Unavailable("no worker came")]
    await expect_refusal(server, 503, "UNAVAILABLE", "no worker came")
    server.backend.script = []
    await expect_refusal(server, 503, "UNAVAILABLE", "before its answer was complete")
    server.backend.refusal = Overloaded("the queue is full")
    await expect_refusal(server, 429, "RESOURCE_EXHAUSTED", "queue is full")


@pytest.mark.parametrize(
    ("failure", "complaint", "statuses"),
    [
        (Unavailable("the worker died"), "the worker died", [503, 200, "UNAVAILABLE", "UNAVAILABLE"]),
        (KeyError("a bug"), "^internal error", [500, 200, "INTERNAL", "INTERNAL"]),
    ],
)
async def test_a_failure_midway_is_never_taken_for_an_answer(server, caplog, failure, complaint, statuses):
    server.backend.play([LETTER], failure)
    for way, status in zip(WAYS, statuses, strict=True):
        with pytest.raises(Refused, match=complaint) as refusal:
            await server.ask(way)
        assert refusal.value.status == status
    logged = [record for record in caplog.records if record.exc_info]
    assert len(logged) == (len(WAYS) if isinstance(failure, KeyError) else 0)


@pytest.mark.parametrize("tokens_first", [0, 3], ids=["queued", "mid-answer"])
async def test_a_client_that_leaves_stops_its_work(server, caplog, tokens_first):
    server.backend.play([LETTER] * tokens_first, HANG)
    for way in WAYS:
        server.backend.opened.clear()
        asking = asyncio.create_task(server.ask(way))
        await server.backend.opened.wait()
        stream = server.backend.streams[-1]
        await stream.hanging.wait()
        assert not stream.closed.is_set()
        asking.cancel()
        await asyncio.wait_for(stream.closed.wait(), PATIENCE_S)
    assert not caplog.records


async def test_the_key_is_required_and_neither_it_nor_the_prompt_is_logged(caplog):
    caplog.set_level(logging.DEBUG)
    async with serving(api_key="s3cret") as server:
        server.backend.play([EOS])
        await expect_refusal(server, 401, "UNAUTHENTICATED", "API key", "private")
        await expect_refusal(server, 401, "UNAUTHENTICATED", "API key", "private", key="s3cre")
        assert not server.backend.streams
        await expect(server, Reply("", [EOS], "stop", 1), "private", key="s3cret")
        server.backend.play([LETTER], KeyError("a bug"))
        for way in WAYS:
            with pytest.raises(Refused):
                await server.ask(way, "private", key="s3cret")
    assert "a bug" in caplog.text
    assert "s3cre" not in caplog.text
    assert "private" not in caplog.text
