import math
import threading

import pytest

from cluster.errors import InvalidRequest, NotFound
from cluster.requests import Sampling
from router.inputs.conversation import Conversation, ConversationMessage
from router.inputs.request import GenerationRequest
from router.inputs.tokenizer import ModelTokenizer
from router.inputs.validation import MAX_MESSAGES, MAX_STOP_CHARS, MAX_STOP_STRINGS
from tests.support.fake_backend import FakeBackend
from tests.support.tokenizers import EOS, SECOND_EOS, VOCAB_SIZE, make_service

HELLO = ConversationMessage("user", "hello")


async def accepted(backend=None, max_model_len=64, prompt=(5, 6), **fields):
    backend = backend or FakeBackend()
    service = make_service(backend, max_model_len=max_model_len)
    with await service.start(GenerationRequest(prompts=[prompt], **fields)):
        return backend.last_request


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("prompt", ["", [], [VOCAB_SIZE], [5, -1], [5] * 64, "x" * 64]),
        ("max_tokens", [0, -1, 63, 2**63]),
        ("temperature", [-1, math.nan, math.inf, 101]),
        ("top_p", [-1, 1.01, math.nan]),
        ("top_k", [-2, 2**31]),
        ("min_p", [-0.1, 1.1, math.nan]),
        ("seed", [2**63, -(2**63) - 1]),
        ("stop", [[""], ["x" * (MAX_STOP_CHARS + 1)], ["x"] * (MAX_STOP_STRINGS + 1)]),
        ("stop_token_ids", [[VOCAB_SIZE], [-1], [5] * 257]),
        ("n", [0, 129]),
        ("logprobs", [-1, 21]),
        ("min_tokens", [-1, 63]),
        ("presence_penalty", [2.1, math.nan]),
        ("frequency_penalty", [-2.1, math.inf]),
        ("repetition_penalty", [0, -1, math.nan, 101]),
        ("logit_bias", [{VOCAB_SIZE: 1}, {5: 101}, {5: math.nan}, dict.fromkeys(range(1025), 0)]),
        ("cache_salt", ["x" * 1025]),
    ],
)
async def test_a_bad_value_is_refused_by_name_before_any_work(field, values):
    backend = FakeBackend()
    for value in values:
        with pytest.raises(InvalidRequest, match=field) as refusal:
            await accepted(backend, **{field: value})
        assert refusal.value.field == field
    assert not backend.streams


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([], "must not be empty"),
        ([HELLO] * (MAX_MESSAGES + 1), f"the limit is {MAX_MESSAGES}"),
        ([HELLO, ConversationMessage("function", "")], r"messages\[1\].role"),
        ([HELLO, ConversationMessage("system", "")], "the system message must come first"),
    ],
)
async def test_a_bad_conversation_is_refused(messages, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        await accepted(prompt=Conversation(messages))


async def test_another_model_is_not_found_and_its_name_is_cut_short():
    with pytest.raises(NotFound, match="org/tiny") as refusal:
        await accepted(model="x" * 100_000)
    assert len(str(refusal.value)) < 200


async def test_sampling_reaches_the_workers_in_their_terms():
    request = await accepted(temperature=1e-40, top_p=1e-9, top_k=7, min_p=0.5, seed=-1)
    assert request.sampling == Sampling(temperature=1e-40, top_k=7, top_p=1e-9, min_p=0.5, seed=2**64 - 1)
    assert (await accepted(seed=0)).sampling.seed == 0
    assert (await accepted()).sampling.seed != (await accepted()).sampling.seed
    assert [(await accepted(top_k=top_k)).sampling.top_k for top_k in (-1, 0, 10**6)] == [0, 0, 0]


async def test_ignore_eos_keeps_the_requests_own_stop_ids():
    assert (await accepted(stop_token_ids=[9])).stop_ids == {9, EOS, SECOND_EOS}
    assert (await accepted(stop_token_ids=[9], ignore_eos=True)).stop_ids == {9}


@pytest.mark.parametrize(
    ("kv_tokens", "limit", "named"),
    [(None, 64, "--max-model-len"), (1000, 64, "--max-model-len"), (32, 32, "--kv-tokens")],
)
async def test_the_tighter_length_limit_applies_and_is_named(kv_tokens, limit, named):
    backend = FakeBackend()
    backend.kv_tokens = kv_tokens
    room = limit - 2
    assert (await accepted(backend)).max_tokens == room
    assert (await accepted(backend, max_tokens=room)).max_tokens == room
    assert (await accepted(backend, max_tokens=room + 1, clamp_max_tokens=True)).max_tokens == room
    with pytest.raises(InvalidRequest, match=f"length is {limit} tokens.*{named}.*room for {room}"):
        await accepted(backend, max_tokens=room + 1)


async def test_long_prompts_are_tokenised_off_the_loop_and_hopeless_ones_not_at_all(monkeypatch):
    threads, encode = [], ModelTokenizer.encode

    def noting_the_thread(*args, **kwargs):
        threads.append(threading.current_thread())
        return encode(*args, **kwargs)

    monkeypatch.setattr(ModelTokenizer, "encode", noting_the_thread)
    for prompt in ("x" * 100_000, Conversation([ConversationMessage("user", "x" * 100_000)])):
        with pytest.raises(InvalidRequest, match="characters, which cannot fit"):
            await accepted(prompt=prompt)
    assert not threads
    for prompt in ("x" * 5000, Conversation([ConversationMessage("user", "x" * 5000)])):
        assert len((await accepted(max_model_len=8192, prompt=prompt)).prompt_ids) > 5000
    assert len(threads) == 2
    assert threading.current_thread() not in threads
