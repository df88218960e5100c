"""The report of one load test, or of several side by side."""

from collections.abc import Callable, Sequence

from loadgen.load.experiment import GOOD_FRACTION, Outline
from loadgen.load.results import Charts, Result
from loadgen.load.summary import Spread, Summary
from loadgen.records import POOLING_TASKS
from loadgen.report.page import Figure, Page, Section, Table, gauge_lines
from loadgen.report.svg import PALETTE, Line, line_chart, number, span_chart

Runs = Sequence[tuple[Result, Charts]]

LATENCIES = {
    "ttft_ms": "Time to first token (TTFT)",
    "itl_ms": "Inter-token latency (ITL)",
    "tpot_ms": "Time per output token (TPOT)",
    "e2e_ms": "End-to-end latency (E2E)",
}
SHORT_NAMES = {"ttft_ms": "TTFT", "itl_ms": "ITL", "tpot_ms": "TPOT", "e2e_ms": "E2E"}
STAGE_COLORS = {
    "client lag": "#111827",
    "queue": "#b9c0cb",
    "prefill": "#e69f00",
    "queue and prefill": "#e69f00",
    "transfer": "#009e73",
    "decode": "#0072b2",
    "failed": "#c81e1e",
}
SERVER_GAUGES = {
    "waiting": ("Queue depth", "requests waiting"),
    "workers": ("Pool sizes", "ready workers"),
    "pages": ("KV pages held", "pages"),
}
ABOUT_LATENCY = (
    "In milliseconds, from each request's scheduled arrival. ITL is the time between two chunks, "
    "and TPOT is one request's mean time for each token after its first."
)


def load_page(runs: Runs) -> Page:
    if len(runs) > 1:
        return _comparison(runs)
    result, _ = runs[0]
    counted = _counted([result])
    tokens = result["output_tokens"] if counted == "output" else result["prompt_tokens"]
    spreads = [(title, _latency(result, name)) for name, title in LATENCIES.items()]
    spreads += [(f"Server's {stage} stage", spread) for stage, spread in result["stage_ms"].items()]
    spreads += [("Client's lag in sending", result["client_lag_ms"])]
    rows = [[title, *map(number, spread.values())] for title, spread in spreads]
    return Page(
        title=f"Load test: {result['label']}",
        subtitle=" · ".join([_server(result), result["workload"]["loop"], result["finished_at"]]),
        verdicts=[_verdict(result)],
        tiles=[
            ("Requests", f"{result['requests']:,}", f"{result['failed']:,} failed"),
            (f"{counted.title()} tokens/s", number(_tokens_per_s(result, counted)), f"{tokens:,} tokens"),
            (
                "Goodput, requests/s",
                number(result["goodput_per_s"]),
                f"of {number(result['requests_per_s'])} served",
            ),
            *(
                (f"{title}, p50", _time(spread["p50"]), f"p99 {_time(spread['p99'])}")
                for title, spread in [
                    ("TTFT", result["ttft_ms"]),
                    ("ITL", result["itl_ms"]),
                    ("E2E", result["e2e_ms"]),
                ]
            ),
        ],
        notes=result["notes"],
        sections=_details(runs, Table(["", *result["ttft_ms"]], rows)),
    )


def _details(runs: Runs, latencies: Table | None = None) -> list[Section]:
    results = [result for result, _ in runs]
    return [
        _errors(results),
        _against_load(results),
        Section("Latency", ABOUT_LATENCY, latencies, _distributions(runs)),
        Section("Over time", figures=_over_time(runs)),
        _timelines(runs),
        _setup(results),
    ]


def outline_rows(outline: Outline) -> list[list[str]]:
    def lengths(spread: Spread, total: int) -> str:
        return (
            ", ".join(f"{name} {number(spread[name])}" for name in ("p50", "p99", "max"))
            + f"; {total:,} in all"
        )

    span, rate, context = outline["span_s"], outline["offered_rate"], outline["context"]
    fitted = f"{outline['clipped']:,} requests shortened, {outline['skipped']:,} left out"
    return [
        ["Source", outline["source"]],
        ["Requests", f"{outline['requests']:,}"],
        ["Loop", outline["loop"]],
        [
            "Arrivals",
            f"{number(rate)} a second over {number(span)} s" if rate else "–" if span is None else "at once",
        ],
        ["Prompt tokens", lengths(outline["prompt_tokens"], outline["total_prompt_tokens"])],
        ["Output tokens", lengths(outline["output_tokens"], outline["total_output_tokens"])],
        ["Repeated prefixes", f"{outline['repeated_prefix_fraction']:.0%} of prompt tokens"],
        ["Context", f"{context:,} tokens: {fitted}" if context else "not known"],
    ]


