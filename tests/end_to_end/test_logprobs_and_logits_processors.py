"""Logprobs, penalties, schemas and tools on a tiny model, where every prompt's KV is transferred."""

import json
import os
import signal

import grpc
import jsonschema
import openai
import pytest

from protos.inference_pb2 import (
    FINISH_REASON_STOP,
    FINISH_REASON_TOOL_CALLS,
    Chat,
    GenerateRequest,
    SamplingParams,
    TokenizeRequest,
    Tool,
)
from tests.end_to_end.schemas import DIGIT, SCHEMAS, array
from tests.support.bare import Bare
from tests.support.checkpoints import EOS_ID, reference_logits, reference_tokens
from tests.support.live import eventually, fresh_salt, greedy
from tests.support.logits_reference import (
    assert_logprobs,
    close,
    processed,
    processed_tokens,
    reference_logprobs,
)

PROMPT = list(b"The night ferry left the harbour at ten, with four lorries and a crate of bees.")
PENALTIES = {"presence_penalty": 0.8, "frequency_penalty": -1.1, "repetition_penalty": 1.3}
HELLO = [{"role": "user", "content": "Hello"}]


def ask(prompt_ids, max_tokens, sampling=None, **fields):
    request = greedy(prompt_ids, max_tokens, **sampling or {})
    request.MergeFrom(GenerateRequest(**fields))
    return request


def joined(messages):
    whole, *rest = messages
    text = whole.text + "".join(message.text for message in rest)
    for message in rest:
        whole.MergeFrom(message)
    whole.text = text
    return whole


def complete(cluster, prompt, max_tokens, *, extra_body=None, **fields):
    body = {"return_token_ids": True} | (extra_body or {})
    fields = {"temperature": 0} | fields
    return cluster.openai.completions.create(
        model=cluster.model, prompt=prompt, max_tokens=max_tokens, extra_body=body, **fields
    )


def test_logprobs_over_grpc_whether_or_not_the_prompt_is_cached(tiny_cluster, tiny_model):
    prompt, salt = PROMPT * 8, fresh_salt()  # several chunks
    request = ask(prompt, 12, {"temperature": 2, "seed": 1}, logprobs=3, echo=True, cache_salt=salt)
    assert_logprobs(tiny_model, prompt, joined(tiny_cluster.grpc.Generate(request)), 3)
    assert tiny_cluster.grpc.Complete(greedy(prompt, 2, salt)).usage.cached_tokens > 0
    assert_logprobs(tiny_model, prompt, tiny_cluster.grpc.Complete(request), 3)


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_echo_over_http_as_evaluations_use_it(tiny_cluster, tiny_model, max_tokens):
    prompts = [PROMPT, PROMPT[:1], PROMPT[:33]]
    result = complete(tiny_cluster, prompts, max_tokens, echo=True, logprobs=1)
    assert result.usage.completion_tokens == 3 * max_tokens
    for prompt, choice in zip(prompts, result.choices, strict=True):
        tokens = prompt + reference_tokens(tiny_model, prompt, 5)[:max_tokens]
        expected = reference_logprobs(tiny_model, tokens)[:-1]
        assert choice.text.startswith(bytes(prompt).decode())
        first, *logprobs = choice.logprobs.token_logprobs
        assert first is None and logprobs == close(expected[range(len(expected)), tokens[1:]])
        assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == close(expected.amax(1))


def test_streamed_chat_logprobs(tiny_cluster, tiny_model):
    prompt = list(tiny_cluster.grpc.Tokenize(TokenizeRequest(chat=Chat(messages=HELLO))).token_ids)
    chunks = tiny_cluster.openai.chat.completions.create(
        model=tiny_cluster.model,
        messages=HELLO,
        temperature=0,
        max_completion_tokens=10,
        logprobs=True,
        top_logprobs=2,
        stream=True,
    )
    entries = [entry for chunk in chunks if (got := chunk.choices[0].logprobs) for entry in got.content]
    tokens = prompt + reference_tokens(tiny_model, prompt, 10)
    expected = reference_logprobs(tiny_model, tokens)[len(prompt) - 1 : -1].topk(2).values
    assert [entry.logprob for entry in entries] == close(expected[:, 0])
    assert [top.logprob for entry in entries for top in entry.top_logprobs] == close(expected.flatten())


