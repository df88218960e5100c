import json

import pytest
from typer.testing import CliRunner

from cluster.errors import SetupError
from deploy.cli.main import app
from loadgen.errors import LoadError
from tests.support.checkpoints import LLAMA_70B

SMALL = ["--tp", "2", "--requests", "8", "--output-tokens", "5"]


@pytest.fixture
def baton(tmp_path, monkeypatch):
    """Runs in a folder where `llama` holds a config and nothing else."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").write_text(json.dumps(LLAMA_70B))
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False)


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def test_it_writes_what_baton_load_would_and_says_that_it_is_simulated(baton, tmp_path):
    shown = baton("simulate", "llama", "--gpu", "h100", *SMALL, "--out", "a").output
    result = summary(tmp_path / "a")
    assert result["simulated"] is True
    assert (result["requests"], result["failed"], result["output_tokens"]) == (8, 0, 40)
    assert [worker["id"] for worker in result["workers"]] == ["prefill-1", "decode-1"]
    assert len((tmp_path / "a/requests.jsonl").read_text().splitlines()) == 8
    assert "Simulated load test" in shown
    assert "Simulated load test" in (tmp_path / "a/report.html").read_text()
    assert "Every figure is simulated" in baton("report", "a").output
    assert "a simulated h100 cluster" in (tmp_path / "comparison.html").read_text()


def test_the_seed_alone_decides_the_records(baton, tmp_path):
    def records(seed):
        baton("simulate", "llama", *SMALL, "--rate", "20", "--routers", "2", "--seed", seed, "--out", "a")
        return (tmp_path / "a/requests.jsonl").read_text()

    assert records("1") == records("1") != records("2")


def test_a_serve_config_and_a_load_config_go_together_under_the_flags(baton, tmp_path):
    (tmp_path / "serve.yaml").write_text("model: llama\ncolocated: 3\ntp: 4\napi_key: sesame\n")
    (tmp_path / "load.yaml").write_text(
        "version: 1\nurl: http://127.0.0.1:1\nrequests: 9\noutput_tokens: 2\n"
    )
    files = ["--config", "serve.yaml", "--load-config", "load.yaml"]
    baton("simulate", *files, "--colocated", "2", "--requests", "4", "--out", "a")
    result = summary(tmp_path / "a")
    assert ([worker["tp"] for worker in result["workers"]], result["output_tokens"]) == ([4, 4], 8)
    assert "These keys of the load config have no effect on a simulation: url." in result["notes"]
    assert "sesame" not in json.dumps(result)


def test_fp8_fits_more_kv(baton, tmp_path):
    baton("simulate", "llama", *SMALL, "--out", "a")
    baton("simulate", "llama", *SMALL, "--quantization", "fp8", "--kv-cache-dtype", "fp8", "--out", "b")
    plain, fp8 = (summary(tmp_path / name) for name in "ab")
    assert fp8["workers"][0]["kv_tokens"] > 4 * plain["workers"][0]["kv_tokens"]
    assert not any("projection" in note for note in fp8["notes"])


def test_requests_are_shortened_to_the_limit_that_the_router_would_report(baton, tmp_path):
    baton("simulate", "llama", *SMALL, "--kv-tokens", "512", "--prompt-tokens", "600", "--out", "a")
    result = summary(tmp_path / "a")
    assert (result["workload"]["context"], result["workload"]["clipped"], result["failed"]) == (512, 8, 0)


def test_a_sweep_shows_the_workers_of_its_fastest_step_that_passed(baton, tmp_path):
    baton("simulate", "llama", *SMALL, "--sweep", "--sweep-steps", "2", "--out", "a")
    result = summary(tmp_path / "a")
    assert result["sweep"]["max_rate"] == 2
    assert result["workers"][0]["seconds"] == result["duration_s"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "do not fit a prefill worker at TP 1: raise --tp"),
        (["--tp", "2", "--kv-tokens", "900000"], "lower --kv-tokens"),
        (["--tp", "4", "--gpus-per-node", "2"], "never spans nodes"),
        (["--gpu", "abacus"], "choose from"),
        (["--device", "cpu"], "--calibrate"),
        (["--no-ignore-eos"], "needs a real model"),
    ],
)
def test_what_cannot_be_simulated_is_an_error_before_anything_is_written(baton, tmp_path, flags, words):
    with pytest.raises((SetupError, LoadError), match=words):
        baton("simulate", "llama", *flags, "--out", "a")
    assert not (tmp_path / "a").exists()


@pytest.mark.parametrize("flag", ["--url", "--http-port", "--warmup", "--ray-address"])
def test_a_flag_that_would_mean_nothing_is_refused_by_name(baton, flag):
    refusal = baton("simulate", "llama", flag, "1")
    assert refusal.exit_code == 2
    assert flag in refusal.output


def test_speculation_gains_by_its_acceptance_and_a_draft_has_its_price(baton, tmp_path):
    def run(*flags):
        sizes = "--requests", "2", "--concurrency", "1", "--prompt-tokens", "100", "--output-tokens", "200"
        baton("simulate", "llama", "--tp", "2", *sizes, *flags, "--out", "a")
        result = summary(tmp_path / "a")
        assert result["output_tokens"] == 400
        return result["tpot_ms"]["p50"], result["workers"][1]

    (tmp_path / "small").mkdir()
    small = {
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
    }
    (tmp_path / "small/config.json").write_text(json.dumps(LLAMA_70B | small))
    (plain_ms, plain), (free_ms, free), (drafted_ms, drafted) = (
        run("--acceptance", "0.7", "--speculate", choice) for choice in ("off", "ngram", "small")
    )
    assert run()[0] == plain_ms > 1.5 * drafted_ms > 1.5 * free_ms
    assert (
        not plain["counters"]["speculative_proposed_tokens"]
        and free["counters"]["speculative_accepted_tokens"]
    )
    assert drafted["kv_tokens"] < free["kv_tokens"] == plain["kv_tokens"]
