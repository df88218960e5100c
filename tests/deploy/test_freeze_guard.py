"""The guard, against real processes that stop, hang or are only busy."""

import signal
import subprocess
import sys

import psutil
import pytest

from deploy import freeze_guard
from tests.support.live import eventually, survivors

GUARDED = """
import asyncio, os, signal, time
from deploy.freeze_guard import FreezeGuard

async def main():
    FreezeGuard(beat_s=0.04)
    print(flush=True)
    {trouble}
    await asyncio.sleep(0.1)

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("trouble", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", -signal.SIGKILL),
        ("time.sleep(600)", -signal.SIGKILL),
        ("while time.process_time() < 1: pass", 0),
    ],
    ids=["stopped", "blocked", "busy"],
)
def test_only_a_frozen_process_is_killed_and_the_guard_ends_with_it(trouble, status):
    command = [sys.executable, "-c", GUARDED.format(trouble=trouble)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.stdout.readline()
            (guard,) = psutil.Process(process.pid).children()
            assert process.wait(60) == status
        finally:
            process.kill()
        assert ("frozen for" in process.stderr.read()) == bool(status)
    eventually(lambda: not survivors([guard]))


def test_a_process_that_waits_for_a_disk_is_not_idle(monkeypatch):
    monkeypatch.setattr(psutil.Process, "status", lambda _: psutil.STATUS_DISK_SLEEP)
    assert freeze_guard._wants_cpu(psutil.Process())
