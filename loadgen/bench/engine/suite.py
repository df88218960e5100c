"""Runs parts, each in a process of its own with its own time limit, and reports on them.

A part saves its findings one by one, so a hang or a crash keeps the earlier ones. This process never touches
the GPU, and so takes none of its memory.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from cluster.errors import SetupError

FORMAT_VERSION = 1
LOG_TAIL_CHARACTERS = 6000
# In a dump of stacks, these frames would crowd out the ones that show where a test hung.
PYTEST_FRAME = re.compile(r'^  File ".*/(_pytest|pluggy)/.*\n', re.MULTILINE)
NO_GPU = "NO GPU RESULT: this ran at small shapes on a CPU, and says nothing about any GPU."

Status = Literal["passed", "failed", "timed out"]


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    values: dict[str, float | str | bool]
    passed: bool = True  # A timing has no verdict, so it always passes.


Save = Callable[[Finding], None]


@dataclass(frozen=True, slots=True)
class Part:
    name: str
    seconds: float  # The part may also use the time that earlier parts left over.
    function: str  # "module:name" of a function that takes a `Save` and then `arguments`
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Outcome:
    name: str
    status: Status
    seconds: float
    limit_seconds: float
    findings: list[Finding]
    log: str


@dataclass(slots=True)
class Report:
    format_version: int = FORMAT_VERSION
    gpu_result: bool = False
    passed: bool = False  # It stays false until every part has passed.
    parts: list[Outcome] = field(default_factory=list)


MACHINE = Part("machine", 40, "loadgen.bench.engine.part:describe_machine")


def run_suite(parts: Sequence[Part], out: Path) -> Report:
    """Prints each outcome as it comes, and keeps `out` up to date."""
    report, deadline = Report(), time.monotonic()
    _save(report, out)
    for part in (MACHINE, *parts):
        deadline += part.seconds
        outcome = run_part(part, deadline - time.monotonic())
        if part is MACHINE:
            report.gpu_result = any(finding.values["gpus"] for finding in outcome.findings)
        report.parts.append(outcome)
        _save(report, out)
        _show(outcome)
    failed = [outcome.name for outcome in report.parts if outcome.status != "passed"]
    report.passed = not failed
    _save(report, out)
    print(f"\nFailed: {', '.join(failed)}." if failed else "\nEvery part passed.", f"Wrote {out}.")
    if not report.gpu_result:
        print(NO_GPU)
    return report


def run_part(part: Part, limit_s: float) -> Outcome:
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="baton-") as scratch:
        log, found = Path(scratch, "log"), Path(scratch, "findings")
        found.touch()
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "loadgen.bench.engine.part", found, part.function, *part.arguments],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env=os.environ | {"HF_HUB_OFFLINE": "1", "TMPDIR": scratch},
                start_new_session=True,
            )
        status: Status = "timed out"
        try:
            with suppress(subprocess.TimeoutExpired):
                status = "failed" if process.wait(limit_s) else "passed"
            if status == "timed out":
                process.send_signal(signal.SIGUSR1)  # The part prints every thread's stack, and ends.
                with suppress(subprocess.TimeoutExpired):
                    process.wait(1)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
        findings = [Finding(**json.loads(line)) for line in found.read_text().splitlines()]
        tail = PYTEST_FRAME.sub("", log.read_text(errors="replace"))[-LOG_TAIL_CHARACTERS:]
    if status == "passed" and not (findings and all(finding.passed for finding in findings)):
        status = "failed"
    return Outcome(part.name, status, round(time.monotonic() - started, 1), round(limit_s, 1), findings, tail)


def _save(report: Report, out: Path) -> None:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        out.write_text(json.dumps(asdict(report), indent=2, allow_nan=False) + "\n")
    except OSError as error:
        raise SetupError(f"cannot write {out}: {error.strerror}") from None


def _show(outcome: Outcome) -> None:
    print(f"{outcome.name}: {outcome.status} in {outcome.seconds:.0f} s")
    for finding in outcome.findings:
        values = ", ".join(
            f"{key} {value:.4g}" if isinstance(value, float) else f"{key} {value}"
            for key, value in finding.values.items()
            if key != "config"  # A model's whole config is for the file alone.
        )
        print(f"  {'' if finding.passed else 'FAILED '}{finding.name}: {values}")
    if outcome.status != "passed":
        for line in outcome.log.splitlines()[-8:]:
            print(f"  | {line}")
    sys.stdout.flush()