def _comparison(runs: Runs) -> Page:
    results = [result for result, _ in runs]
    labels, counted = [result["label"] for result in results], _counted(results)

    def row(title: str, values: list[float | None]) -> list[str]:
        first = values[0]
        ratios = [f" ({value / first:.2f}×)" if first and value is not None else "" for value in values[1:]]
        return [title, *(number(value) + ratio for value, ratio in zip(values, ["", *ratios], strict=True))]

    rows = [
        ["Requests (failed)", *(f"{r['requests']:,} ({r['failed']:,})" for r in results)],
        row(f"{counted.title()} tokens/s", [_tokens_per_s(r, counted) for r in results]),
        row("Goodput, requests/s", [r["goodput_per_s"] for r in results]),
        ["Met the targets", *(f"{r['good_fraction']:.1%}" for r in results)],
    ]
    if any(r["sweep"] for r in results):
        rows.append(
            row("Highest passing rate", [r["sweep"]["max_rate"] if r["sweep"] else None for r in results])
        )
    for name, title in SHORT_NAMES.items():
        rows += [row(f"{title} {p}, ms", [_latency(r, name)[p] for r in results]) for p in ("p50", "p99")]
    notes = [f"{r['label']}: {note}" for r in results for note in r["notes"]]
    sizes = {(r["workload"]["total_prompt_tokens"], r["workload"]["total_output_tokens"]) for r in results}
    if len(sizes) > 1:
        notes.insert(0, "These runs had different workloads: see Set-up.")
    return Page(
        title=f"{len(runs)} load tests side by side",
        subtitle=" · ".join(labels),
        verdicts=[],
        tiles=[],
        notes=notes,
        sections=[
            Section("Results", "Ratios are to the first run.", Table(["", *labels], rows)),
            *_details(runs),
        ],
    )


def _counted(results: Sequence[Result]) -> str:
    """Which tokens make the throughput. Embedding and reranking have no output tokens."""
    return "prompt" if all(result["config"].get("task") in POOLING_TASKS for result in results) else "output"


def _tokens_per_s(summary: Summary, counted: str) -> float:
    return (
        summary["output_tokens_per_s"]
        if counted == "output"
        else summary["prompt_tokens"] / summary["duration_s"]
    )


def _verdict(result: Result) -> tuple[bool, str]:
    targets, sweep = _targets(result), result["sweep"]
    if not sweep:
        good = result["good_fraction"]
        return good >= GOOD_FRACTION, f"{good:.1%} of requests met the targets: {targets}."
    goal = f"{GOOD_FRACTION:.0%} of requests met the targets ({targets})"
    if sweep["max_rate"] is None:
        return False, f"At no rate tried had {goal}."
    above = (
        f"{number(sweep['failing_rate'])} was too many" if sweep["failing_rate"] else "no rate tried failed"
    )
    return True, f"Up to {number(sweep['max_rate'])} requests a second, {goal}; {above}."


def _targets(result: Result) -> str:
    limits = [(SHORT_NAMES[name], limit) for name, limit in result["targets"].items() if limit]
    return ", ".join(f"{title} ≤ {number(limit)} ms" for title, limit in limits) or "no failure"


def _server(result: Result) -> str:
    return f"{result['model']} at {result['url']}"


def _time(milliseconds: float | None) -> str:
    if milliseconds is None:
        return "–"
    return f"{number(milliseconds / 1000)} s" if milliseconds >= 1000 else f"{number(milliseconds)} ms"


def _latency(summary: Summary, name: str) -> Spread:
    return summary[name]  # type: ignore[literal-required]


def _target_mark(results: Sequence[Result], name: str) -> tuple[str, float] | None:
    limits = {result["targets"].get(name) for result in results}
    return ("target", limit) if len(limits) == 1 and (limit := limits.pop()) else None


def _titled(title: str, result: Result, others: Sequence[object]) -> str:
    return f"{title}: {result['label']}" if len(others) > 1 else title


def _errors(results: Sequence[Result]) -> Section:
    rows = [
        [_titled(kind, result, results), f"{tally['count']:,}", tally["example"]]
        for result in results
        for kind, tally in result["errors"].items()
    ]
    return Section("Failures", table=Table(["Kind", "Count", "Example"], rows, numeric=False))


