import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from cluster.config.file import read_config
from cluster.config.parsing import parse_settings
from cluster.config.settings import Settings
from cluster.errors import SetupError
from deploy.cli.main import app
from loadgen.errors import LoadError
from loadgen.simulation.cost.hardware import Hardware
from loadgen.simulation.cost.model import CostModel
from loadgen.simulation.cost.shape import shape_from_config
from loadgen.simulation.planner import planner as planning
from loadgen.simulation.planner.config import PlanConfig
from loadgen.simulation.planner.layouts import Layout, Pool, divisions, tp_choices
from loadgen.simulation.planner.planner import Planner, plan_workload
from loadgen.simulation.planner.report import plan_page
from loadgen.simulation.planner.sample import lengths, replay
from loadgen.simulation.planner.search import RUNG, Candidate
from loadgen.simulation.planner.trial import Probe, Trial, run_trial
from tests.support.checkpoints import LLAMA_70B

pytestmark = pytest.mark.slow

SHORT = ["--prompt-tokens", "500", "--output-tokens", "4", "--effort", "0.0002"]
ONE_AND_ONE = Layout((Pool("prefill", 1, 2), Pool("decode", 1, 2)), local_prefill_tokens=0)


def planner_for(kv_tokens=None, **flags):
    config = PlanConfig(**{"gpus": 4, "slo_tpot_ms": 50, **flags})
    cost = CostModel(shape_from_config(LLAMA_70B), Hardware.named("h100"))
    return Planner(config, Settings(kv_tokens=kv_tokens), cost, plan_workload(config))


def trial_of(planner, layout, rate):
    return run_trial(pickle.loads(pickle.dumps(planner.trial_plan(Probe(layout, rate, 0.035)))))


def search_with(monkeypatch, planner, capacity):
    """Replaces the simulator by a function from a layout to the highest rate that it passes."""

    def fake_trial(plan):
        passed = plan.probe.rate <= capacity(plan.probe.layout)
        limit = None if passed else "TTFT"
        return Trial(plan.probe.rate, 100, passed, passed, 0.6 + 0.4 * passed, limit, 1, 900, 30, 40, 1000, 1)

    monkeypatch.setattr(planning, "run_trial", fake_trial)
    planner.search(executor=ThreadPoolExecutor(2))
    return planner.ranking


def write_trace(path, rows):
    lines = [f"{at},{prompt},{output}" for at, prompt, output in rows]
    path.write_text("\n".join(["TIMESTAMP,ContextTokens,GeneratedTokens", *lines]))
    return path


