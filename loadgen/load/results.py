"""A run's folder: summary.json, requests.jsonl, and charts.json from which the report is drawn."""

import heapq
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import NotRequired, TypedDict, cast

import numpy as np
import orjson

from loadgen.errors import LoadError
from loadgen.load.config import LoadConfig
from loadgen.load.experiment import Outline, Step
from loadgen.load.server import Server
from loadgen.load.summary import FORMAT_VERSION, Summary, latencies_ms
from loadgen.load.watch import Sample
from loadgen.records import STAGES, Record

TIMELINE_ROWS = 120
SLOWEST_ROWS = 15
TIME_BINS = 120
PERCENTILES = [*range(0, 90, 2), *range(90, 99), 99, 99.5, 99.9, 100]


class SweepStep(Summary):
    rate: float
    passed: bool


class Sweep(TypedDict):
    max_rate: float | None  # the highest that met the targets
    failing_rate: float | None  # the lowest that did not
    steps: list[SweepStep]


class Result(Summary):
    """summary.json. After a sweep, the figures are those of the fastest step that passed."""

    label: str
    finished_at: str
    url: str
    model: str
    tokenizer: str | None
    workload: Outline
    config: dict[str, object]
    sweep: Sweep | None
    server: NotRequired[Server]  # as the run began; only Baton says


class Charts(TypedDict):
    """charts.json, whose size does not grow with the run."""

    format_version: int
    percentiles: dict[str, list[tuple[float, float]]]  # (milliseconds, percent of values below)
    client: list[Sample]
    server: list[Sample]
    timeline: list[list[tuple[str, float, float]]]  # for each request: (stage, start, end)
    slowest: list[list[tuple[str, float, float]]]  # likewise, from each one's own arrival


def gather(
    config: LoadConfig, steps: list[Step], model: str, tokenizer: str | None, notes: list[str], label: str
) -> tuple[Result, Charts]:
    def rate(step: Step) -> float:
        return step.outline["offered_rate"] or 0

    whole = sorted((step for step in steps if step.complete), key=rate)
    passed = [step for step in whole if step.passed]
    shown = passed[-1] if passed else (whole or steps)[0]
    sweep = None
    if config.sweep:
        sweep = Sweep(
            max_rate=rate(shown) if passed else None,
            failing_rate=next((rate(step) for step in whole if not step.passed), None),
            steps=[SweepStep(**step.summary, rate=rate(step), passed=step.passed) for step in whole],
        )
        if len(whole) < len(steps):
            notes = [*notes, "The sweep was interrupted."]
    result = Result(
        **shown.summary,
        label=label,
        finished_at=timestamp(),
        url=config.url,
        model=model,
        tokenizer=tokenizer,
        workload=shown.outline,
        config=asdict(config),
        sweep=sweep,
    )
    result["notes"] = notes + result["notes"]
    return result, _charts(shown)


def _charts(step: Step) -> Charts:
    records = sorted(step.run.records, key=lambda record: record.scheduled)
    rows = np.unique(np.linspace(0, len(records) - 1, min(len(records), TIMELINE_ROWS)).round().astype(int))
    return Charts(
        format_version=FORMAT_VERSION,
        percentiles={
            name: list(zip(np.percentile(values, PERCENTILES).round(3).tolist(), PERCENTILES, strict=True))
            for name, values in latencies_ms(records).items()
            if values.size
        },
        client=_over_time(records, step.run.duration_s),
        server=step.run.samples.items,
        timeline=[_spans(records[row]) for row in rows],
        slowest=[
            [
                (stage, start - record.scheduled, end - record.scheduled)
                for stage, start, end in _spans(record)
            ]
            for record in heapq.nlargest(SLOWEST_ROWS, records, key=lambda record: record.e2e)
        ],
    )


