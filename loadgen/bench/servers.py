"""Servers that take turns on one machine. Each starts once, and is paused whenever it is not its turn."""

import asyncio
import shlex
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self, TypeVar

from loadgen.clients import connect
from loadgen.clients.base import task_of
from loadgen.clients.local_cluster import READY_LINE, LocalCluster, free_ports
from loadgen.clients.process_tree import ProcessTree
from loadgen.errors import LoadError
from loadgen.records import Record, Request
from protos.admin_pb2 import ClusterStatus

T = TypeVar("T")
PORT = "{port}"
START_TIMEOUT_S = 1800  # A peer may install and compile itself first.
WAKE_TIMEOUT_S = 60
PROBE_INTERVAL_S = 0.5
SETTLE_S = 1.0  # A server's overdue timers all fire as it wakes, so it gets this long to settle.


@dataclass(frozen=True)
class _Server:
    url: str
    tree: ProcessTree
    workers: list[str]  # Only a Baton server lists its workers.


def speculation_note(flags: Sequence[str]) -> str:
    """Says what `start_baton` did, given the user's flags."""
    words = ["--speculate", "off", *(word for flag in flags for word in flag.split("=", 1))]
    return f"Baton ran with --speculate {dict(pairwise(words))['--speculate']}."


class ServersUnderTest:
    """Leaving the block ends every server."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._servers: dict[str, _Server] = {}
        self._endings = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._endings.close()

    def start_baton(self, name: str, arguments: Sequence[str]) -> None:
        """It speculates only if told to, since greedy answers of a fixed length loop, which flatters it."""
        self._say(f"Starting {name}")
        cluster = LocalCluster(["--speculate", "off", *arguments])
        self._endings.callback(cluster.wait)
        tree = self._own(cluster.process.pid)
        cluster.wait_for_line(READY_LINE)
        self._register(name, cluster.http_url, tree)

    @contextmanager
    def starting_peers(self, commands: Mapping[str, str], logs: Path) -> Iterator[None]:
        """Starts the peers in the background, and waits for them to serve when the block ends."""
        launched = []
        for name, command in commands.items():
            self._say(f"Starting {name}")
            (port,), log = free_ports(1), logs / f"{name}.log"
            process = _launch(name, command.replace(PORT, str(port)), log)
            self._endings.callback(process.wait)
            launched.append((name, f"http://127.0.0.1:{port}", process, self._own(process.pid), log))
        yield
        for name, url, process, tree, log in launched:
            deadline = time.monotonic() + START_TIMEOUT_S
            while why_not := asyncio.run(_probe(url)) or asyncio.run(_missing_workers(url)):
                if process.poll() is not None:
                    raise LoadError(f"{name} ended with status {process.returncode}: see {log}")
                if time.monotonic() > deadline:
                    raise LoadError(f"{name} is not serving after {START_TIMEOUT_S} s: {why_not}; see {log}")
                time.sleep(PROBE_INTERVAL_S)
            self._register(name, url, tree)

    @contextmanager
    def turn(self, name: str) -> Iterator[str]:
        """Resumes a server, yields its URL, and pauses it again."""
        server = self._servers[name]
        server.tree.resume()
        time.sleep(SETTLE_S)
        if why_not := asyncio.run(_probe(server.url, WAKE_TIMEOUT_S)):
            raise LoadError(f"{name} does not serve after its pause: {why_not}")
        yield server.url
        if asyncio.run(_workers(server.url)) != server.workers:
            raise LoadError(f"a worker of {name} was replaced, so its turn is no measurement")
        server.tree.pause()

    def _own(self, pid: int) -> ProcessTree:
        tree = ProcessTree(pid)
        self._endings.callback(tree.end)
        return tree

    def _register(self, name: str, url: str, tree: ProcessTree) -> None:
        self._servers[name] = _Server(url, tree, asyncio.run(_workers(url)))
        tree.pause()


def in_turn(sides: Sequence[T], number: int) -> Sequence[T]:
    """Every other round goes backwards, so that the machine's drift favours no side."""
    return sides[:: -1 if number % 2 else 1]


def _launch(name: str, command: str, log: Path) -> "subprocess.Popen[bytes]":
    try:
        with log.open("wb") as file:
            return subprocess.Popen(
                shlex.split(command),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
    except (OSError, ValueError) as error:
        raise LoadError(f"cannot start {name}: {error}") from None


async def _probe(url: str, timeout_s: float = START_TIMEOUT_S) -> str | None:
    """Returns why the server does not answer a prompt, or None if it does."""
    record = Record(scheduled=0)
    try:
        async with connect(url, timeout_s=timeout_s) as client:
            task = task_of(await client.status())
            await client.send(Request("Warm up.", max_tokens=4, task=task, query="Is it up?"), record)
    except LoadError as error:
        return str(error)
    return record.error and f"{record.error}: {record.detail}"


async def _missing_workers(url: str) -> str | None:
    """A peer that is itself Baton may answer before all its workers are ready. It must not be paused yet."""
    async with connect(url) as client:
        status = await client.status() or ClusterStatus()
    ready = sum(worker.state == "ready" for worker in status.workers)
    wanted = sum(pool.target_workers for pool in status.pools)
    return f"only {ready} of its {wanted} workers are ready" if ready < wanted else None


async def _workers(url: str) -> list[str]:
    async with connect(url) as client:
        status = await client.status()
    return sorted(worker.id for worker in status.workers) if status else []
