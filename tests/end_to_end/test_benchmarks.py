"""The benchmarks that start clusters, at a size that checks their accounting and says nothing of speed."""

import json

from typer.testing import CliRunner

from deploy.cli.main import app
from loadgen.bench.batching import POLICIES
from loadgen.bench.occupancy import GENERATING, HELD


def bench(*arguments):
    result = CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output


def test_bench_chat(tiny_model, tmp_path):
    bench("chat", tiny_model, "--pairs", 1, "--requests", 4, "--concurrency", 2, "--out", tmp_path)
    results = json.loads((tmp_path / "chat.json").read_text())
    (pair,) = results["pairs"]
    assert (pair["baton"]["requests"], pair["baton"]["failed"]) == (4, 0)
    assert results["median_ratio"] == pair["baton"]["output_tokens_per_s"] / pair["transformers_tokens_per_s"]


def test_bench_batching(tiny_model, tmp_path):
    bench(
        "batching",
        tiny_model,
        "--rounds",
        1,
        "--slots",
        4,
        "--requests",
        8,
        "--rate",
        1000,
        "--out",
        tmp_path,
    )
    trials = json.loads((tmp_path / "batching.json").read_text())["trials"]
    mixed = {trial["policy"]: trial for trial in trials if trial["workload"] == "mixed"}
    assert tuple(mixed) == POLICIES
    assert len({trial["summary"]["output_tokens"] for trial in mixed.values()}) == 1
    for trial in trials:
        padded = trial["workload"] == "mixed" and trial["policy"] in ("static", "dynamic", "bucketed")
        assert (trial["useful_prompt_share"] < 1) == (trial["useful_slot_share"] < 1) == padded
    for policy, holds_slots in (("static", True), ("continuous", False), ("disaggregated", False)):
        kinds = [kind for row in mixed[policy]["slots"] for kind, _, _ in row]
        assert (kinds.count(GENERATING), HELD in kinds) == (8, holds_slots)
    assert (tmp_path / "report.html").read_text().count("<svg") == 2 * (2 + len(POLICIES))