def test_several_choices_share_one_prefill(tiny_cluster):
    prompt, salt, sampling = PROMPT * 5, fresh_salt(), {"temperature": 1, "seed": 5, "n": 4}
    computed = tiny_cluster.rise("baton_prefill_tokens_total")
    first = tiny_cluster.grpc.Complete(greedy(prompt, 12, salt, **sampling))
    answers = [list(choice.token_ids) for choice in (first, *first.other_choices)]
    assert len(set(map(tuple, answers))) == 4
    assert len(prompt) <= eventually(computed) < 2 * len(prompt)
    again = complete(tiny_cluster, prompt, 12, extra_body={"ignore_eos": True}, **sampling)
    assert [choice.token_ids for choice in again.choices] == answers
    assert (again.usage.prompt_tokens, again.usage.completion_tokens) == (len(prompt), 48)


def test_penalties_and_biases_match_transformers(tiny_cluster, tiny_model):
    logits_processing = PENALTIES | {"logit_bias": {65: 3.5, EOS_ID: -100}}
    expected = processed_tokens(tiny_model, PROMPT, 24, **logits_processing)
    assert expected != reference_tokens(tiny_model, PROMPT, 24)
    assert tiny_cluster.over_grpc(PROMPT, 24, **logits_processing) == expected
    assert complete(tiny_cluster, PROMPT, 24, extra_body=logits_processing).choices[0].token_ids == expected


@pytest.mark.parametrize("min_tokens", [0, 1, 6])
def test_min_tokens_holds_on_both_sides_of_the_hand_off(tiny_cluster, min_tokens):
    logits_processing = {"logit_bias": {EOS_ID: 100}, "min_tokens": min_tokens}
    tokens = tiny_cluster.over_grpc(PROMPT, 20, ignore_eos=False, **logits_processing)
    assert tokens.index(EOS_ID) == min_tokens == len(tokens) - 1
    assert complete(tiny_cluster, PROMPT, 20, extra_body=logits_processing).choices[0].token_ids == tokens


@pytest.mark.parametrize("name", ["person", "verdict", "booking"])
def test_even_a_random_model_meets_a_schema(tiny_cluster, name):
    schema, sampling = SCHEMAS[name], {"temperature": 1, "seed": 2, "n": 3, "max_tokens": 400}
    request = GenerateRequest(chat=Chat(messages=HELLO), json_schema=json.dumps(schema), sampling=sampling)
    first = tiny_cluster.grpc.Complete(request)
    result = tiny_cluster.openai.chat.completions.create(
        model=tiny_cluster.model,
        messages=HELLO,
        response_format={"type": "json_schema", "json_schema": {"name": name, "schema": schema}},
        **sampling,
    )
    for answer, choice in zip((first, *first.other_choices), result.choices, strict=True):
        assert (answer.finish_reason, choice.finish_reason) == (FINISH_REASON_STOP, "stop")
        assert choice.message.content == answer.text
        jsonschema.validate(json.loads(answer.text), schema)


def test_a_bad_schema_is_refused_before_any_stream_starts(tiny_cluster):
    schema = {"type": "integer", "minimum": 5, "maximum": 1}
    with pytest.raises(grpc.RpcError, match="minimum") as raised:
        next(tiny_cluster.grpc.Generate(ask(PROMPT, 9, json_schema=json.dumps(schema))))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    with pytest.raises(openai.BadRequestError, match="minimum"):
        tiny_cluster.openai.chat.completions.create(
            model=tiny_cluster.model,
            messages=HELLO,
            response_format={"type": "json_schema", "json_schema": {"name": "none", "schema": schema}},
            stream=True,
        )


