"""Three Ray nodes, each with its own network stack, one CPU and some declared GPUs."""

import json
import random
import time
from urllib.parse import urlsplit

import pytest
import yaml

from tests.end_to_end.cases import tiny_cases
from tests.end_to_end.nodes.ray_nodes import ROOT
from tests.support.checkpoints import reference_tokens
from tests.support.live import eventually, greedy

STREAM_TOKENS = 1200
PATIENCE_S = 240


def open_streams(client, seed, count=4):
    """Begins long answers, and returns the prompt, the tokens so far and the open call of each."""
    chance, streams = random.Random(seed), []
    prompts = [[chance.randrange(256) for _ in range(40)] for _ in range(count)]
    calls = [client.grpc.Generate(greedy(prompt, STREAM_TOKENS)) for prompt in prompts]
    for prompt, call in zip(prompts, calls, strict=True):
        tokens = []
        while len(tokens) < 2:  # The second comes from a decode worker.
            tokens += next(call).token_ids
        streams.append((prompt, tokens, call))
    return streams


def assert_whole(streams, model):
    for prompt, tokens, call in streams:
        tokens += [token for message in call for token in message.token_ids]
        assert tokens == reference_tokens(model, prompt, STREAM_TOKENS)


def ready_workers(client):
    try:
        client.get("/health")
        return [worker for worker in client.workers() if worker["state"] == "ready"]
    except OSError:
        time.sleep(1)  # Nothing answers yet.
        return []


@pytest.mark.long
def test_streams_survive_a_cut_cable_and_the_loss_of_a_node(nodes, tiny_model):
    nodes.start(dashboard=False)
    shape = [
        "--decode",
        2,
        "--disaggregate",
        "always",
        "--device",
        "cpu",
        "--dtype",
        "float32",
        "--threads",
        1,
    ]
    baton = nodes.baton_serve(nodes.head, tiny_model, *shape, "--interface", "fabric")
    baton.wait_for("Baton is ready")
    assert "http://127.0.0.1:8000/v1" in baton.wait_for("OpenAI API")
    client = nodes.client("127.0.0.1")
    assert sorted(w["node"] for w in client.workers()) == [m.addresses["fabric"] for m in nodes.machines]

    client.assert_matches(tiny_cases(tiny_model, count=8))
    assert client.metric("baton_kv_transfer_bytes_total") > 0
    assert client.metric("baton_prefill_tokens_total", role="decode") == 0

    victim = next(m for w in client.workers("decode") if (m := nodes.machine_of(w)) is not nodes.head)
    streams = open_streams(client, seed=1)
    nodes.cut(victim, "fabric")
    assert_whole(streams, tiny_model)
    eventually(lambda: client.metric("baton_request_migrations_total"))
    eventually(lambda: len(client.workers()) == 2, PATIENCE_S)
    nodes.mend(victim, "fabric")
    eventually(lambda: len(ready_workers(client)) == 3, PATIENCE_S)
    client.assert_clean()

    migrations = client.metric("baton_request_migrations_total")
    streams = open_streams(client, seed=2)
    victim.power_off()
    assert_whole(streams, tiny_model)
    eventually(lambda: client.metric("baton_request_migrations_total") > migrations)
    eventually(lambda: len(client.workers()) == 2, PATIENCE_S)
    client.assert_clean()

    assert baton.interrupt() == 0, baton.output
    assert "Traceback" not in baton.output
    # Until Ray gives up on the lost node, it counts the CPU that the node last reported in use.
    eventually(lambda: nodes.cpu_usage().endswith("/2.0"), PATIENCE_S)
    assert nodes.cpu_usage() == "0.0/2.0"


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_serve_deploy_with_two_routers_and_workers_of_two_gpus(nodes, tiny_model):
    nodes.start(dashboard=True)
    config = yaml.safe_load((ROOT / "deploy/configs/serve-70b.yaml").read_text())
    (application,) = config["applications"]
    application |= {"name": "resident", "import_path": "declared_gpus:build"}
    application["args"] |= {"model": str(tiny_model), "dtype": "float32", "prefill": 1, "decode": 2}
    application["args"] |= {"max_model_len": 2048, "kv_tokens": 16_384, "disaggregate": "always"}
    application["args"] |= {"prefill_tp": 2, "max_step_tokens": 2048}
    for key in ("device", "quantization", "kv_cache_dtype"):  # The answers must equal float32's.
        del application["args"][key]
    nodes.serve_deploy(config)

    clients = [nodes.client(machine.addresses["front"]) for machine in nodes.machines]
    eventually(lambda: all(len(ready_workers(client)) == 3 for client in clients), PATIENCE_S)
    workers = clients[0].workers()
    assert sorted((w["node"], w["tp"]) for w in workers) == [
        (m.addresses["front"], 2) for m in nodes.machines
    ]
    for machine in nodes.machines:
        (given,) = (json.loads(path.read_text()) for path in nodes.home(machine).glob("gpus-*.json"))
        assert given == {"node": machine.addresses["front"], "devices": ["cuda:0", "cuda:1"]}

    cases = tiny_cases(tiny_model, count=6)
    for client in clients:
        client.assert_matches(cases)
    assert list(clients[1].grpc.Complete(greedy(cases[0][0], len(cases[0][1]))).token_ids) == cases[0][1]
    assert clients[1].grpc.Complete.future(greedy([1], 8, temperature=-1)).code().name == "INVALID_ARGUMENT"
    status = nodes.serve_status()["resident"]
    assert status["deployments"]["router"]["replica_states"] == {"RUNNING": 2}

    # Two GPUs are free, but on different nodes.
    streams = open_streams(clients[0], seed=3)
    application["deployments"][0]["user_config"] = {"decode": "3:4"}
    nodes.serve_deploy(config)
    reason = eventually(
        lambda: json.loads(clients[0].get("/v1/cluster"))["pools"][1]["unplaced_reason"], PATIENCE_S
    )
    assert "2 GPU on one node" in reason
    assert_whole(streams, tiny_model)
    assert [w["id"] for w in clients[0].workers()] == [w["id"] for w in workers]
    assert clients[0].metric("baton_request_migrations_total") == 0

    assert_a_guest_leaves_the_cluster_as_it_was(nodes, tiny_model)
    clients[0].assert_matches(cases)


def assert_a_guest_leaves_the_cluster_as_it_was(nodes, model):
    shape = [model, "--device", "cpu", "--dtype", "float32", "--colocated", 1, "--routers", 2]
    arguments = [*shape, "--host", "0.0.0.0", "--http-port", 8100, "--grpc-port", 9100]
    guest = nodes.baton_serve(nodes.machines[1], *arguments)
    urls = guest.wait_for("OpenAI API").split()[2:]
    assert urls
    for url in urls:
        nodes.client(urlsplit(url).hostname, 8100, 9100).assert_matches(tiny_cases(model, count=3))

    arguments = [*shape, "--http-port", 8200, "--grpc-port", 9200]
    refusals = {
        "already has an application named baton": nodes.baton_serve(nodes.head, *arguments),
        "token": nodes.baton_serve(nodes.machines[2], *arguments, RAY_AUTH_TOKEN="wrong"),
        "this machine is not one of its nodes": nodes.baton_serve(nodes.add_machine(), *arguments),
    }
    for complaint, refused in refusals.items():
        assert refused.wait() == 1, refused.output
        assert complaint in refused.output.splitlines()[-1], refused.output

    assert guest.interrupt() == 0, guest.output
    assert list(nodes.serve_status()) == ["resident"]
