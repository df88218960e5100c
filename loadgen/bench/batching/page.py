"""The page that `baton bench batching` writes."""

from collections.abc import Callable
from statistics import median

from loadgen.bench.batching.occupancy import COLORS
from loadgen.bench.batching.trials import POLICIES, Setup, Trial, describe
from loadgen.bench.outcome import Ratio, shown
from loadgen.report.page import Figure, Page, Section, Table
from loadgen.report.svg import bar_chart, number, span_chart

TITLES = {"mixed": "Mixed lengths, online", "equal": "Equal lengths, offline"}
COLUMNS = ["Policy", "Tokens/s", "Times static", "TTFT p99, s", "ITL p99, ms", "E2E p99, s"]
SHARES = ["Useful prompt slots", "Useful decode slots"]


def batching_page(setup: Setup, trials: list[Trial]) -> Page:
    sections = [
        _section(TITLES[name], about, [trial for trial in trials if trial.workload == name])
        for name, about in describe(setup).items()
    ]
    subtitle = (
        f"{setup.model}, {setup.slots} slots. Figures are medians of {setup.rounds} rounds, and ratios are "
        "within a round. The slots are those of the first round."
    )
    return Page("Batching policies", subtitle, verdicts=[], tiles=[], notes=[], sections=sections)


def _section(title: str, about: str, trials: list[Trial]) -> Section:
    rounds = {policy: [trial for trial in trials if trial.policy == policy] for policy in POLICIES}

    def medians(figure: Callable[[Trial], float]) -> dict[str, float]:
        return {policy: median(map(figure, its_trials)) for policy, its_trials in rounds.items()}

    def speed(trial: Trial) -> float:
        return trial.summary["output_tokens_per_s"]

    speeds = medians(speed)
    ttfts = medians(lambda trial: (trial.summary["ttft_ms"]["p99"] or 0) / 1000)
    itls = medians(lambda trial: trial.summary["itl_ms"]["p99"] or 0)
    e2es = medians(lambda trial: (trial.summary["e2e_ms"]["p99"] or 0) / 1000)
    shares = [medians(lambda t: t.useful_prompt_share), medians(lambda t: t.useful_slot_share)]
    rows = []
    for policy, its_trials in rounds.items():
        ratio = Ratio.of(list(map(speed, its_trials)), list(map(speed, rounds["static"])))
        rows.append(
            [
                policy,
                number(speeds[policy]),
                shown(ratio),
                *(number(column[policy]) for column in (ttfts, itls, e2es)),
                *(f"{share[policy]:.0%}" for share in shares),
            ]
        )

    longest = max(its_trials[0].summary["duration_s"] for its_trials in rounds.values())
    figures = [
        Figure("Throughput", bar_chart(speeds, "output tokens/s")),
        Figure("Tail latency", bar_chart(e2es, "seconds for a whole request, p99")),
    ]
    for policy, its_trials in rounds.items():
        caption = f"{policy}: " + (
            "the prefill worker, then each decode slot" if policy == "disaggregated" else "each slot"
        )
        figures.append(
            Figure(caption, span_chart(its_trials[0].slots, COLORS, "seconds", x_max=longest), wide=True)
        )
    return Section(title, about, Table(COLUMNS + SHARES, rows), figures)