def _over_time(records: list[Record], duration_s: float) -> list[Sample]:
    done = [record for record in records if not record.error and record.chunks]
    edges = np.linspace(0, duration_s, max(10, min(TIME_BINS, int(duration_s * 2))) + 1)
    middles = (edges[:-1] + edges[1:]) / 2
    times = np.concatenate([[], *(record.chunks for record in done)])
    weights = np.concatenate(
        [[], *(np.full(len(r.chunks), _counted_tokens(r) / len(r.chunks)) for r in done)]
    )
    rates = np.histogram(times, edges, weights=weights)[0] / edges[1]

    def passed(moments: list[float]) -> np.ndarray:
        return np.searchsorted(np.sort(moments), middles)

    begun = passed([record.scheduled for record in records])
    in_flight = begun - passed([record.ended for record in records])
    unanswered = begun - passed([record.scheduled + record.ttft for record in records])
    names = ("t", "tokens_per_s", "requests/in flight", "requests/before first token")
    return [
        dict(zip(names, row, strict=True))
        for row in np.c_[middles, rates, in_flight, unanswered].round(3).tolist()
    ]


def _counted_tokens(record: Record) -> int:
    """An embedding or a score has no output tokens, so its throughput is that of its prompt."""
    return record.output_tokens if record.max_tokens else record.prompt_tokens


def _spans(record: Record) -> list[tuple[str, float, float]]:
    first_token = record.scheduled + record.ttft
    ends = [("client lag", record.sent)]
    if record.error:
        ends += [("failed", record.ended)]
    elif record.stages:
        # The server's timings are aligned at the first token, so earlier network time shows as queueing.
        queue, prefill, transfer, decode = STAGES
        ends += [
            (queue, max(record.sent, first_token - record.stages[prefill])),
            (prefill, first_token),
            (transfer, min(record.ended, first_token + record.stages[transfer])),
            (decode, record.ended),
        ]
    else:
        ends += [("queue and prefill", first_token), ("decode", record.ended)]
    starts = [record.scheduled, *(end for _, end in ends)]
    return [
        (stage, round(start, 4), round(end, 4)) for (stage, end), start in zip(ends, starts, strict=False)
    ]


def timestamp() -> str:
    return datetime.now(UTC).isoformat(" ", timespec="seconds")


def make_folder(out: Path | None, kind: str) -> Path:
    """Call this before the run, so that an unwritable folder is reported before anything is measured."""
    folder = out or Path("results") / f"{kind}-{datetime.now():%Y%m%d-%H%M%S}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise LoadError(f"cannot write to {folder}: {error.strerror}") from None
    return folder


def write_json(path: Path, value: object) -> None:
    path.write_bytes(orjson.dumps(value, default=str, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def save(folder: Path, result: Result, charts: Charts, steps: list[Step]) -> None:
    write_json(folder / "summary.json", result)
    (folder / "charts.json").write_bytes(orjson.dumps(charts))
    with (folder / "requests.jsonl").open("wb") as file:
        for number, step in enumerate(steps, 1):
            for record in step.run.records:
                row = asdict(record) | {"chunks": [round(at, 5) for at in record.chunks]}
                file.write(orjson.dumps({"format_version": FORMAT_VERSION, "step": number, **row}) + b"\n")


def read(folder: Path) -> tuple[Result, Charts]:
    def document(name: str, keys: frozenset[str]) -> object:
        path = folder / name
        try:
            fields = orjson.loads(path.read_bytes())
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from None
        except orjson.JSONDecodeError as error:
            raise LoadError(f"{path} is not JSON: {error}") from None
        if (
            isinstance(fields, dict)
            and (version := fields.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION
        ):
            raise LoadError(f"{path} has format version {version!r}, and this Baton reads {FORMAT_VERSION}")
        if not isinstance(fields, dict) or not keys <= fields.keys():
            raise LoadError(f"{path} was not written by `baton load`")
        return fields

    result = document("summary.json", Result.__required_keys__)
    return cast(Result, result), cast(Charts, document("charts.json", Charts.__required_keys__))
