"""Runs a router in one process, and the control plane with the fake workers in another.

That way the CPU time of each can be read on its own.
Each process sends its addresses up a pipe, then answers questions on it, and ends when the pipe closes.
"""

import asyncio
import gc
import multiprocessing
import os
import signal
import time
import tracemalloc
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

import uvloop

from cluster import rpc
from cluster.config.settings import Settings
from cluster.control.client import ControlClient
from cluster.control.server import ControlPlane
from cluster.errors import SetupError
from loadgen.bench.scale.fake_workers import HOST, FakeWorker, Fleet
from loadgen.clients import allow_many_open_files
from router.api.listeners import Listeners
from router.dispatch.cluster_backend import ClusterBackend
from router.service import build_service

MAX_QUEUE = 1 << 20
READY_POLL_S = 0.1


class RigProcess:
    """Asks one of the two processes about its CPU time and memory."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def cpu_s(self) -> float:
        return self._ask(time.process_time)

    def trace_memory(self) -> None:
        self._ask(tracemalloc.start)

    def peak_bytes(self) -> float:
        """Returns Python's peak allocation since `trace_memory`, and ends the tracing, which is slow."""
        return self._ask(_end_trace)

    def _ask(self, question: Callable[[], float | None]) -> float:
        self._pipe.send(question)
        return self._pipe.recv() or 0


@dataclass(frozen=True)
class Rig:
    urls: dict[str, str]  # by API
    router: RigProcess
    workers: RigProcess


@contextmanager
def start_rig(
    model: str, fleet: Fleet, words: Sequence[int], api_keys: tuple[str, ...] = (), max_queue: int = MAX_QUEUE
) -> Iterator[Rig]:
    size = fleet.workers // 2
    settings = Settings(model=model, prefill=size, decode=size, max_queue=max_queue, api_keys=api_keys)
    rpc.cluster_token()  # This puts a token in the environment, which both processes inherit.
    with ExitStack() as stack:
        workers = stack.enter_context(_spawn(_host_workers, fleet, words))
        (control_address,) = _addresses(workers)
        router = stack.enter_context(_spawn(_host_router, settings, fleet, control_address))
        yield Rig(
            dict(zip(("HTTP", "gRPC"), _addresses(router), strict=True)),
            RigProcess(router),
            RigProcess(workers),
        )


@contextmanager
def _spawn(host: Callable[..., Coroutine[None, None, None]], *arguments: object) -> Iterator[Connection]:
    context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.
    ours, theirs = context.Pipe()
    with theirs:
        process = context.Process(target=_main, args=(host, theirs, *arguments))
        process.start()
    try:
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def _addresses(pipe: Connection) -> list[str]:
    try:
        return pipe.recv()
    except EOFError:
        raise SetupError("a process of the benchmark could not start") from None


def _main(host: Callable[..., Coroutine[None, None, None]], *arguments: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and kills this process.
    allow_many_open_files()
    uvloop.run(host(*arguments))  # Ray runs a replica on uvloop too.


async def _host_workers(pipe: Connection, fleet: Fleet, words: Sequence[int]) -> None:
    plane = ControlPlane()
    await plane.start(HOST)
    control, workers = _control(plane.address), dict[str, FakeWorker]()
    for number in range(fleet.workers):
        worker = FakeWorker("decode" if number % 2 else "prefill", number, fleet, words, workers)
        workers[worker.member.id] = worker
    await asyncio.gather(_answer(pipe, [plane.address]), *(each.serve(control) for each in workers.values()))


async def _host_router(pipe: Connection, settings: Settings, fleet: Fleet, control_address: str) -> None:
    backend = ClusterBackend(_control(control_address), settings)
    listeners = await Listeners.start(await asyncio.to_thread(build_service, backend, settings), HOST, 0, 0)
    while not backend.ready() or len((await backend.status()).workers) < fleet.workers:
        await asyncio.sleep(READY_POLL_S)
    await _answer(pipe, [f"http://{HOST}:{listeners.http_port}", f"grpc://{HOST}:{listeners.grpc_port}"])


def _control(address: str) -> ControlClient:
    return ControlClient(lambda: asyncio.sleep(0, address))


async def _answer(pipe: Connection, addresses: list[str]) -> None:
    gc.freeze()  # A real replica and a real rank do this too.
    pipe.send(addresses)
    try:
        while True:
            pipe.send((await asyncio.to_thread(pipe.recv))())
    except (EOFError, OSError):
        os._exit(0)  # An orderly exit would wait for gRPC's threads.


def _end_trace() -> int:
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak
