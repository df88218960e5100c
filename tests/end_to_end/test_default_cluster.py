"""One prefill and one decode worker on the real model."""

import http.client
import ipaddress
import json
import os
import signal
import subprocess
import sys

import grpc
import openai
import psutil
import pytest

from cluster.hub import fetch_model
from cluster.settings import DEFAULT_MODEL
from tests.checkpoints import reference_tokens
from tests.end_to_end.live import Live, concurrently, eventually, greedy, survivors

KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4


@pytest.fixture(scope="module")
def started():
    with Live("--dtype", "float32") as cluster:
        yield cluster
        processes = cluster.processes()
        os.killpg(cluster.process.pid, signal.SIGINT)  # as a terminal sends Ctrl-C
        assert cluster.wait() == 0
        assert survivors(processes) == []
        assert not any("Traceback" in line for line in cluster.output)


@pytest.fixture
def cluster(started):
    yield started
    started.assert_clean()


def baton(cluster, *arguments):
    command = [sys.executable, "-m", "deploy.cli.main", *arguments, "--url", cluster.grpc_url]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_twenty_prompts_at_once_give_the_reference_tokens(cluster, real_cases):
    cluster.assert_matches(real_cases)
    assert cluster.metric("baton_request_migrations_total") == 0


def test_the_prompt_is_computed_once_and_its_kv_counted_once(cluster):
    def totals():
        prefill, decode = (
            cluster.metric("baton_prefill_tokens_total", role=r) for r in ("prefill", "decode")
        )
        return prefill, decode, cluster.metric("baton_kv_transfer_bytes_total")

    before = totals()
    response = cluster.grpc.Complete(greedy(list(range(100, 400)), 4))
    assert [now - then for now, then in zip(totals(), before, strict=True)] == [
        300,
        0,
        300 * KV_BYTES_PER_TOKEN,
    ]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (300, 4)
    assert (
        min(response.timings.queue_seconds, response.timings.prefill_seconds, response.timings.decode_seconds)
        > 0
    )


def test_the_openai_sdk_chats(cluster, real_tokenizer):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = real_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    tokens = reference_tokens(fetch_model(DEFAULT_MODEL, weights=True), prompt, 24)
    tokens = tokens[: tokens.index(real_tokenizer.eos_token_id) + 1]
    expected = real_tokenizer.decode(tokens[:-1])

    ask = {"model": DEFAULT_MODEL, "messages": messages, "temperature": 0}
    whole = cluster.openai.chat.completions.create(**ask)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "stop")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), len(tokens))
    chunks = cluster.openai.chat.completions.create(**ask, stream=True, stop=" Paris")
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.partition(" Paris")[0]
    )
    assert (
        baton(cluster, "generate", "--chat", "--temperature", "0", messages[0]["content"]).strip() == expected
    )
    with pytest.raises(openai.NotFoundError):
        cluster.openai.chat.completions.create(**ask | {"model": "another"})


def test_a_seed_gives_the_same_tokens_alone_and_beside_extreme_neighbours(cluster):
    seeded = {"temperature": 1.0, "top_p": 0.95, "top_k": 200, "seed": 7}
    alone = cluster.over_grpc([504, 2365], 20, **seeded)
    asks = [seeded, seeded | {"seed": 8}, {"temperature": 1e-40}, {"temperature": 1.0, "top_p": 1e-9}, {}]
    same, other, coldest, narrowest, plain = concurrently(
        lambda ask: cluster.over_grpc([504, 2365], 20, **ask), asks
    )
    assert alone == same != other
    assert coldest == narrowest == plain != alone


@pytest.mark.parametrize("stage", ["prefill", "decode"])
@pytest.mark.parametrize("api", ["grpc-stream", "grpc-unary", "http-stream", "http-whole"])
def test_a_client_that_leaves_frees_its_work(cluster, api, stage):
    prompt = list(range(100, 4100 if stage == "prefill" else 104))
    steps = cluster.metric("baton_steps_total", role=stage)
    if api.startswith("grpc"):
        method = cluster.grpc.Generate if api == "grpc-stream" else cluster.grpc.Complete.future
        leave = method(greedy(prompt, 4000)).cancel
    else:
        body = {"model": DEFAULT_MODEL, "prompt": prompt, "max_tokens": 4000, "ignore_eos": True}
        connection = http.client.HTTPConnection(cluster.http_url.removeprefix("http://"))
        payload = json.dumps(body | {"stream": api == "http-stream"})
        connection.request("POST", "/v1/completions", payload, {"Content-Type": "application/json"})
        leave = connection.close
    eventually(lambda: cluster.metric("baton_steps_total", role=stage) > steps)
    leave()
    cluster.assert_clean()
    assert cluster.metric("baton_steps_total", role=stage) - steps < (8 if stage == "prefill" else 200)


def test_64_streams_fill_the_batch_and_status_still_answers(cluster):
    streams = [cluster.grpc.Generate(greedy([100 + index], 2000)) for index in range(64)]
    for stream in streams:
        next(stream), next(stream)
    assert cluster.get("/health") is not None
    status = json.loads(baton(cluster, "status", "--json"))
    assert [(w["role"], w["state"], w["running"]) for w in status["workers"]] == [
        ("prefill", "ready", 0),
        ("decode", "ready", 64),
    ]
    for stream in streams:
        stream.cancel()


def test_a_prompt_past_the_context_is_refused(cluster):
    with pytest.raises(grpc.RpcError) as raised:
        cluster.over_grpc([5] * 8192, 1)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_the_compiled_kernels_are_the_default(cluster):
    assert all(worker["kernels"] != "pytorch" for worker in cluster.workers())


def test_every_socket_is_on_loopback(cluster):
    cluster.over_grpc([1, 2, 3], 2)
    addresses = {
        (process.name(), end.ip)
        for process in cluster.processes()
        for connection in process.net_connections("tcp")
        for end in (connection.laddr, connection.raddr)
        # The command may still hold its connection to the model hub.
        if end and (connection.status == psutil.CONN_LISTEN or process.pid != cluster.process.pid)
    }
    assert len(addresses) > 5
    assert [
        (name, ip)
        for name, ip in addresses
        if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback
    ] == []


def test_only_the_ranks_load_torch(cluster):
    ranks = {pid for worker in cluster.workers() for pid in worker["pids"]}
    with_torch = {p.pid for p in cluster.processes() if any("libtorch" in m.path for m in p.memory_maps())}
    assert with_torch - {cluster.process.pid} == ranks