def test_a_forced_tool_call_meets_its_schema(tiny_cluster):
    schemas = {name: SCHEMAS[name] for name in ("person", "booking")}
    tools = [Tool(name=name, parameters_json=json.dumps(schema)) for name, schema in schemas.items()]
    chat = Chat(messages=HELLO, tools=tools, tool_name="booking")
    answer = tiny_cluster.grpc.Complete(GenerateRequest(chat=chat, sampling=SamplingParams(seed=3)))
    [call] = answer.tool_calls
    assert (answer.finish_reason, answer.text, call.name) == (FINISH_REASON_TOOL_CALLS, "", "booking")
    jsonschema.validate(json.loads(call.arguments), schemas["booking"])

    chunks = tiny_cluster.openai.chat.completions.create(
        model=tiny_cluster.model,
        messages=HELLO,
        tools=[{"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()],
        tool_choice="required",
        parallel_tool_calls=False,
        seed=3,
        stream=True,
    )
    choices = [chunk.choices[0] for chunk in chunks]
    pieces = [piece.function for choice in choices for piece in choice.delta.tool_calls or ()]
    assert choices[-1].finish_reason == "tool_calls"
    jsonschema.validate(json.loads("".join(piece.arguments for piece in pieces)), schemas[pieces[0].name])


@pytest.fixture(scope="module")
def cramped(tiny_model):
    """Prompt logprobs come from TP 2 here, and the long requests below outgrow the pool's forecast."""
    with Bare(tiny_model, prefill_tp=2, kv_tokens=1280, disaggregate="always") as cluster:
        yield cluster


DIGITS = array(DIGIT, 120, 120)
SAMPLED = {"temperature": 1, "seed": 4, "ignore_eos": False}
LONG_REQUESTS = [
    ask(PROMPT, 700, PENALTIES | {"frequency_penalty": 0.3}, logprobs=2, echo=True),
    ask(PROMPT[1:], 600, SAMPLED | PENALTIES, json_schema=json.dumps(DIGITS), logprobs=2, echo=True),
    ask(PROMPT[2:], 800, SAMPLED | {"min_tokens": 700, "logit_bias": {EOS_ID: 100}}, logprobs=2, echo=True),
]


@pytest.fixture(scope="module")
def undisturbed(cramped, tiny_model):
    penalised, shaped, lengthened = answers = [cramped.grpc.Complete(request) for request in LONG_REQUESTS]
    tokens, logits_processing = list(penalised.token_ids), PENALTIES | {"frequency_penalty": 0.3}
    logits = reference_logits(tiny_model, PROMPT + tokens)[len(PROMPT) - 1 : -1]
    assert tokens == [
        processed(row, PROMPT, tokens[:i], **logits_processing).argmax() for i, row in enumerate(logits)
    ]
    jsonschema.validate(json.loads(shaped.text[len(PROMPT) - 1 :]), DIGITS)
    assert len(lengthened.token_ids) == 701
    return answers


@pytest.mark.parametrize("mishap", ["preemptions", "request_migrations"])
def test_preemption_and_a_death_change_no_token_and_no_logprob(cramped, undisturbed, tiny_model, mishap):
    mishaps, [decode_worker] = cramped.rise(f"baton_{mishap}_total"), cramped.workers("decode")
    streams = [cramped.grpc.Generate(request) for request in LONG_REQUESTS]
    messages = [[] for _ in streams]
    if mishap == "request_migrations":
        for stream, begun in zip(streams, messages, strict=True):
            while sum(len(message.token_ids) for message in begun) < 5:
                begun.append(next(stream))
        os.kill(decode_worker["pids"][0], signal.SIGKILL)
    for request, stream, begun, expected in zip(LONG_REQUESTS, streams, messages, undisturbed, strict=True):
        answer = joined([*begun, *stream])
        assert (answer.token_ids, answer.text) == (expected.token_ids, expected.text)
        assert_logprobs(tiny_model, request.token_ids.ids, answer, 2)
    assert eventually(mishaps)
    cramped.assert_clean()
