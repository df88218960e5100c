"""The benchmarks on real clusters, at a size that checks their accounting and says nothing of speed."""

import json
import shlex
import subprocess
import sys

import pytest

from loadgen.bench.batching.occupancy import GENERATING, HELD
from loadgen.bench.batching.page import batching_page
from loadgen.bench.batching.trials import POLICIES, Setup, serve_settings, take_turn
from loadgen.bench.paired import prefix
from loadgen.workload.tokens import load_tokenizer
from tests.support.bare import Bare
from tests.support.live import BATON

MOCK_PEER = "mock: " + shlex.join([sys.executable, "-m", "tests.support.mock_server", "{port}"])


def bench(name, folder, *arguments):
    command = [*BATON, "bench", name, "--out", folder, *arguments]
    subprocess.run(list(map(str, command)), check=True)
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.long
def test_bench_peers(tiny_model, tmp_path):
    sizes = "--pairs", 2, "--requests", 4, "--single-requests", 1, "--concurrency", 2, "--length-scale", 0.25
    rows = "--row", "colocated", "--row", "single"
    results = bench("peers", tmp_path, tiny_model, "--peer", MOCK_PEER, *rows, *sizes)
    trials, baton = results["trials"], "Baton --colocated 1"
    assert [trial["server"] for trial in trials[::2]] == [baton, "mock", "mock", baton]
    assert [(trial["streams"], trial["summary"]["requests"]) for trial in trials] == [(2, 4), (1, 1)] * 4
    assert not any(trial["summary"]["cached_tokens"] for trial in trials)
    speeds = [trial["summary"]["output_tokens_per_s"] for trial in trials[::2]]
    ratio = results["comparisons"][0]["ratio"]
    assert [ratio["lowest"], ratio["highest"]] == sorted([speeds[0] / speeds[1], speeds[3] / speeds[2]])
    for allowed in results["allowed_tokens_per_s"]:
        assert 0 < allowed["by_both"] <= min(allowed["by_memory"], allowed["by_matmul"])


def test_a_prefix_is_cold_and_then_warm(tiny_cluster, tiny_model):
    setup, outcomes = prefix.Setup("tiny", prefix_tokens=320, suffix_tokens=20, pairs=3, serve_flags=[]), []
    prefix.take_pairs(setup, tiny_cluster.http_url, load_tokenizer(str(tiny_model)), print, outcomes.append)
    pairs = outcomes[-1].figures["pairs"]
    assert len(outcomes) == len(pairs) == 3
    # This tokenizer's page is 16 letters, which an earlier test's prompt may share.
    assert all(pair["cold_cached_tokens"] < 64 and pair["warm_cached_tokens"] == 320 for pair in pairs)


def test_the_batching_policies_are_accounted_for(tiny_model):
    setup = Setup("tiny", slots=4, requests=8, rate=1000, rounds=1, length_scale=1)
    counter, trials = load_tokenizer(str(tiny_model)), []
    for policy in POLICIES:
        with Bare(tiny_model, **serve_settings(policy, setup.slots)) as cluster:
            trials += take_turn(setup, cluster.http_url, counter, policy, 0, print)
            assert bool(cluster.metric("baton_prefill_tokens_total", role="prefill")) == (
                policy == "disaggregated"
            )
            assert not cluster.metric("baton_prefill_tokens_total", role="decode")
    mixed = {trial.policy: trial for trial in trials if trial.workload == "mixed"}
    assert len({trial.summary["output_tokens"] for trial in mixed.values()}) == 1
    for trial in trials:
        padded = trial.workload == "mixed" and trial.policy in ("static", "dynamic", "bucketed")
        assert (trial.useful_prompt_share < 1) == (trial.useful_slot_share < 1) == padded
    for policy, holds_slots in (("static", True), ("continuous", False), ("disaggregated", False)):
        kinds = [kind for row in mixed[policy].slots for kind, _, _ in row]
        assert (kinds.count(GENERATING), HELD in kinds) == (8, holds_slots)
    assert batching_page(setup, trials).html().count("<svg") == 2 * (2 + len(POLICIES))


@pytest.mark.long
def test_bench_scale(tiny_model, tmp_path):
    results = bench("scale", tmp_path, tiny_model, "--size", 0.02)
    assert [(row["API"], row["Streams"]) for row in results["streams"]] == [("HTTP", 20), ("gRPC", 20)]
    assert [row["Waiting"] for row in results["planning"]] == [0, 20]
    assert [row["Workers"] for row in results["queues"]] == [4, 4, 40]
    assert [row["Tokens"] for row in results["answers"]] == [10, 40, 160] * 2
    assert all(row["Router, µs a token"] > 0 < row["Peak kB an answer"] for row in results["answers"])
    (flood,) = results["overload"]
    assert flood["429s"] > 0 == flood["Other failures"] == flood["Second key's failures"]


@pytest.mark.long
def test_bench_chat(tiny_model, tmp_path):
    results = bench("chat", tmp_path, tiny_model, "--pairs", 1, "--requests", 4, "--concurrency", 2)
    (pair,) = results["pairs"]
    assert (pair["baton"]["requests"], pair["baton"]["failed"]) == (4, 0)
    assert results["median_ratio"] == pair["baton"]["output_tokens_per_s"] / pair["transformers_tokens_per_s"]


@pytest.mark.long
def test_bench_batching(tiny_model, tmp_path):
    results = bench("batching", tmp_path, tiny_model, "--rounds", 2, "--requests", 8, "--rate", 1000)
    turns = tuple(trial["policy"] for trial in results["trials"][::2])
    assert turns == POLICIES + POLICIES[::-1]
    assert (tmp_path / "report.html").exists()


@pytest.mark.long
def test_bench_prefix(tiny_model, tmp_path):
    results = bench("prefix", tmp_path, tiny_model, "--pairs", 2)
    cached = [(pair["cold_cached_tokens"], pair["warm_cached_tokens"]) for pair in results["pairs"]]
    assert cached == [(0, 1488)] * 2


@pytest.mark.long
def test_bench_goodput(tiny_model, tmp_path):
    results = bench("goodput", tmp_path, tiny_model, "--load", 0.2, "--duration", 0.5)
    assert [trial["server"] for trial in results["trials"][:4]] == ["colocated", "auto", "always", "always"]
    assert all(t["smooth_per_s"] <= t["good_per_s"] <= t["offered_per_s"] for t in results["trials"])


@pytest.mark.long
def test_bench_speculation(tiny_model, tmp_path):
    (dataset := tmp_path / "turns.jsonl").write_text(
        '{"turns": ["Hello", "Again"]}\n{"prompt": "Good day"}\n'
    )
    sizes = "--pairs", 2, "--conversations", 4, "--streams", 2, "--length-scale", 0.1
    results = bench("speculation", tmp_path, tiny_model, "--dataset", dataset, *sizes)
    assert [each["workload"] for each in results["comparisons"]] == ["edit", "sampled", "dataset"]
    off, on = (
        [t for t in results["trials"] if t["server"].endswith("off") == side] for side in (True, False)
    )
    assert [trial["requests"] for trial in off] == [trial["requests"] for trial in on]
    assert not any(trial["proposed"] for trial in off) and any(trial["proposed"] for trial in on)
    assert not any(trial["changed_answers"] for trial in results["trials"])
