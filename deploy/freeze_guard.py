"""Kills a replica whose event loop has frozen, so that Serve replaces it.

A frozen process keeps its sockets, so the kernel goes on giving a frozen router its share of new connections.
Serve would take minutes to give up on it. The loop therefore sends beats to a small process, which runs this
file. A loop that is late but uses CPU is only busy, and is given far longer.
"""

import asyncio
import os
import select
import subprocess
import sys
from contextlib import suppress

import psutil

BEAT_S = 0.5
# Limits are counted in missed beats, not on a clock, so that a pause of the whole machine counts as one.
STOPPED_BEATS = 6  # for a process that a signal has stopped
IDLE_BEATS = 10  # for one that uses no CPU
BUSY_BEATS = 240
IDLE_CPU_SHARE = 0.05  # Ray's own threads use a little.


class FreezeGuard:
    """Guards the running event loop, until the end of this process."""

    def __init__(self, beat_s: float = BEAT_S) -> None:
        self._beat_s = beat_s
        # The guard inherits stderr, so its reason for a kill reaches the replica's log.
        self._guard = subprocess.Popen(
            [sys.executable, "-P", __file__, str(os.getpid()), str(beat_s)],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        assert self._guard.stdin
        self._beats = self._guard.stdin
        os.set_blocking(self._beats.fileno(), False)
        self._beat()

    def _beat(self) -> None:
        with suppress(OSError):  # The loop must go on even if the guard is gone.
            self._beats.write(b".")
        asyncio.get_running_loop().call_later(self._beat_s, self._beat)


def _watch(process: psutil.Process, beat_s: float) -> None:
    """Returns when the beats' pipe closes, or once the process has been killed."""
    missed = stopped = idle = 0
    cpu_s = _cpu_s(process)
    while True:
        has_beat = select.select([0], [], [], beat_s)[0]
        before, cpu_s = cpu_s, _cpu_s(process)
        if has_beat:
            if not os.read(0, 4096):
                return
            missed = stopped = idle = 0
            continue
        missed += 1
        stopped = stopped + 1 if process.status() == psutil.STATUS_STOPPED else 0
        idle = idle + 1 if cpu_s - before < IDLE_CPU_SHARE * beat_s and not _wants_cpu(process) else 0
        if stopped >= STOPPED_BEATS or idle >= IDLE_BEATS or missed >= BUSY_BEATS:
            print(f"killing process {process.pid}, frozen for {missed * beat_s:g} s", file=sys.stderr)
            process.kill()
            return


def _cpu_s(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def _wants_cpu(process: psutil.Process) -> bool:
    """On an overloaded machine, a thread may wait for a core or a disk, and get almost no CPU."""
    waiting = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    with suppress(psutil.Error):
        return any(psutil.Process(thread.id).status() in waiting for thread in process.threads())
    return False


if __name__ == "__main__":
    with suppress(psutil.NoSuchProcess):
        _watch(psutil.Process(int(sys.argv[1])), float(sys.argv[2]))
