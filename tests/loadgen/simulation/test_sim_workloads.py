import json

import pytest

from cluster.config.settings import Settings
from loadgen.load.config import WorkloadConfig
from loadgen.load.experiment import plan
from loadgen.simulation.config import SimulationConfig
from loadgen.simulation.experiment import simulate_experiment
from loadgen.simulation.run import simulate
from loadgen.workload.tokens import TokenCounter
from tests.loadgen.simulation.costs import FlatCost

COUNTER = TokenCounter()
ONE_WORKER = Settings(colocated=1)
REQUEST_S = 0.301  # three steps of 0.1 s, and a message each way


def run(settings=ONE_WORKER, cost=None, options=None, **flags):
    lengths = {} if "trace" in flags or "prompts" in flags else {"prompt_tokens": "40", "output_tokens": "3"}
    config = WorkloadConfig(**lengths | flags)
    return simulate(settings, cost or FlatCost(), config, plan(config, COUNTER, None), **options or {})


def column(step, name):
    return [getattr(record, name) for record in step.run.records]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_a_closed_loop_sends_each_request_when_the_last_one_ends():
    step = run(concurrency=1, requests=3)
    assert column(step, "scheduled") == pytest.approx([0, REQUEST_S, 2 * REQUEST_S])
    assert step.summary["output_tokens_per_s"] == pytest.approx(3 / REQUEST_S)
    [worker] = step.workers
    assert worker.busy_share == pytest.approx(0.3 / REQUEST_S)
    assert (worker.counters.steps, worker.counters.prefill_tokens, worker.kv_tokens) == (9, 120, 65536)
    assert worker.peak_kv_share == 3 / 4096


def test_waiting_for_a_place_in_an_open_loop_counts_as_latency():
    step = run(rate=10, arrivals="constant", concurrency=1, requests=2)
    assert column(step, "lag") == pytest.approx([0, REQUEST_S - 0.1])
    assert step.run.held_back


def test_only_requests_with_the_same_prefix_share_it():
    step = run(concurrency=1, requests=4, prefix_tokens=70, prefixes=2)
    assert column(step, "cached_tokens") == [0, 0, 64, 64]


def test_a_later_turn_comes_after_the_think_time_with_its_history_cached():
    step = run(concurrency=1, requests=2, turns=2, think_time=5, output_tokens="10")
    assert column(step, "prompt_tokens") == [40, 90]
    assert column(step, "cached_tokens") == [0, 48]
    assert step.run.records[1].scheduled == step.run.records[0].ended + 5


def test_a_trace_keeps_its_times_and_shares_the_blocks_that_it_names(tmp_path):
    rows = [
        {"timestamp": 0, "input_length": 1100, "output_length": 2, "hash_ids": [1, 2, 3]},
        {"timestamp": 4000, "input_length": 1100, "output_length": 2, "hash_ids": [1, 4, 3]},
    ]
    step = run(trace=write_lines(tmp_path / "trace.jsonl", rows))
    assert (column(step, "sent"), column(step, "cached_tokens")) == ([0, 4], [0, 512])


def test_prompts_from_a_file_share_their_first_words(tmp_path):
    rows = [{"prompt": "word " * 20 + ending * 20, "max_tokens": 1} for ending in ("this ", "that ")]
    step = run(prompts=write_lines(tmp_path / "prompts.jsonl", rows), concurrency=1)
    assert (column(step, "prompt_tokens"), column(step, "cached_tokens")) == ([40, 40], [0, 16])


def test_a_stall_ends_in_a_timeout_and_a_note():
    step = run(cost=FlatCost(step_s=20), options={"timeout_s": 30}, requests=2)
    assert step.complete
    assert column(step, "error") == ["timeout", "timeout"]
    assert (
        "2 answers stalled for 5 s or more between two tokens, the worst for 10 s." in step.summary["notes"]
    )


def test_a_run_in_which_every_request_is_refused_has_a_summary():
    step = run(Settings(colocated=1, kv_tokens=32), requests=2)
    assert (step.summary["errors"]["http_400"]["count"], step.summary["goodput_per_s"]) == (2, 0)


def test_a_workload_that_was_shortened_gets_a_note():
    config = WorkloadConfig(requests=1, prompt_tokens="100", output_tokens="2")
    step = simulate(Settings(colocated=1, kv_tokens=64), FlatCost(), config, plan(config, COUNTER, 64))
    assert step.summary["notes"] == ["Shortened to fit the context of 64 tokens: 1 of the requests."]


def test_a_caller_can_stop_a_run_early():
    step = run(options={"stop": lambda run: run.duration_s >= 1}, concurrency=1, requests=100)
    assert (step.complete, len(step.run.records)) == (False, 3)


def test_a_sweep_finds_the_rate_that_the_worker_can_serve():
    config = SimulationConfig(
        sweep=True, arrivals="constant", prompt_tokens="40", output_tokens="3", slo_ttft_ms=300
    )
    steps = simulate_experiment(Settings(colocated=1, max_batch_size=1), FlatCost(), config, 8192)
    best = max(step.outline["offered_rate"] for step in steps if step.passed)
    assert 1 / 0.3 / 1.1 < best < 1 / 0.3 * 1.02
