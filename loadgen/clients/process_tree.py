"""Pausing, resuming and ending a server together with every process that it started."""

import subprocess
from contextlib import suppress

import psutil

# This shell script remembers the last line of process ids that we sent it. If we die, its input closes, so
# it resumes those processes and terminates the first. `end` kills the script before that can happen.
GUARD = 'while read -r line; do ids=$line; done; kill -CONT $ids; kill -TERM "${ids%% *}"'
GRACE_S = 30


class ProcessTree:
    """The server is told to stop even if this process is killed outright, and is never left paused."""

    def __init__(self, pid: int) -> None:
        self._root = psutil.Process(pid)
        self._paused: list[psutil.Process] = []
        self._guard = subprocess.Popen(
            ["sh", "-c", GUARD],
            stdin=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )
        self._tell_guard()

    def pause(self) -> None:
        # A process may start another just before it stops.
        while running := [process for process in self._members() if process not in self._paused]:
            self._paused += running
            self._tell_guard()
            for process in running:
                with suppress(psutil.NoSuchProcess):
                    process.suspend()

    def resume(self) -> None:
        """Resumes children first, so that a supervisor wakes to find them running."""
        for process in reversed(self._paused):
            with suppress(psutil.NoSuchProcess):
                process.resume()
        self._paused = []
        self._tell_guard()

    def end(self) -> None:
        self.resume()
        members = self._members()
        try:
            with suppress(psutil.NoSuchProcess, psutil.TimeoutExpired):
                self._root.terminate()
                self._root.wait(GRACE_S)
        finally:
            for process in members:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._guard.kill()
            self._guard.communicate()

    def _members(self) -> list[psutil.Process]:
        try:
            return [self._root, *self._root.children(recursive=True)]
        except psutil.NoSuchProcess:
            return []

    def _tell_guard(self) -> None:
        assert self._guard.stdin
        ids = " ".join(str(process.pid) for process in self._paused or [self._root])
        self._guard.stdin.write(f"{ids}\n".encode())
