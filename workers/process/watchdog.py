"""Telling a frozen or stuck worker from a slow one.

Elapsed time cannot tell them apart, since a step may take minutes on a starved machine. So when the
engine's loop stands still, the watchdog asks the operating system whether the ranks are working, or at least
waiting for a core or a disk.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from cluster.errors import Unavailable
from cluster.timeouts import ENGINE_WAKE_S, FROZEN_LIMIT_S, STUCK_LIMIT_S, WATCHDOG_SAMPLE_S

# Less than this share of a core is what idle gRPC and gloo threads use.
WORKING_SHARE = 0.1


@dataclass(frozen=True)
class StepTimeouts:
    resting_s: float  # for a step in which the ranks do nothing
    step_s: float  # for any step


ON_CPU = StepTimeouts(resting_s=STUCK_LIMIT_S, step_s=600)
# A rank may sleep while its GPU works, and spins while NCCL waits for a peer that will never come.
ON_GPU = StepTimeouts(resting_s=30, step_s=120)


@dataclass(frozen=True)
class Vitals:
    """The state of one rank's process, including any compiler that it runs."""

    cpu_s: float
    stopped: bool = False  # by a signal or a debugger
    runnable: bool = False  # a thread runs, or waits for a core or a disk


class Watchdog:
    """It counts samples instead of reading a clock, so a pause of the whole machine harms no worker."""

    def __init__(self, ranks: int, timeouts: StepTimeouts) -> None:
        self._timeouts = timeouts
        self._before = [Vitals(0)] * ranks
        self._frozen_s = [0.0] * ranks
        self._turns: int | None = None
        self._step_s = self._resting_s = 0.0

    @property
    def suspicious(self) -> bool:
        """Whether the next sample needs `Vitals.runnable`. An idle engine turns once a second."""
        return self._step_s > ENGINE_WAKE_S

    def check(self, turns: int | None, ranks: Sequence[Vitals]) -> None:
        """Takes one sample, with no `turns` during loading. Raises once the worker should be given up."""
        spent = [now.cpu_s - before.cpu_s for now, before in zip(ranks, self._before, strict=True)]
        self._before = list(ranks)
        for rank, vitals in enumerate(ranks):
            frozen = vitals.stopped and not spent[rank]
            self._frozen_s[rank] = self._frozen_s[rank] + WATCHDOG_SAMPLE_S if frozen else 0
            if self._frozen_s[rank] >= FROZEN_LIMIT_S:
                raise Unavailable(f"rank {rank} was frozen for {FROZEN_LIMIT_S:g} s")

        if turns is None or turns != self._turns:
            self._turns, self._step_s, self._resting_s = turns, 0, 0
            return
        self._step_s += WATCHDOG_SAMPLE_S
        if max(spent) >= WORKING_SHARE * WATCHDOG_SAMPLE_S:
            self._resting_s = 0
        elif any(vitals.runnable or vitals.stopped for vitals in ranks):
            # This does not reset the count, because on a busy machine even an idle thread waits for a core.
            self._resting_s = max(0, self._resting_s - WATCHDOG_SAMPLE_S)
        else:
            self._resting_s += WATCHDOG_SAMPLE_S
        if self._resting_s >= self._timeouts.resting_s:
            raise Unavailable(f"its engine was stuck for {self._step_s:.0f} s, doing no work")
        if self._step_s >= self._timeouts.step_s:
            raise Unavailable(f"its engine did not finish a step in {self._step_s:.0f} s")


def read_vitals(pid: int, *, thorough: bool) -> Vitals:
    """Looking at every thread and child takes milliseconds, so only a `thorough` reading does."""
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            times, status = process.cpu_times(), process.status()
        family = [process, *process.children(recursive=True)] if thorough else []
    except psutil.Error:
        return Vitals(0)  # It has ended, which its socket will tell.
    return Vitals(
        cpu_s=times.user + times.system + times.children_user + times.children_system,
        stopped=status in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP),
        runnable=status == psutil.STATUS_RUNNING or any(_has_runnable_thread(each.pid) for each in family),
    )


def _has_runnable_thread(pid: int) -> bool:
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                if (thread / "stat").read_bytes().rpartition(b") ")[2][:1] in (b"R", b"D"):
                    return True
    return False
