"""A plan as a page: the verdict, the ranked table and the plot."""

import math

import numpy as np

from loadgen.load.experiment import GOOD_FRACTION
from loadgen.report.page import Figure, Page, Section, Table
from loadgen.report.svg import Line, line_chart, number
from loadgen.simulation.planner.planner import Planner
from loadgen.simulation.planner.results import offered_rate
from loadgen.simulation.planner.sample import lengths
from loadgen.simulation.planner.search import Candidate, Search

TIE = 1.05  # Another sample of the same workload may reorder two goodputs that are this close.
ABOUT_RANKING = (
    f"Goodput is the highest rate, in requests a second, at which a layout kept up and {GOOD_FRACTION:.0%} "
    "of requests met every target. The limit is what went wrong at the rate at which it fails. "
    "Step, batch and local are --max-step-tokens, --max-batch-size and --local-prefill-tokens."
)
ABOUT_PLOT = (
    "The best layout of each kind, at each rate that it kept up with. A user's speed is the inverse of the "
    "median TPOT. Points far to the left may miss the targets."
)


def plan_page(planner: Planner) -> Page:
    config, best = planner.config, planner.ranking[0]
    named = {"TTFT": config.slo_ttft_ms, "TPOT": config.slo_tpot_ms, "E2E": config.slo_e2e_ms}
    targets = ", ".join(f"{name} {number(limit)} ms" for name, limit in named.items() if limit)
    trial = best.shown
    tiles = [
        ("Simulated goodput, requests/s", number(best.goodput), best.layout.name),
        (
            "Output tokens/s a GPU",
            number(trial.output_tokens_per_s / best.layout.gpus),
            f"{best.layout.gpus} GPUs",
        ),
        ("TTFT, p90", f"{number(trial.ttft_p90_ms)} ms", "at that rate"),
        ("TPOT, p90", f"{number(trial.tpot_p90_ms)} ms", "at that rate"),
    ]
    return Page(
        title=f"Simulated plan: {planner.base.model} on {config.gpus} x {planner.cost.hardware.name}",
        subtitle=f"{_workload(planner)} Targets: {targets}.",
        verdicts=_verdicts(planner),
        tiles=tiles if best.goodput else [],
        notes=_notes(planner),
        sections=[
            Section("Layouts by simulated goodput", ABOUT_RANKING, _ranking(planner.ranking)),
            Section("Simulated throughput against speed", ABOUT_PLOT, figures=[_plot(planner)]),
        ],
    )


def _workload(planner: Planner) -> str:
    config, size = planner.config, len(planner.sample.turns)
    file = config.trace or config.prompts
    first = planner.sample_start + 1
    source = (
        f"Requests {first:,} to {first + size - 1:,} of {file.name}"
        if file
        else f"{size:,} generated requests"
    )
    prompts, outputs = lengths(planner.sample)
    timing = (
        "the trace's own arrivals, sped up or slowed" if planner.own_timing else f"{config.arrivals} arrivals"
    )
    return (
        f"{source}, averaging {prompts.mean():,.0f} tokens in and {outputs.mean():,.0f} out, with {timing}."
    )


def _ranking(ranking: list[Candidate]) -> Table:
    def row(candidate: Candidate) -> list[str]:
        layout = candidate.layout
        limits = [layout.max_step_tokens, layout.max_batch_size]
        limits += [] if layout.colocated else [layout.local_prefill_tokens]
        return [
            layout.name,
            "/".join(str(limit or "off") for limit in limits),
            number(candidate.goodput),
            number(candidate.failed.rate if candidate.failed else None),
            candidate.limit,
        ]

    head = ["Layout", "Step/batch/local", "Goodput", "Fails at", "Limit"]
    return Table(head, [row(candidate) for candidate in ranking], numeric=False)


