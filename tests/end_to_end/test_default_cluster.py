"""One prefill and one decode worker on the real model."""

import ipaddress
import json
from pathlib import Path

import grpc
import openai
import psutil
import pytest

from cluster.config.settings import DEFAULT_MODEL
from cluster.model.hub import fetch_model
from tests.support.checkpoints import reference_tokens
from tests.support.live import WAYS_TO_ASK, concurrently, eventually, greedy


@pytest.fixture
def cluster(real_cluster):
    return real_cluster


def test_twenty_prompts_at_once_give_the_reference_tokens(cluster, real_cases):
    """`--disaggregate auto` here gives prompts to both pools, and the second round hits the cache."""
    migrations = cluster.rise("baton_request_migrations_total")
    placed = [cluster.rise("baton_prompt_placements_total", role=role) for role in ("prefill", "decode")]
    cached = cluster.rise("baton_cached_tokens_total")
    cluster.assert_matches(real_cases)
    assert migrations() == 0
    assert all(count() > 0 for count in placed)
    assert cached() > 0


def test_each_request_leaves_one_line_in_the_routers_log(cluster):
    if not any("Logs" in line for line in cluster.output):
        cluster.wait_for_line("Logs")
    (logs,) = (Path(line.split()[1]) for line in cluster.output if line.split()[:1] == ["Logs"])
    request_id = cluster.grpc.Complete(greedy([1, 2, 3], 2)).request_id

    def lines():
        files = logs.glob("serve/replica_*router*.log")
        return [line for file in files for line in file.read_text().splitlines() if request_id in line]

    (line,) = eventually(lines, seconds=10)
    assert all(stage in line for stage in ("queue", "prefill", "transfer", "decode"))


def test_metrics_show_what_ray_was_told(cluster):
    for name in ("pool_min", "pool_max", "pool_target"):
        assert [cluster.metric(f"baton_{name}", role=role) for role in ("prefill", "decode")] == [1, 1]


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
        cluster.baton("generate", "--chat", "--temperature", "0", messages[0]["content"]).strip() == expected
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
@pytest.mark.parametrize("api", WAYS_TO_ASK)
def test_a_client_that_leaves_frees_its_work(cluster, api, stage):
    prompt = list(range(100, 4100 if stage == "prefill" else 104))
    steps = cluster.metric("baton_steps_total", role=stage)
    leave = cluster.begin(api, prompt, 4000)
    eventually(lambda: cluster.metric("baton_steps_total", role=stage) > steps)
    leave()
    cluster.assert_clean()
    assert cluster.metric("baton_steps_total", role=stage) - steps < (8 if stage == "prefill" else 200)


def test_64_streams_fill_the_batch_and_status_still_answers(cluster):
    streams = [cluster.grpc.Generate(greedy([100 + index], 2000)) for index in range(64)]
    for stream in streams:
        next(stream), next(stream)
    assert cluster.get("/health") is not None
    status = json.loads(cluster.baton("status", "--json"))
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
