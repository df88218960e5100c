"""Killing and freezing a cluster's processes during a soak, and timing what its clients see.

Signals go only to descendants of the one process that the soak started. There is one fault at a time, and the
next waits for the replacement, so a pool of two always has a spare.
"""

import asyncio
import random
import signal
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise, product
from time import perf_counter

import psutil

from loadgen.clients import Client
from loadgen.errors import LoadError
from loadgen.records import Record
from loadgen.soak.config import CONTROL_PLANE, RANKS, SUPERVISOR
from protos.admin_pb2 import WorkerStatus

SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
POLL_S = 0.25
BUSY_WAIT_S = 10  # A fault waits this long for its victim to have work.
RECOVERY_LIMIT_S = 300
EXIT_LIMIT_S = 60
# Tokens that were on their way still arrive after the worker has gone, so a pause may begin this late.
IN_FLIGHT_S = 1.0
CONTROL_PLANE_TITLE = "ServeReplica:baton:control-plane"  # Ray puts this in the process's command line.


@dataclass(frozen=True)
class PlannedFault:
    """`worker` and `rank` lie between 0 and 1, and pick a worker of the pool and a rank of that worker."""

    due_s: float
    kind: str
    role: str  # the pool whose ranks are hit, or SUPERVISOR or CONTROL_PLANE
    worker: float
    rank: float | None  # None for every rank


@dataclass
class Fault:
    """Times are seconds: `at_s` from the soak's start, and the others from the fault."""

    at_s: float
    kind: str
    worker: str  # or CONTROL_PLANE
    ranks: list[int]
    requests: int  # on the worker just before
    had_spare: bool
    noticed_s: float | None = None
    replaced_s: float | None = None
    longest_pause_s: float = 0.0  # between two chunks of a stream
    longest_first_token_s: float = 0.0  # the longest TTFT; this name is a key of summary.json
    canaries: int = 0  # under way, on any worker
    target: str = RANKS


def schedule(seed: int, count: int, duration_s: float, roles: list[str]) -> Iterator[PlannedFault]:
    """One fault in each equal slice of the time. Every kind meets every role before any pair repeats."""
    draw = random.Random(f"chaos/{seed}")
    deck: list[tuple[str, str]] = []
    for index in range(count):
        deck = deck or draw.sample(pairs := list(product(SIGNALS, roles)), len(pairs))
        due_s = (index + draw.uniform(0.1, 0.6)) * duration_s / count
        yield PlannedFault(due_s, *deck.pop(), draw.random(), draw.random() if draw.random() < 0.75 else None)


