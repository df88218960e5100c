"""One simulated run of one layout at one rate: whether it passed and, if not, what limited it."""

from bisect import bisect_left
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from cluster.config.settings import Settings
from loadgen.load.config import WorkloadConfig
from loadgen.load.experiment import GOOD_FRACTION
from loadgen.load.summary import Targets
from loadgen.records import Record
from loadgen.simulation.cost.model import CostModel
from loadgen.simulation.planner.layouts import Layout
from loadgen.simulation.planner.sample import replay
from loadgen.simulation.run import WorkerUsage, simulate
from loadgen.workload.plan import Conversation

# A layout keeps up if its backlog grows by no more than this share of the judged requests.
BACKLOG_GROWTH = 0.025
# Batches take several answers' time to reach their full size, so they may grow by this share of themselves.
BATCH_GROWTH = 0.1
NEARLY_FULL = 0.85
TOO_LONG = "http_400"


@dataclass(frozen=True)
class Probe:
    """The run that a search asks for."""

    layout: Layout
    rate: float
    token_s: float  # the expected time for each token of an answer
    brief: bool = False


@dataclass(frozen=True)
class TrialPlan:
    """Everything that another process needs to make the run."""

    probe: Probe
    settings: Settings
    cost: CostModel
    targets: Targets
    think_s: float
    sample: list[Conversation]
    judged: int  # conversations


@dataclass(frozen=True)
class Trial:
    """Each figure is of the judged requests. Latencies are of those that succeeded."""

    rate: float
    requests: int
    passed: bool
    kept_up: bool
    good_fraction: float
    limit: str | None  # None if the run passed
    strain: float  # The p90 latency that is nearest to its target is this multiple of it.
    ttft_p90_ms: float | None
    tpot_p50_ms: float | None
    tpot_p90_ms: float | None
    output_tokens_per_s: float
    work: float


def expected_work(
    layout: Layout, requests: int, prompt_tokens: float, output_tokens: float, steps: float
) -> float:
    """Roughly the seconds of one core that simulating takes. It is counted, so it never varies."""
    pages_s = 0.9e-6 * prompt_tokens * (1 if layout.colocated else 2)  # Each role finds pages for the prompt.
    return 500e-6 * requests + pages_s + 13e-6 * output_tokens + 220e-6 * steps


def run_trial(plan: TrialPlan) -> Trial:
    probe, targets = plan.probe, plan.targets
    run = replay(plan.sample, probe.rate, plan.judged, probe.token_s, plan.think_s)
    open_loop = WorkloadConfig(rate=probe.rate, turns=2, think_time=plan.think_s)
    step = simulate(plan.settings, plan.cost, open_loop, run.workload)
    records = step.run.records
    judged = [record for record in records if run.start_s <= record.scheduled < run.end_s]
    kept_up = _kept_up(records, run.start_s, run.end_s, len(judged))
    good_fraction = sum(map(targets.met_by, judged)) / max(1, len(judged))
    passed = kept_up and good_fraction >= GOOD_FRACTION

    done = [record for record in judged if not record.error]
    tpots = [record.tpot for record in done if record.tpot is not None]
    p90s = [_ms(times, 90) for times in ([each.ttft for each in done], tpots, [each.e2e for each in done])]
    limits = targets.ttft_ms, targets.tpot_ms, targets.e2e_ms
    steps = sum(worker.counters.steps for worker in step.workers)
    loaded_s = max(run.end_s, run.workload.conversations[-1].arrival_s)
    return Trial(
        rate=probe.rate,
        requests=len(judged),
        passed=passed,
        kept_up=kept_up,
        good_fraction=good_fraction,
        limit=None if passed else _limit(plan, judged, step.workers, loaded_s, good_fraction),
        strain=max((p90 or 0) / limit for p90, limit in zip(p90s, limits, strict=True) if limit),
        ttft_p90_ms=p90s[0],
        tpot_p50_ms=_ms(tpots, 50),
        tpot_p90_ms=p90s[1],
        output_tokens_per_s=_tokens_between(records, run.start_s, run.end_s) / (run.end_s - run.start_s),
        work=expected_work(
            probe.layout, len(records), step.summary["prompt_tokens"], step.run.output_tokens, steps
        ),
    )


def _kept_up(records: list[Record], start_s: float, end_s: float, judged: int) -> bool:
    """Compares the requests that wait for a first token, and all that are open, at the window's two ends."""

    def waiting(at: float) -> int:
        return sum(each.scheduled <= at < each.scheduled + each.ttft for each in records)

    def unfinished(at: float) -> int:
        return sum(each.scheduled <= at < each.ended for each in records)

    allowed = 2 + BACKLOG_GROWTH * judged  # The two requests cover the luck of a small sample.
    return (
        waiting(end_s) - waiting(start_s) <= allowed
        and unfinished(end_s) - unfinished(start_s) * (1 + BATCH_GROWTH) <= allowed
    )


def _ms(seconds: list[float], percentile: int) -> float | None:
    return round(1000 * float(np.percentile(seconds, percentile)), 3) if seconds else None


def _tokens_between(records: list[Record], start_s: float, end_s: float) -> int:
    return sum(bisect_left(record.chunks, end_s) - bisect_left(record.chunks, start_s) for record in records)


def _limit(
    plan: TrialPlan, judged: list[Record], workers: list[WorkerUsage], loaded_s: float, good_fraction: float
) -> str:
    """Names the target that most requests missed, and the resource that had run out, if one had."""
    done, targets = [record for record in judged if not record.error], plan.targets
    alone = {
        "TTFT": Targets(ttft_ms=targets.ttft_ms),
        "TPOT": Targets(tpot_ms=targets.tpot_ms),
        "E2E": Targets(e2e_ms=targets.e2e_ms),
    }
    misses = {name: sum(not target.met_by(record) for record in done) for name, target in alone.items()}
    misses["context"] = sum(record.error == TOO_LONG for record in judged)
    misses["backlog"] = len(judged) - len(done) - misses["context"]  # The queue was full, or time ran out.
    symptom = "backlog" if good_fraction >= GOOD_FRACTION else max(misses, key=misses.__getitem__)
    if symptom == "context":
        return symptom

    decoders = [worker for worker in workers if worker.role != "prefill"]
    prefill_busy = [each.busy_share * each.seconds / loaded_s for each in workers if each.role == "prefill"]
    steps = max(1, sum(each.counters.steps for each in decoders))
    batch_size = sum(each.counters.step_sequences for each in decoders) / steps
    colocated = plan.probe.layout.colocated
    # A request waits on a decode worker only for pages or a batch slot.
    decode_queue = not colocated and fmean(each.mean_waiting for each in decoders) > 1
    if prefill_busy and fmean(prefill_busy) > NEARLY_FULL and symptom != "TPOT":
        cause = "prefill compute"
    elif batch_size > NEARLY_FULL**2 * plan.probe.layout.max_batch_size:  # The mean includes the lead-in.
        cause = "batch size"
    elif decode_queue or fmean(each.peak_kv_share for each in decoders) > NEARLY_FULL:
        cause = "KV" if colocated else "decode KV"
    else:
        return symptom
    return f"{cause} ({symptom})"
