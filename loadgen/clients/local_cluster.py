"""Runs `baton serve` as a child process, on free loopback ports."""

import os
import shlex
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from queue import SimpleQueue
from typing import Self

from loadgen.errors import LoadError

READY_LINE = "Baton is ready"
STOP_TIMEOUT_S = 60


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


def split_flags(flags: str, option: str = "--serve-flags") -> list[str]:
    """Splits the flags for `baton serve` that a user gave as one string, in `option`."""
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise LoadError(f"cannot read {option}: {error}") from None


class LocalCluster:
    """The constructor starts the cluster. Entering waits until it serves, and leaving stops it."""

    def __init__(self, arguments: Sequence[str]) -> None:
        http_port, grpc_port = free_ports(2)
        self.http_url = f"http://127.0.0.1:{http_port}"
        self.grpc_url = f"grpc://127.0.0.1:{grpc_port}"
        self.output: list[str] = []
        ports = ["--http-port", str(http_port), "--grpc-port", str(grpc_port)]
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "deploy.cli.main", "serve", *ports, *arguments],
            env={name: value for name, value in os.environ.items() if name != "BATON_API_KEY"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self._unread: SimpleQueue[str | None] = SimpleQueue()
        # The output is read all the time, because a full pipe would block the cluster.
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                self.output.append(line.rstrip())
                self._unread.put(line)
        self._unread.put(None)

    def wait_for_line(self, text: str) -> None:
        for line in iter(self._unread.get, None):
            if text in line:
                return
        self._unread.put(None)
        raise LoadError(f"`baton serve` ended: {self.output[-1] if self.output else 'it printed nothing'}")

    def stop(self) -> int:
        self.process.terminate()
        return self.wait()

    def wait(self) -> int:
        try:
            self.process.wait(STOP_TIMEOUT_S)
            self._reader.join(STOP_TIMEOUT_S)
        finally:
            self.process.kill()
        return self.process.wait()

    def __enter__(self) -> Self:
        try:
            self.wait_for_line(READY_LINE)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
