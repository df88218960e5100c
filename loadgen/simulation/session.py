"""A router's stream to a worker in a simulation. Every message arrives whole, after the same delay."""

from collections.abc import Callable
from typing import Any, cast

from loadgen.simulation.clock import VirtualClock
from loadgen.simulation.worker import SimulatedWorker
from protos.worker_pb2 import Commands, Report
from workers.engine.loop import SessionMessage
from workers.engine.reports import RouterSession


class SimulatedSession:
    """The dispatcher's `Transport`, and the queue in which the engine puts that router's reports."""

    def __init__(
        self,
        worker: SimulatedWorker,
        on_report: Callable[[Report], None],
        on_lost: Callable[[], None],
        clock: VirtualClock,
        latency_s: float,
    ) -> None:
        self._worker = worker
        self._on_report = on_report
        self._on_lost = on_lost
        self._clock = clock
        self._latency_s = latency_s
        self._session = RouterSession(cast(Any, self))
        self._next: Commands | None = None
        self._begun_at = 0.0
        self._closed = False
        worker.stream_cutters.append(lambda: clock.after(latency_s, self._lose))
        if worker.left_at is None:
            clock.after(0, self._receive, Report())
        else:
            clock.after(latency_s, self._lose)

    def commands(self) -> Commands:
        if self._next is None or self._begun_at != self._clock.now:
            self._next, self._begun_at = Commands(), self._clock.now
            self._clock.after(self._latency_s, self._deliver, self._next)
        return self._next

    def close(self) -> None:
        self._closed = True
        self._clock.after(self._latency_s, self._deliver, None)

    def put(self, report: Report) -> None:
        self._clock.at(self._worker.now + self._latency_s, self._receive, report)

    def _lose(self) -> None:
        if not self._closed:
            self.close()
            self._on_lost()

    def _deliver(self, commands: Commands | None) -> None:
        if commands is self._next:
            self._next = None
        self._worker.deliver(SessionMessage(self._session, commands))

    def _receive(self, report: Report) -> None:
        if not self._closed:
            self._on_report(report)
