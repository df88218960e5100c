"""`baton load` and `baton soak` against a real cluster."""

import json
import subprocess

import pytest

from loadgen.workload.tokens import load_tokenizer
from tests.loadgen.soak.test_runner import outcomes, soak
from tests.support.bare import Bare
from tests.support.live import BATON

CONTEXT = 1024
# Seconds, prompt tokens, output tokens and Mooncake's blocks. The last row is over the context.
ROWS = [
    (0.0, 600, 12, [0, 1]),
    (0.0, 700, 1, [0, 2]),
    (0.1, 30, 40, [3]),
    (0.3, 530, 7, [0, 4]),
    (0.3, 1500, 20, [0, 1, 5]),
]
AZURE = ["TIMESTAMP,ContextTokens,GeneratedTokens"] + [
    f"2023-11-16 18:15:{46 + seconds:.7f},{prompt},{output}" for seconds, prompt, output, _ in ROWS
]
MOONCAKE = [
    json.dumps(
        {"timestamp": seconds * 1000, "input_length": prompt, "output_length": output, "hash_ids": ids}
    )
    for seconds, prompt, output, ids in ROWS
]


@pytest.fixture(scope="module")
def cluster(tiny_model):
    with Bare(tiny_model, max_model_len=CONTEXT, disaggregate="always") as bare:
        yield bare


@pytest.mark.parametrize(("lines", "api"), [(AZURE, "http"), (MOONCAKE, "grpc")], ids=["azure", "mooncake"])
def test_a_trace_replays_with_no_failure(cluster, tiny_model, tmp_path, lines, api):
    (trace := tmp_path / "trace").write_text("\n".join(lines))
    url = getattr(cluster, f"{api}_url")
    flags = ["--url", url, "--trace", trace, "--tokenizer", tiny_model, "--out", tmp_path]
    subprocess.run([*BATON, "load", *flags], check=True)

    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["requests"], summary["failed"]) == (len(ROWS), 0)
    assert (summary["workload"]["context"], summary["workload"]["clipped"]) == (CONTEXT, 1)
    assert summary["prompt_tokens"] == summary["workload"]["total_prompt_tokens"]
    assert summary["output_tokens"] == sum(output for _, _, output, _ in ROWS)
    assert summary["stage_ms"]["transfer"]["max"] > 0
    assert "<svg" in (tmp_path / "report.html").read_text()
    cluster.assert_clean()


async def test_a_short_soak_passes_every_check(cluster, tiny_model, monkeypatch):
    monkeypatch.setattr("loadgen.soak.runner.MAX_ROUND_S", 1)
    test = await soak(cluster.http_url, load_tokenizer(str(tiny_model)), rounds=10, concurrency=8)
    assert outcomes(test, "failed") == outcomes(test, "not checked") == {}
    assert "all exact (float32)" in outcomes(test, "passed")["Corrupted answers"]
    assert set(test.counts) == {"normal", "canary", "cancel", "bad"}
    cluster.assert_clean()