def _plot(planner: Planner) -> Figure:
    def line(search: Search) -> Line:
        best = search.ranking[0]
        trials = sorted([*search.light_trials, *best.trials.values()], key=lambda trial: trial.rate)
        points = [
            (1000 / trial.tpot_p50_ms, trial.output_tokens_per_s / best.layout.gpus)
            for trial in trials
            if trial.kept_up and trial.tpot_p50_ms
        ]
        return Line(best.layout.name, points, dots=True)

    target = planner.config.slo_tpot_ms
    svg = line_chart(
        [line(search) for search in planner.searches],
        "tokens/s a user (simulated)",
        "output tokens/s a GPU (simulated)",
        x_mark=("TPOT target", 1000 / target) if target else None,
        width=1080,
        height=380,
    )
    return Figure("Tokens/s a GPU against tokens/s a user", svg, wide=True)


def _verdicts(planner: Planner) -> list[tuple[bool, str]]:
    best = planner.ranking[0]
    if not best.goodput:
        trial = best.shown
        nearest = (
            f"No layout meets the targets. The nearest is {best.layout.name}, limited by {best.limit}: at a "
            f"simulated {number(trial.rate)} requests/s, {trial.good_fraction:.0%} of requests met them. "
            f"The p90 TTFT was {number(trial.ttft_p90_ms)} ms, and TPOT {number(trial.tpot_p90_ms)} ms."
        )
        return [(False, nearest)]
    rival = next((each for each in planner.ranking if each.layout.colocated != best.layout.colocated), None)
    result = f"{best.layout.name} has a simulated goodput of {number(best.goodput)} requests/s"
    if not rival:
        sentence = f"Colocated wins, because these GPUs cannot hold two pools: {result}."
    elif not rival.goodput:
        sentence = (
            f"{best.layout.kind.title()} wins: {result}. No {rival.layout.kind} layout met the targets."
        )
    else:
        ratio = best.goodput / rival.goodput
        margin = "wins" if ratio > TIE else "wins, but by no more than the noise"
        sentence = (
            f"{best.layout.kind.title()} {margin}: {result}, {ratio:.2f} times the {number(rival.goodput)} "
            f"of the best {rival.layout.kind} layout ({rival.layout.name})."
        )
    verdicts = [(True, sentence)]
    if offered := offered_rate(planner):
        demand = f"the {number(offered)} requests/s of {'--rate' if planner.config.rate else 'the trace'}"
        if best.goodput >= offered:
            verdicts.append((True, f"That is {number(best.goodput / offered)} times {demand}."))
        else:
            gpus = math.ceil(best.layout.gpus * offered / best.goodput)
            verdicts.append((False, f"That is less than {demand}, which would take about {gpus:,} GPUs."))
    return verdicts


def _notes(planner: Planner) -> list[str]:
    config, (best, *others) = planner.config, planner.ranking
    tried = [each for search in planner.searches for each in search.ranking + search.beaten]
    notes = [
        f"Every figure is simulated, so confirm the winner with `baton load`. Of {len(planner.shapes)} ways "
        f"to divide the GPUs, {len({each.layout.pools for each in tried})} were simulated, in "
        f"{sum(len(each.trials) for each in tried)} runs. A higher --effort tries more."
    ]
    if caveat := planner.cost.shape.caveat:
        notes.append(f"{caveat} Until it can, `baton serve` refuses the serve.yaml of this plan.")
    if best.goodput and (ties := sum(each.goodput * TIE >= best.goodput for each in others)):
        notes.append(
            f"The first {ties + 1} layouts are within {TIE - 1:.0%}, so another seed may reorder them."
        )
    context, totals = planner.estimator.context(best.layout), np.add(*lengths(planner.workload))
    if too_long := int((totals > context).sum()):
        notes.append(
            f"The first layout has a context of {context:,} tokens, so it refuses {too_long:,} of the "
            f"workload's {len(totals):,} requests. Refused requests count as missing the targets."
        )
    if best.layout.gpus < config.gpus:
        notes.append(f"The first layout leaves {config.gpus - best.layout.gpus} of the GPUs unused.")
    if config.prompts:
        notes.append("The lengths of the file's prompts are estimated from their letters.")
    if flags := config.flags_without_effect:
        notes.append(f"A plan searches for the rate of an open loop, so it ignores {' and '.join(flags)}.")
    return notes