@pytest.fixture
def baton(tmp_path, monkeypatch):
    """Runs in a folder where `llama` holds only a config, with threads in place of processes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(planning, "_process_pool", ThreadPoolExecutor)
    (tmp_path / "llama").mkdir()
    (tmp_path / "llama/config.json").write_text(json.dumps(LLAMA_70B))
    return lambda *arguments: CliRunner().invoke(app, arguments, catch_exceptions=False).output


def written(folder):
    return json.loads((folder / "plan.json").read_text())


def test_it_writes_a_ranking_a_report_and_a_config_that_simulate_accepts(baton, tmp_path):
    shown = baton("plan", "llama", "--gpus", "4", *SHORT, "--rate", "1000", "--out", "a")
    plan = written(tmp_path / "a")
    assert (plan["format_version"], plan["simulated"], plan["meets_targets"]) == (1, True, True)
    goodputs = [candidate["goodput_per_s"] for candidate in plan["candidates"]]
    assert goodputs == sorted(goodputs, reverse=True)
    assert {candidate["kind"] for candidate in plan["candidates"]} == {"colocated", "disaggregated"}
    for candidate in plan["candidates"]:
        assert sum(parse_settings(candidate["settings"]).worker_tps) == candidate["gpus"] <= 4
        passed = [run["rate"] for run in candidate["runs"] if run["passed"]]
        assert candidate["goodput_per_s"] == pytest.approx(max(passed), abs=1e-4)
    assert read_config(tmp_path / "a/serve.yaml") == plan["candidates"][0]["settings"]
    assert "Colocated wins" in shown and "less than the 1,000 requests/s of --rate" in shown
    report = (tmp_path / "a/report.html").read_text()
    assert "Simulated plan" in report and "tokens/s a user (simulated)" in report and "<circle" in report
    assert "Simulated load test" in baton(
        "simulate", "--config", "a/serve.yaml", "--requests", "2", "--out", "b"
    )

    baton("plan", "llama", "--gpus", "4", *SHORT, "--rate", "1000", "--out", "c")
    assert written(tmp_path / "c") == plan


def test_it_names_the_nearest_layout_when_none_meets_the_targets(baton, tmp_path):
    shown = baton("plan", "llama", "--gpus", "4", *SHORT, "--slo-tpot-ms", "2", "--out", "a")
    plan = written(tmp_path / "a")
    assert "No layout meets the targets. The nearest is 1 colocated TP4, limited by TPOT" in shown
    assert not plan["meets_targets"] and not any(each["goodput_per_s"] for each in plan["candidates"])
    assert "only came nearest" in (tmp_path / "a/serve.yaml").read_text()


def test_a_plan_in_fp8_is_a_config_that_baton_serves(baton, tmp_path):
    types = ["--quantization", "fp8", "--kv-cache-dtype", "fp8", "--gpu-memory-utilization", "0.97"]
    shown = baton("plan", "llama", "--gpus", "1", *types, *SHORT, "--out", "a")
    assert "cannot yet serve" not in shown and written(tmp_path / "a")["servable"]
    settings = parse_settings(read_config(tmp_path / "a/serve.yaml"))
    assert (settings.quantization, settings.kv_cache_dtype, settings.gpu_memory_utilization) == (
        "fp8",
        "fp8",
        0.97,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gpus", "0"], "--gpus must be above 0"),
        (["--gpus", "5000"], "--gpus must be at most"),
        (["--gpus", "1"], "does not fit on 1 x h100"),
        (["--gpus", "16", "--gpus-per-node", "1"], "--gpus-per-node 1"),
        (["--gpu", "h900"], "h900"),
        (["--quantization", "fp3"], "--quantization"),
        (["--max-model-len", "200000"], "131072"),
        (["--slo-ttft-ms", "0", "--slo-tpot-ms", "0"], "needs a latency target"),
        (["--trace", "absent.csv"], "cannot read absent.csv"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(baton, tmp_path, flags, message):
    with pytest.raises((SetupError, LoadError), match=message):
        baton("plan", "llama", *flags, "--out", "a")
    assert not (tmp_path / "a").exists()


def test_no_worker_spans_nodes():
    assert tp_choices(16, 8, heads=64) == [1, 2, 4, 8]
    found = list(divisions(12, 6, tp_choices(12, 6, heads=64)))
    assert (Pool("colocated", 2, 4),) in found  # A third would need GPUs of both nodes.
    assert (Pool("prefill", 2, 2), Pool("decode", 2, 4)) in found
    assert all(Layout(pools).gpus <= 12 for pools in found)
    assert all(sum(pool.workers for pool in pools if pool.tp >= 4) <= 2 for pools in found)


def test_the_simulator_overrules_the_arithmetic(monkeypatch):
    planner = planner_for(gpus=8, prompt_tokens="2000", output_tokens="200")
    first, second = [shape for shape in planner.shapes if not shape.colocated][:2]
    guess = planner.estimator.estimate(first).rate
    surprise = replace(second, local_prefill_tokens=512)
    ranking = search_with(
        monkeypatch, planner, lambda layout: guess * {second: 2, surprise: 3}.get(layout, 0.5)
    )
    assert [candidate.layout for candidate in ranking[:2]] == [surprise, second]
    assert 3 * guess / RUNG < ranking[0].goodput <= 3 * guess
    assert plan_page(planner).verdicts[0][1].startswith("Disaggregated wins: ")


def test_colocated_step_sizes_are_searched_and_a_near_tie_is_called_one(monkeypatch):
    planner = planner_for(gpus=8, prompt_tokens="2000", output_tokens="200")
    first = next(shape for shape in planner.shapes if shape.colocated)
    guess, better = (
        planner.estimator.estimate(first).rate,
        first.with_step(max(each for each in first.step_choices if each < first.max_step_tokens)),
    )

    def capacity(layout):
        return guess * (1.5 if layout == better or not layout.colocated else 1)

    assert search_with(monkeypatch, planner, capacity)[0].layout == better
    page = plan_page(planner)
    assert "no more than the noise" in page.verdicts[0][1]
    assert any("another seed may reorder" in note for note in page.notes)


def test_a_pass_above_a_failure_does_not_count():
    def trial(rate, passed):
        return Trial(rate, 100, passed, True, 0.9, None, 1, 1, 1, 1, 1, 1)

    assert (
        Candidate(ONE_AND_ONE, None, {1: trial(1, True), 2: trial(2, False), 3: trial(3, True)}).goodput == 1
    )


def test_an_overload_fails_although_a_short_run_meets_the_targets():
    planner = planner_for(
        prompt_tokens="2000", output_tokens="2", slo_ttft_ms=60_000, slo_tpot_ms=0, effort=0.02
    )
    capacity = planner.estimator.estimate(ONE_AND_ONE).rate
    assert trial_of(planner, ONE_AND_ONE, 0.8 * capacity).passed
    overloaded = trial_of(planner, ONE_AND_ONE, 1.2 * capacity)
    assert overloaded.good_fraction == 1
    assert (overloaded.passed, overloaded.limit) == (False, "prefill compute (backlog)")


def test_scarce_kv_is_named_as_the_limit():
    planner = planner_for(kv_tokens=4096, prompt_tokens="1000", output_tokens="100", effort=0.001)
    assert trial_of(planner, ONE_AND_ONE, 3).limit == "decode KV (TTFT)"


def test_requests_longer_than_the_context_count_against_a_layout(tmp_path):
    rows = [(row, 70_000 if row % 5 == 0 else 100, 2) for row in range(10)]
    planner = planner_for(trace=write_trace(tmp_path / "trace.csv", rows), slo_ttft_ms=60_000, effort=0.01)
    trial = trial_of(planner, ONE_AND_ONE, 0.1)
    assert (trial.good_fraction, trial.limit) == (0.8, "context")
    assert planner.shapes[0].name == "1 colocated TP4"


def test_a_trace_keeps_its_bursts_unless_a_rate_is_given(tmp_path):
    trace = write_trace(tmp_path / "trace.csv", [(at, 100, 10) for at in (0, 1, 2, 30)])
    run = replay(planner_for(trace=trace).sample.conversations, rate=1, judged=4, token_s=0.5, think_s=0)
    times = [conversation.arrival_s - run.start_s for conversation in run.workload.conversations]
    assert [time for time in times if 0 <= time < 4] == pytest.approx([0, 0.1, 0.2, 3])
    assert times[0] <= -4 and times[-1] >= 8  # The cluster is loaded for a request's life on either side.
    assert len({turn.passages for turn in run.workload.turns}) == len(times)
    steady = planner_for(trace=trace, rate=5, arrivals="constant").sample
    assert [conversation.arrival_s for conversation in steady.conversations] == [0, 1, 2, 3]


def test_the_sample_is_typical_of_the_whole_trace(tmp_path):
    rows = [(row, 10 + row, 2) for row in range(1000)]
    prompts, _ = lengths(planner_for(trace=write_trace(tmp_path / "trace.csv", rows), effort=0.001).sample)
    assert len(prompts) < 200 and prompts.mean() == pytest.approx(510, rel=0.15)
