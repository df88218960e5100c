"""Judging a soak test, and writing its report."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from loadgen.load.results import timestamp, write_json
from loadgen.load.summary import FORMAT_VERSION
from loadgen.report.page import Figure, Page, Section, Table, gauge_lines
from loadgen.report.svg import line_chart, number
from loadgen.soak import chaos_report
from loadgen.soak.chaos import Chaos
from loadgen.soak.runner import Soak
from loadgen.soak.trends import MIN_READINGS, drifts, leaks, thirds

MB = 1e6
# The latencies that are watched, each with a rise in milliseconds that is too small to matter.
DRIFT_FLOORS = {"ttft_ms/p50": ("TTFT", 50), "tpot_ms/p50": ("TPOT", 5)}
CHARTS = {
    "memory": ("Resident memory when idle", "MB", MB),
    "unexplained": ("The same, less the growth of KV pools", "MB", MB),
    "files": ("Open files when idle", "files", 1),
    "ttft_ms": ("Time to first token (TTFT)", "ms", 1),
    "tpot_ms": ("Time per output token (TPOT)", "ms", 1),
    "tokens_per_s": ("Throughput", "output tokens a second", 1),
    "pages": ("KV pages held when idle", "pages", 1),
}


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["passed", "failed", "not checked"]
    detail: str


def judge(soak: Soak) -> list[Check]:
    config = soak.config
    return [
        _requests(soak),
        _corruption(soak),
        _pages(soak),
        _growth(soak, "Memory leak", "unexplained", config.max_memory_growth_mb, MB, "MB"),
        _growth(soak, "File leak", "files", config.max_file_growth, 1, "files"),
        _drift(soak),
        *([_recovery(soak.chaos), _processes(soak.chaos)] if soak.chaos else []),
    ]


def _recovery(chaos: Chaos) -> Check:
    name, healed = "Recovery", sum(fault.replaced_s is not None for fault in chaos.faults)
    if problem := chaos.problems.get("recovery"):
        return Check(name, "failed", problem)
    if not healed:
        return Check(name, "not checked", "no fault has run its course")
    canaries = sum(fault.canaries for fault in chaos.faults)
    detail = (
        f"{healed} faults healed, and no other worker lost; {canaries} canaries were under way at a fault"
    )
    return Check(name, "passed", detail)


def _processes(chaos: Chaos) -> Check:
    name = "Process leak"
    if problem := chaos.problems.get("processes"):
        return Check(name, "failed", problem)
    if not chaos.stopped:
        return Check(name, "not checked", "the cluster is still running")
    return Check(name, "passed", "no process outlived its worker or the cluster")


def _fault(soak: Soak, name: str, check: str) -> Check | None:
    if not (times := soak.faults[check]):
        return None
    return Check(name, "failed", soak.first_fault[check] + f" (and {times - 1:,} more)" * (times > 1))


def _requests(soak: Soak) -> Check:
    name, answered = "Lost requests", soak.counts["normal"] + soak.counts["canary"]
    if fault := _fault(soak, name, "lost"):
        return fault
    if not answered:
        refused = soak.counts["refused"]
        return Check(
            name, "failed" if refused else "not checked", f"none was answered, and {refused:,} refused"
        )
    return Check(name, "passed", f"{answered:,} answered in full, {soak.counts['refused']:,} refused as busy")


def _corruption(soak: Soak) -> Check:
    name, canaries = "Corrupted answers", soak.canaries
    if fault := _fault(soak, name, "corruption"):
        return fault
    if not canaries.replays:
        return Check(name, "not checked", "no canary was replayed")
    if canaries.exact:
        return Check(name, "passed", f"{canaries.replays:,} canary replays, all exact (float32)")
    copies = f"the {canaries.certain} that copy a line were always exact"
    if not canaries.certain:
        copies = "the model does not copy a repeated line, so only gross corruption would show"
    others = f"{canaries.tolerated:,} others differed, as rounding allows"
    return Check(name, "passed", f"{canaries.replays:,} canary replays; {copies}; {others}")


def _pages(soak: Soak) -> Check:
    name = "Page leak"
    if not any("pages/" in reading for reading in soak.rounds.items):
        return Check(name, "not checked", "no reading of held KV pages, which only Baton reports")
    return _fault(soak, name, "pages") or Check(name, "passed", "no page stayed held after a round")


def _growth(soak: Soak, name: str, kind: str, allowed: float, unit: float, units: str) -> Check:
    lines = gauge_lines(soak.rounds.items, kind, unit=unit)
    if not lines:
        return Check(name, "not checked", "no such gauge was found: --metrics-url says where to look")
    trends = {line.name: trend for line in lines if (trend := thirds([value for _, value in line.points]))}
    if not trends:
        most = max(len(line.points) for line in lines)
        return _no_trend(soak, name, f"no process was read after more than {most} of them")
    leaking = [process for process, trend in trends.items() if leaks(*trend, allowed)]
    worst = max(leaking or trends, key=lambda process: trends[process][2] - trends[process][0])
    course = (
        f"{worst} went {' → '.join(map(number, trends[worst]))} {units}, with growth of {allowed:g} allowed"
    )
    return Check(name, "failed", course) if leaking else Check(name, "passed", f"at worst, {course}")


def _no_trend(soak: Soak, name: str, why_too_few: str) -> Check:
    """`why_too_few` explains how enough rounds can give too few readings."""
    if soak.rounds_done < MIN_READINGS:
        detail = f"too short to show a trend, which takes {MIN_READINGS} rounds"
    else:
        detail = (
            f"a trend takes {MIN_READINGS} readings; there were {soak.rounds_done} rounds, but {why_too_few}"
        )
    return Check(name, "not checked", detail)


def _drift(soak: Soak) -> Check:
    name, drifting, courses, most = "Latency drift", False, [], 0
    for gauge, (title, floor_ms) in DRIFT_FLOORS.items():
        readings = [reading[gauge] for reading in soak.rounds.items if gauge in reading]
        most = max(most, len(readings))
        if trend := thirds(readings):
            drifting |= drifts(readings, soak.config.max_drift, floor_ms)
            courses.append(f"median {title} went {' → '.join(map(number, trend))} ms")
    if not courses:
        return _no_trend(soak, name, f"only {most} of them ran in full and had an ordinary request")
    return Check(
        name,
        "failed" if drifting else "passed",
        f"{'; '.join(courses)}; {soak.config.max_drift:g}× or the rounds' scatter allowed",
    )


def write_report(soak: Soak, folder: Path, notes: list[str], *, finished: bool) -> Page:
    """Writes summary.json and report.html. The page's verdicts give the reasons for a failure."""
    checks, client, counts, elapsed_s = judge(soak), soak.client, soak.counts, soak.elapsed_s
    reasons = [f"{check.name}: {check.detail}" for check in checks if check.outcome == "failed"]
    requests = counts.total()
    notes = notes + _caveats(soak, finished=finished)
    summary = {
        "format_version": FORMAT_VERSION,
        "passed": finished and not reasons,
        "finished": finished,
        "reasons": reasons,
        "checks": checks,
        "url": client.url,
        "model": client.model,
        "duration_s": elapsed_s,
        "requests": requests,
        "failed": counts["lost"],
        "output_tokens": soak.output_tokens,
        "counts": dict(counts),
        "notes": notes,
        "config": asdict(soak.config),
        "rounds": soak.rounds.items,
    }
    if chaos := soak.chaos:
        pauses = chaos_report.longest_pauses(chaos)
        summary["chaos"] = {"planned": chaos.planned, "longest_pause_s": pauses, "faults": chaos.faults}
    good = "Passed" if finished else "No fault so far"
    unchecked = [check.name.lower() for check in checks if check.outcome == "not checked"]
    good += f". Not checked: {', '.join(unchecked)}." if unchecked else f": all {len(checks)} checks."
    figures = [
        Figure(title, line_chart(lines, "seconds", units))
        for kind, (title, units, unit) in CHARTS.items()
        if (lines := gauge_lines(soak.rounds.items, kind, unit=unit))
    ]
    rows = [[check.name, check.outcome, check.detail] for check in checks]
    page = Page(
        title="Chaos soak test" if chaos else "Soak test",
        subtitle=f"{client.model} at {client.url} · {soak.config.concurrency} streams · {timestamp()}",
        verdicts=[(False, reason) for reason in reasons] or [(True, good)],
        tiles=[
            ("Duration", f"{number(elapsed_s)} s", f"{soak.rounds_done:,} rounds"),
            ("Requests", f"{requests:,}", f"{counts['lost']:,} lost"),
            ("Canaries", f"{counts['canary']:,}", f"{soak.faults['corruption']:,} corrupted"),
            ("Cancelled", f"{counts['cancel']:,}", "on purpose"),
            ("Bad requests", f"{counts['bad'] + counts['bad_accepted']:,}", f"{counts['bad']:,} rejected"),
            (
                "Output tokens",
                f"{soak.output_tokens:,}",
                f"{number(soak.output_tokens / elapsed_s)} a second",
            ),
            *(chaos_report.pause_tiles(chaos) if chaos else []),
        ],
        notes=notes,
        sections=[
            Section("Checks", "Trends are early, middle and late medians.", Table([], rows, numeric=False)),
            *([chaos_report.fault_section(chaos)] if chaos else []),
            Section("Round by round", figures=figures),
        ],
    )
    write_json(folder / "summary.json", summary)
    (folder / "report.html").write_text(page.html(), encoding="utf-8")
    return page


def _caveats(soak: Soak, *, finished: bool) -> list[str]:
    notes = []
    if not finished:
        notes.append(f"Unfinished: {soak.elapsed_s:,.0f} s of {soak.config.duration:,.0f} s.")
    if accepted := soak.counts["bad_accepted"]:
        notes.append(f"The server accepted {accepted:,} requests with invalid settings.")
    if soak.chaos:
        return notes + chaos_report.pause_notes(soak.chaos)
    # A router hides a worker's death by resuming its requests, and the replacement starts with fresh memory.
    last_seen = {line.name: line.points[-1][0] for line in gauge_lines(soak.rounds.items, "memory")}
    if gone := [name for name, at in last_seen.items() if at < max(last_seen.values())]:
        notes.append(f"Crashed, drained or scaled away during the soak: {', '.join(gone)}.")
    return notes
