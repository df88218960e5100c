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

import psutil

from cluster.errors import SetupError

FORMAT_VERSION = 1
LOG_TAIL_CHARACTERS = 6000
# In a dump of stacks, these frames would crowd out the ones that show where a test hung.
PYTEST_FRAME = re.compile(r'^  File ".*/(_pytest|pluggy)/.*\n', re.MULTILINE)
NO_GPU = "NO GPU RESULT: this ran at small shapes on a CPU, and says nothing about any GPU."
# The parts' limits are set for a GPU. Without one, kernels run in Triton's interpreter, which is far slower.
CPU_PATIENCE = 5

Status = Literal["passed", "skipped", "fell back", "failed", "timed out"]


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    values: dict[str, float | str | bool]
    passed: bool = True  # A timing has no verdict, so it always passes.

    @property
    def fell_back(self) -> bool:
        """Whether the check missed the path that it is for. The value `fallback` says what ran instead."""
        return bool(self.values.get("fallback"))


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
    passed: bool = False  # It stays false until the end. With no GPU, a part that fell back is no failure.
    parts: list[Outcome] = field(default_factory=list)


MACHINE = Part("machine", 40, "loadgen.bench.engine.part:describe_machine")


def run_suite(parts: Sequence[Part], out: Path, machine: Part = MACHINE) -> Report:
    """Prints each outcome as it comes, and keeps `out` up to date. If `machine` fails, nothing else runs."""
    report, deadline = Report(), time.monotonic()
    _save(report, out)
    for part in (machine, *parts):
        deadline += part.seconds * (1 if report.gpu_result or part is machine else CPU_PATIENCE)
        outcome = run_part(part, deadline - time.monotonic())
        if part is machine:
            report.gpu_result = any(finding.values.get("gpus") for finding in outcome.findings)
        report.parts.append(outcome)
        _save(report, out)
        _show(outcome)
        if part is machine and outcome.status != "passed":
            break
    fell_back = [outcome.name for outcome in report.parts if outcome.status == "fell back"]
    failed = [outcome.name for outcome in report.parts if outcome.status in ("failed", "timed out")]
    report.passed = not failed and not (fell_back and report.gpu_result)
    _save(report, out)
    skipped = [outcome.name for outcome in report.parts if outcome.status == "skipped"]
    verdicts = {"Failed": failed, "Fell back, and so did not pass": fell_back, "Skipped": skipped}
    lines = [f"{verdict}: {', '.join(names)}." for verdict, names in verdicts.items() if names]
    print("", *lines or ["Every part passed."], f"Wrote {out}.", sep="\n")
    if not report.gpu_result and len(report.parts) > 1:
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
            _kill_session(process.pid)
            process.communicate()
        findings = [Finding(**json.loads(line)) for line in found.read_text().splitlines()]
        tail = PYTEST_FRAME.sub("", log.read_text(errors="replace"))[-LOG_TAIL_CHARACTERS:]
    if status == "passed":
        status = _status_of(findings)
    return Outcome(part.name, status, round(time.monotonic() - started, 1), round(limit_s, 1), findings, tail)


def _status_of(findings: Sequence[Finding]) -> Status:
    if not findings or not all(finding.passed or finding.fell_back for finding in findings):
        return "failed"
    if all("skipped" in finding.values for finding in findings):
        return "skipped"
    return "fell back" if any(finding.fell_back for finding in findings) else "passed"


def _kill_session(leader: int) -> None:
    """Ranks have process groups of their own, and one that hangs in a CUDA call would keep its GPU memory."""
    for pid in (leader, *psutil.pids()):
        with suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == leader:
                os.kill(pid, signal.SIGKILL)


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
        mark = "" if finding.passed else "FELL BACK " if finding.fell_back else "FAILED "
        print(f"  {mark}{finding.name}: {values}")
    if outcome.status in ("failed", "timed out"):
        for line in outcome.log.splitlines()[-8:]:
            print(f"  | {line}")
    sys.stdout.flush()
