"""A run's figures. Latencies are of the requests that succeeded; failures count against goodput."""

from collections import Counter
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, NotRequired, TypedDict

import numpy as np
from numpy.typing import ArrayLike, NDArray

from loadgen.records import STAGES, Record

if TYPE_CHECKING:  # The driver imports aiohttp, and every command imports `Targets`.
    from loadgen.load.driver import Run

FORMAT_VERSION = 1
BUSY_CLIENT_CPU = 0.8
LATE_CLIENT_MS = 50
NOTABLE_CACHED_SHARE = 0.01

Spread = dict[str, float | None]  # mean, p50, p90, p99 and max; None where there is nothing to measure


@dataclass(frozen=True)
class Targets:
    """A request is good if it succeeds within every target that is set."""

    ttft_ms: float | None = None
    tpot_ms: float | None = None
    e2e_ms: float | None = None

    def met_by(self, record: Record) -> bool:
        pairs = ((record.ttft, self.ttft_ms), (record.tpot, self.tpot_ms), (record.e2e, self.e2e_ms))
        return not record.error and all(not limit or (took or 0) * 1000 <= limit for took, limit in pairs)


class ErrorTally(TypedDict):
    count: int
    example: str


class Summary(TypedDict):
    format_version: int
    requests: int
    failed: int
    errors: dict[str, ErrorTally]
    duration_s: float
    prompt_tokens: int
    cached_tokens: NotRequired[int]  # older results lack it
    output_tokens: int
    requests_per_s: float
    output_tokens_per_s: float
    targets: dict[str, float | None]
    good_fraction: float
    goodput_per_s: float
    ttft_ms: Spread
    itl_ms: Spread
    tpot_ms: Spread
    e2e_ms: Spread
    stage_ms: dict[str, Spread]
    client_lag_ms: Spread
    client_stall_ms: Spread
    client_cpu_fraction: float
    client_cpu_us_per_chunk: float
    notes: list[str]


def spread(values: ArrayLike) -> Spread:
    numbers = np.asarray(values, dtype=float)
    names = ("mean", "p50", "p90", "p99", "max")
    if not numbers.size:
        return dict.fromkeys(names)
    figures = (numbers.mean(), *np.percentile(numbers, (50, 90, 99, 100)))
    return {name: round(float(figure), 3) for name, figure in zip(names, figures, strict=True)}


def latencies_ms(records: list[Record]) -> dict[str, NDArray[np.float64]]:
    done = [record for record in records if not record.error]
    seconds = {
        "ttft_ms": [record.ttft for record in done],
        "itl_ms": np.concatenate([[], *(np.diff(record.chunks) for record in done)]),
        "tpot_ms": [record.tpot for record in done if record.tpot is not None],
        "e2e_ms": [record.e2e for record in done],
    }
    return {name: np.asarray(values, dtype=float) * 1000 for name, values in seconds.items()}


def summarise(run: "Run", targets: Targets | None = None) -> Summary:
    targets = targets or Targets()
    done = [record for record in run.records if not record.error]
    good = sum(map(targets.met_by, run.records))
    latencies = latencies_ms(done)
    staged = [record.stages for record in done if record.stages]
    counts = Counter(record.error for record in run.records if record.error)
    examples = {record.error: record.detail or "" for record in reversed(run.records)}
    chunks = sum(len(record.chunks) for record in run.records)
    summary = Summary(
        format_version=FORMAT_VERSION,
        requests=len(run.records),
        failed=run.failed,
        errors={
            kind: ErrorTally(count=count, example=examples[kind]) for kind, count in counts.most_common()
        },
        duration_s=run.duration_s,
        prompt_tokens=sum(record.prompt_tokens for record in done),
        cached_tokens=sum(record.cached_tokens for record in done),
        output_tokens=run.output_tokens,
        requests_per_s=len(done) / run.duration_s,
        output_tokens_per_s=run.output_tokens / run.duration_s,
        targets=asdict(targets),
        good_fraction=good / max(1, len(run.records)),
        goodput_per_s=good / run.duration_s,
        ttft_ms=spread(latencies["ttft_ms"]),
        itl_ms=spread(latencies["itl_ms"]),
        tpot_ms=spread(latencies["tpot_ms"]),
        e2e_ms=spread(latencies["e2e_ms"]),
        stage_ms={stage: spread([each[stage] * 1000 for each in staged]) for stage in STAGES if staged},
        client_lag_ms=spread([record.lag * 1000 for record in run.records]),
        client_stall_ms=spread([stall * 1000 for stall in run.stalls.items]),
        client_cpu_fraction=run.cpu_s / run.duration_s,
        client_cpu_us_per_chunk=run.cpu_s * 1e6 / max(1, chunks),
        notes=[],
    )
    summary["notes"] += _caveats(run, done, summary)
    return summary


def cached_share(summary: Summary) -> float:
    return summary.get("cached_tokens", 0) / max(1, summary["prompt_tokens"])


def _caveats(run: "Run", done: list[Record], summary: Summary) -> list[str]:
    notes = []
    if unfinished := run.planned - len(run.records):
        notes.append(
            f"Interrupted: {unfinished:,} of {run.planned:,} requests had not ended and are not counted."
        )
    if uncounted := sum(not record.counted_by_server for record in done):
        notes.append(
            f"The server gave no usage for {uncounted:,} requests: their output tokens were counted here, "
            "by the tokenizer if there is one and else by chunks."
        )
    if short := sum(record.counted_by_server and record.output_tokens < record.max_tokens for record in done):
        notes.append(f"{short:,} answers ended before the length asked for.")
    if (cached := cached_share(summary)) > NOTABLE_CACHED_SHARE:
        notes.append(
            f"The server's prefix cache supplied {cached:.0%} of the prompt tokens. "
            "A run that repeats an earlier one's --seed repeats its prompts."
        )
    if run.held_back:
        notes.append(
            "Some arrivals waited for a place under --concurrency: that counts as lag and as latency."
        )
    lag_ms = 0 if run.held_back else summary["client_lag_ms"]["p99"] or 0
    late_ms = max(lag_ms, summary["client_stall_ms"]["p99"] or 0)
    if late_ms > LATE_CLIENT_MS or (summary["client_cpu_fraction"] > BUSY_CLIENT_CPU and run.duration_s > 1):
        notes.append(
            f"The client was busy ({summary['client_cpu_fraction']:.0%} of a core, {late_ms:,.0f} ms late "
            "at p99). Latencies include that: give it a core of its own."
        )
    return notes