class Chaos:
    def __init__(
        self, cluster_pid: int, seed: int, count: int, duration_s: float, targets: Collection[str] = (RANKS,)
    ) -> None:
        self.planned = count
        self.faults: list[Fault] = []
        self.problems: dict[str, str] = {}  # the first problem that each check found
        self.done = False
        self.stopped = False  # true once the cluster has stopped and `sweep` has run
        self._root = psutil.Process(cluster_pid)
        self._seed, self._duration_s = seed, duration_s
        self._targets = targets
        self._list_is_partial = False  # true while a new control plane waits to hear from the workers
        self._seen = {self._root}
        self._workers: list[WorkerStatus] = []
        self._pools: list[str] = []
        self._start = 0.0

    async def run(self, client: Client, start: float) -> None:
        """Injects the planned faults, and then watches the cluster until it is cancelled."""
        self._client, self._start = client, start
        await self._until(lambda: bool(self._workers), RECOVERY_LIMIT_S)
        whole = self._ready_by_role()
        roles = sorted(whole) if RANKS in self._targets else []
        roles += [target for target in (SUPERVISOR, CONTROL_PLANE) if target in self._targets]
        for planned in schedule(self._seed, self.planned, self._duration_s, roles):
            await self._until(lambda: False, start + planned.due_s - perf_counter())
            hit = self._hit_control_plane if planned.role == CONTROL_PLANE else self._hit_worker
            if not await hit(planned, whole):
                break
        self.done = True
        await self._until(lambda: False, float("inf"))

    def observe(self, record: Record, *, canary: bool) -> None:
        """Attributes a finished request's TTFT and pauses to the faults that they overlap."""
        times = [at - self._start for at in (record.sent, *record.chunks)]
        for fault in self.faults:
            until = fault.at_s + IN_FLIGHT_S + (float("inf") if fault.noticed_s is None else fault.noticed_s)
            fault.canaries += canary and times[0] < fault.at_s < times[-1]
            for index, (before, after) in enumerate(pairwise(times) if times[-1] > fault.at_s else ()):
                if after > fault.at_s and before < until:
                    if index:
                        fault.longest_pause_s = max(fault.longest_pause_s, after - before)
                    else:
                        fault.longest_first_token_s = max(fault.longest_first_token_s, after - before)

    def note_processes(self) -> None:
        with suppress(psutil.Error):
            self._seen.update(self._root.children(recursive=True))

    async def sweep(self) -> None:
        """Reports and kills any process that outlived the cluster. Call it after stopping the cluster."""
        deadline = perf_counter() + EXIT_LIMIT_S
        while (left := _alive(self._seen)) and perf_counter() < deadline:
            await asyncio.sleep(POLL_S)
        if left:
            self.problems.setdefault("processes", f"{_names(left)} outlived the cluster")
        for process in left:
            with suppress(psutil.Error):
                process.kill()
        self.stopped = True

    async def _hit_control_plane(self, planned: PlannedFault, whole: Counter[str]) -> bool:
        """Returns whether the cluster recovered: a new control plane must list the old workers."""
        await self._until(lambda: any(worker.running for worker in self._workers), BUSY_WAIT_S)
        self.note_processes()
        if not (process := next(filter(_is_control_plane, self._root.children(recursive=True)), None)):
            raise LoadError("the control plane is not a process that this soak started, so it was left alone")
        before = {worker.id for worker in self._workers if worker.state == "ready"}
        requests = sum(worker.running + worker.waiting for worker in self._workers)
        fault = Fault(self._now(), planned.kind, CONTROL_PLANE, [], requests, True, target=CONTROL_PLANE)
        self.faults.append(fault)
        self._list_is_partial = True
        process.send_signal(SIGNALS[planned.kind])

        if await self._until(lambda: not _alive([process]), RECOVERY_LIMIT_S):
            fault.noticed_s, self._workers = self._now() - fault.at_s, []
            if await self._until(lambda: self._ready_by_role() >= whole, RECOVERY_LIMIT_S):
                fault.replaced_s = self._now() - fault.at_s
        self._list_is_partial = False
        if fault.replaced_s is None:
            self.problems.setdefault(
                "recovery", f"the control plane was not back within {RECOVERY_LIMIT_S} s"
            )
        elif lost := before - {worker.id for worker in self._workers}:
            self.problems.setdefault("recovery", f"{min(lost)} was lost together with the control plane")
        return fault.replaced_s is not None

    async def _hit_worker(self, planned: PlannedFault, whole: Counter[str]) -> bool:
        """Signals a worker's ranks or its supervisor, and returns whether the cluster recovered."""
        target = SUPERVISOR if planned.role == SUPERVISOR else RANKS

        def victim() -> WorkerStatus | None:
            pool = [w for w in self._ready() if planned.role in (self._pool_of(w), SUPERVISOR)]
            return pool[int(planned.worker * len(pool))] if pool else None

        await self._until(lambda: bool((worker := victim()) and worker.running), BUSY_WAIT_S)
        if not (worker := victim()):
            self.problems.setdefault("recovery", f"no {planned.role} worker was ready")
            return False
        doomed = self._own_processes(worker)
        ranks = list(range(worker.tp)) if planned.rank is None else [int(planned.rank * worker.tp)]
        # The worker's supervisor must exit too, unless it is the cluster's own process.
        doomed += [parent] if (parent := doomed[0].parent()) and parent != self._root else []
        signalled = [doomed[rank] for rank in ranks]
        if target == SUPERVISOR:
            if not (signalled := doomed[worker.tp :]):
                raise LoadError(f"{worker.id} has no supervisor of its own")
            ranks = []
        requests, spare = worker.running + worker.waiting, self._ready_by_role()[self._pool_of(worker)] > 1
        fault = Fault(self._now(), planned.kind, worker.id, ranks, requests, spare, target=target)
        self.faults.append(fault)
        for process in signalled:
            with suppress(psutil.NoSuchProcess):  # The supervisor may have killed this rank already.
                process.send_signal(SIGNALS[planned.kind])

        if await self._until(lambda: all(w.id != worker.id for w in self._workers), RECOVERY_LIMIT_S):
            fault.noticed_s = self._now() - fault.at_s
            if await self._until(lambda: self._ready_by_role() >= whole, RECOVERY_LIMIT_S):
                fault.replaced_s = self._now() - fault.at_s
        if fault.replaced_s is None:
            self.problems.setdefault("recovery", f"{worker.id} was not replaced within {RECOVERY_LIMIT_S} s")
            return False
        if not await self._until(lambda: not _alive(doomed), EXIT_LIMIT_S):
            self.problems.setdefault("processes", f"{_names(_alive(doomed))} outlived {worker.id}")
        return True

    def _own_processes(self, worker: WorkerStatus) -> list[psutil.Process]:
        """psutil knows a process by its id and its start, so a reused id is never signalled."""
        self.note_processes()
        ours = {process.pid: process for process in self._root.children(recursive=True)}
        if not worker.pids or not ours.keys() >= set(worker.pids):
            raise LoadError(f"{worker.id} is not a process that this soak started, so it was left alone")
        return [ours[pid] for pid in worker.pids]

    async def _until(self, condition: Callable[[], bool], limit_s: float) -> bool:
        deadline = perf_counter() + limit_s
        while True:
            await self._look()
            if (met := condition()) or perf_counter() >= deadline:
                return met
            await asyncio.sleep(POLL_S)

    async def _look(self) -> None:
        if (status := await self._client.status()) is None:
            return
        expected = {worker.id for worker in status.workers} | {fault.worker for fault in self.faults}
        for worker in self._workers:
            if worker.state == "ready" and worker.id not in expected and not self._list_is_partial:
                cause = f"at {self._now():,.0f} s, {worker.id} was lost though no fault was aimed at it"
                self.problems.setdefault("recovery", cause)
        self._workers = list(status.workers)
        self._pools = [pool.role for pool in status.pools]

    def _ready_by_role(self) -> Counter[str]:
        return Counter(map(self._pool_of, self._ready()))

    def _ready(self) -> list[WorkerStatus]:
        return [worker for worker in self._workers if worker.state == "ready"]

    def _pool_of(self, worker: WorkerStatus) -> str:
        """Under `--workers` roles change with the load, so only the whole pool can be expected back."""
        return self._pools[0] if len(self._pools) == 1 else worker.role

    def _now(self) -> float:
        return perf_counter() - self._start


def _is_control_plane(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return CONTROL_PLANE_TITLE in " ".join(process.cmdline())
    return False


def _alive(processes: set[psutil.Process] | list[psutil.Process]) -> list[psutil.Process]:
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def _names(processes: list[psutil.Process]) -> str:
    return ", ".join(f"process {process.pid}" for process in processes)
