"""Requests a second within latency limits: disaggregated against colocated serving, on the same cores."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from itertools import pairwise, product
from statistics import median

from cluster.model.hub import fetch_model
from loadgen.bench.measure import measure, warm_up
from loadgen.bench.outcome import Keep, Outcome, cache_notes
from loadgen.bench.servers import ServersUnderTest, in_turn
from loadgen.load.driver import Run
from loadgen.load.summary import Summary, Targets, summarise
from loadgen.report.page import Figure, Page, Section, Table
from loadgen.report.svg import Line, line_chart, number
from loadgen.workload.arrivals import arrival_times
from loadgen.workload.plan import Workload, chat_workload
from loadgen.workload.tokens import TokenCounter, load_tokenizer

COLOCATED = "colocated"
FLAGS = {
    COLOCATED: ["--colocated", "1"],
    "auto": ["--disaggregate", "auto"],
    "always": ["--disaggregate", "always"],
}
# Each workload's prompt lengths and answer lengths.
WORKLOADS = {
    "prompt-heavy": ("uniform:192,448", "uniform:16,48"),
    "answer-heavy": ("uniform:16,48", "uniform:64,128"),
}
CAPACITY_REQUESTS = 16
LEAST_REQUESTS = 4
# Version 1 of goodput.json has these names for two fields of `Setup`.
STORED_KEYS = {"tpot_ms": "mean_gap_ms", "max_itl_ms": "longest_gap_ms"}


@dataclass(frozen=True)
class Setup:
    model: str
    workloads: Sequence[str]
    loads: Sequence[float]  # shares of the colocated worker's capacity
    duration_s: float
    rounds: int
    ttft_ms: float
    tpot_ms: float
    max_itl_ms: float
    length_scale: float
    serve_flags: Sequence[str]


@dataclass(frozen=True)
class Trial:
    workload: str
    load: float
    round: int
    server: str
    offered_per_s: float
    good_per_s: float  # within the limits on TTFT and TPOT
    smooth_per_s: float  # also within the limit on the longest ITL
    summary: Summary


def compare(setup: Setup, say: Callable[[str], None], keep: Keep) -> None:
    folder = str(fetch_model(setup.model, weights=True))
    with ServersUnderTest(say) as servers:
        for name, flags in FLAGS.items():
            servers.start_baton(name, [folder, *setup.serve_flags, *flags])
        take_turns(setup, servers.turn, load_tokenizer(folder), say, keep)


def take_turns(
    setup: Setup,
    turn: Callable[[str], AbstractContextManager[str]],
    counter: TokenCounter,
    say: Callable[[str], None],
    keep: Keep,
) -> None:
    """All the servers get the same requests at the same moments, and none gets a prompt twice."""
    capacities = {}
    for server in FLAGS:
        with turn(server) as url:
            warm_up(url, counter)
            for edition, name in enumerate(setup.workloads if server == COLOCATED else (), 1):
                burst = replace(_workload(setup, counter, name, 0, CAPACITY_REQUESTS), edition=edition)
                capacities[name] = summarise(measure(url, burst, streams=None))["requests_per_s"]
                say(f"{name}: the colocated worker serves {capacities[name]:.2f} requests/s at most")
    trials = []
    for seed, (round_, name, load) in enumerate(product(range(setup.rounds), setup.workloads, setup.loads)):
        rate = load * capacities[name]
        count = max(LEAST_REQUESTS, round(rate * setup.duration_s))
        workload = _workload(setup, counter, name, seed, count)
        workload = workload.arriving_at(arrival_times("poisson", rate, count, seed))
        for server in in_turn(list(FLAGS), seed):
            with turn(server) as url:
                run = measure(url, workload, streams=None)
            good, smooth = (rate * share for share in good_shares(setup, run))
            trials.append(Trial(name, load, round_, server, rate, good, smooth, summarise(run)))
            say(f"{name}, {rate:.2f} requests/s, {server}: {good:.2f} good, {smooth:.2f} smooth")
        keep(_outcome(setup, capacities, trials))


def good_shares(setup: Setup, run: Run) -> tuple[float, float]:
    good = list(filter(Targets(setup.ttft_ms, setup.tpot_ms).met_by, run.records))
    smooth = sum(
        all(1000 * (later - earlier) <= setup.max_itl_ms for earlier, later in pairwise(record.chunks))
        for record in good
    )
    return len(good) / len(run.records), smooth / len(run.records)


def _workload(setup: Setup, counter: TokenCounter, name: str, seed: int, count: int) -> Workload:
    prompt, output = WORKLOADS[name]
    return chat_workload(
        counter, seed, count, prompt_tokens=prompt, output_tokens=output, length_scale=setup.length_scale
    )


def _outcome(setup: Setup, capacities: dict[str, float], trials: list[Trial]) -> Outcome:
    sections = [
        _section(name, capacity, its_trials)
        for name, capacity in capacities.items()
        if (its_trials := [trial for trial in trials if trial.workload == name])
    ]
    subtitle = (
        f"{setup.model}. A request is good if its TTFT is at most {setup.ttft_ms:g} ms and its TPOT "
        f"at most {setup.tpot_ms:g} ms. It is smooth if, in addition, no ITL is over "
        f"{setup.max_itl_ms:g} ms. Rates are requests a second."
    )
    notes = cache_notes(trial.summary for trial in trials)
    return Outcome(
        {
            "setup": {STORED_KEYS.get(name, name): value for name, value in asdict(setup).items()},
            "capacity_per_s": capacities,
            "trials": list(map(asdict, trials)),
        },
        Page("Goodput", subtitle, verdicts=[], tiles=[], notes=notes, sections=sections),
    )


def _section(name: str, capacity: float, trials: list[Trial]) -> Section:
    rows = []
    good: dict[str, list[tuple[float, float]]] = {server: [] for server in FLAGS}
    smooth: dict[str, list[tuple[float, float]]] = {server: [] for server in FLAGS}
    for rate, server in product(sorted({trial.offered_per_s for trial in trials}), FLAGS):
        rounds = [trial for trial in trials if (trial.offered_per_s, trial.server) == (rate, server)]
        good[server].append((rate, median(trial.good_per_s for trial in rounds)))
        smooth[server].append((rate, median(trial.smooth_per_s for trial in rounds)))
        rows.append(
            [
                server,
                *(f"{value:.2f}" for value in (rate, good[server][-1][1], smooth[server][-1][1])),
                str(sum(trial.summary["requests"] for trial in rounds)),
                number(median(trial.summary["ttft_ms"]["p90"] or 0 for trial in rounds)),
                number(median(trial.summary["tpot_ms"]["p90"] or 0 for trial in rounds)),
                number(median(trial.summary["itl_ms"]["p99"] or 0 for trial in rounds)),
            ]
        )
    head = ["", "Offered", "Good", "Smooth", "Sent", "TTFT p90, ms", "TPOT p90", "ITL p99"]
    figures = [
        Figure(title, line_chart([Line(*line) for line in lines.items()], "offered a second", "a second"))
        for title, lines in (("Good requests", good), ("Smooth requests", smooth))
    ]
    title = f"{name.capitalize()}: the colocated worker serves {capacity:.2f} a second at most"
    return Section(title, table=Table(head, rows), figures=figures)