def _against_load(results: Sequence[Result]) -> Section:
    """A curve for each sweep, and one through the plain open-loop runs."""
    curves: list[tuple[str, str, Sequence[tuple[float, Summary]]]] = [
        (
            r["label"] if len(results) > 1 else "",
            PALETTE[index % len(PALETTE)],
            [(s["rate"], s) for s in sweep["steps"]],
        )
        for index, r in enumerate(results)
        if (sweep := r["sweep"]) and sweep["steps"]
    ]
    plain = [(rate, r) for r in results if not r["sweep"] and (rate := r["workload"]["offered_rate"])]
    if len({rate for rate, _ in plain}) > 1 and len({(r["url"], r["model"]) for _, r in plain}) == 1:
        curves.append(("single runs", PALETTE[-1], sorted(plain, key=lambda point: point[0])))
    if not curves:
        return Section("")

    def lines(read: Callable[[Summary], float | None], dashed: bool = False) -> list[Line]:
        return [
            Line(
                name, [(x, y) for x, step in steps if (y := read(step)) is not None], color, dashed, dots=True
            )
            for name, color, steps in curves
        ]

    def latency(name: str) -> Figure:
        both = lines(lambda s: _latency(s, name)["p50"]) + lines(
            lambda s: _latency(s, name)["p90"], dashed=True
        )
        return Figure(
            LATENCIES[name], line_chart(both, x_label, "ms", log_y=True, y_mark=_target_mark(results, name))
        )

    x_label, goal = "offered requests a second", ("goal", GOOD_FRACTION * 100)
    good = line_chart(lines(lambda s: s["good_fraction"] * 100), x_label, "% of requests", y_mark=goal)
    counted = _counted(results)
    throughput = line_chart(lines(lambda s: _tokens_per_s(s, counted)), x_label, f"{counted} tokens a second")
    figures = [
        latency("ttft_ms"),
        latency("tpot_ms"),
        Figure("Met the targets", good),
        Figure("Throughput", throughput),
    ]
    about, table = "Solid lines are medians, and dashed ones the 90th percentile.", None
    if len(results) == 1:
        about += " The rest of the report shows the fastest step that passed, or else the slowest."
        head = ["Requests/s", "Met targets", "Failed", "Tokens/s", "TTFT p90, ms", "TPOT p90, ms"]
        rows = [
            [
                number(rate),
                f"{s['good_fraction']:.1%}",
                f"{s['failed']:,}",
                *map(number, (_tokens_per_s(s, counted), s["ttft_ms"]["p90"], s["tpot_ms"]["p90"])),
            ]
            for rate, s in curves[0][2]
        ]
        table = Table(head, rows)
    return Section("Latency against load", about, table, figures)


def _distributions(runs: Runs) -> list[Figure]:
    figures = []
    for name, title in LATENCIES.items():
        lines = [
            Line(r["label"] * (len(runs) > 1), charts["percentiles"].get(name, [])) for r, charts in runs
        ]
        if any(line.points for line in lines):
            mark = _target_mark([result for result, _ in runs], name)
            figures.append(Figure(title, line_chart(lines, "ms", "% at or below", log_x=True, x_mark=mark)))
    return figures


def _over_time(runs: Runs) -> list[Figure]:
    def overlaid(gauge: str) -> list[Line]:
        return [
            Line(
                result["label"] * (len(runs) > 1),
                [(sample["t"], sample[gauge]) for sample in charts["client"]],
            )
            for result, charts in runs
        ]

    requests = (
        overlaid("requests/in flight") if len(runs) > 1 else gauge_lines(runs[0][1]["client"], "requests")
    )
    counted = _counted([result for result, _ in runs])
    figures = [
        Figure("Throughput", line_chart(overlaid("tokens_per_s"), "seconds", f"{counted} tokens a second")),
        Figure("Requests in flight", line_chart(requests, "seconds", "requests")),
    ]
    for result, charts in runs:
        for kind, (title, unit) in SERVER_GAUGES.items():
            if lines := gauge_lines(charts["server"], kind, steps=True):
                chart = line_chart(lines, "seconds", unit, width=345, height=190)
                figures.append(Figure(_titled(title, result, runs), chart, narrow=True))
    return figures


def _timelines(runs: Runs) -> Section:
    longest = max(result["duration_s"] for result, _ in runs)
    figures = []
    for result, charts in runs:
        if rows := charts["timeline"]:
            title = _titled(f"{len(rows)} of {result['requests']:,} requests", result, runs)
            height = max(3.5, min(16, 340 / len(rows)))
            chart = span_chart(rows, STAGE_COLORS, "seconds", x_max=longest, row_height=height)
            figures.append(Figure(title, chart, wide=True))
            chart = span_chart(charts["slowest"], STAGE_COLORS, "seconds from its arrival", row_height=10)
            figures.append(Figure(_titled("The slowest requests", result, runs), chart, wide=True))
    return Section(
        "Request timeline", "One row a request. Hover over a stage for its seconds.", figures=figures
    )


def _setup(results: Sequence[Result]) -> Section:
    columns = [
        [
            ["Server", _server(r)],
            *outline_rows(r["workload"]),
            ["Tokenizer", r["tokenizer"] or "none: lengths are estimates"],
            ["Seed", str(r["config"]["seed"])],
            ["Targets", _targets(r)],
            ["Duration", f"{number(r['duration_s'])} s, until {r['finished_at']}"],
            [
                "Client's CPU",
                f"{r['client_cpu_fraction']:.0%} of a core, {r['client_cpu_us_per_chunk']:,.0f} µs a chunk",
            ],
        ]
        for r in results
    ]
    rows = [[cells[0][0], *(value for _, value in cells)] for cells in zip(*columns, strict=True)]
    head = ["", *(r["label"] for r in results)] if len(results) > 1 else []
    return Section("Set-up", table=Table(head, rows, numeric=False))
