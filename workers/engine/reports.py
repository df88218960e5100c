"""Gathering a step's results into one report for each router."""

import queue
from dataclasses import dataclass, field

from protos.worker_pb2 import Capacity, Logprobs, Report
from workers.scheduling.plan import Token


@dataclass(eq=False)
class RouterSession:
    """One router's stream. None in `reports` ends it."""

    reports: queue.SimpleQueue[Report | None] = field(default_factory=queue.SimpleQueue)


class Reports:
    def __init__(self) -> None:
        # By attempt id. A finished attempt stays until its router cancels it.
        self.owners: dict[int, RouterSession] = {}
        self.serials: dict[RouterSession, int] = {}  # of each router's latest commands
        self._unsent: dict[RouterSession, Report] = {}

    def about(self, attempt_id: int) -> Report:
        return self._for(self.owners[attempt_id])

    def _for(self, session: RouterSession) -> Report:
        if session not in self._unsent:
            self._unsent[session] = Report()
        return self._unsent[session]

    def add_tokens(self, tokens: list[Token]) -> None:
        for attempt_id, position, token_id in tokens:
            report = self.about(attempt_id)
            report.attempt_ids.append(attempt_id)
            report.positions.append(position)
            report.token_ids.append(token_id)

    def add_logprobs(self, attempt_id: int, first_position: int, run: list[Logprobs]) -> None:
        for position, logprobs in enumerate(run, first_position):
            logprobs.attempt_id, logprobs.position = attempt_id, position
        self.about(attempt_id).logprobs.extend(run)

    def give_back(self, attempt_id: int) -> None:
        if session := self.owners.pop(attempt_id, None):  # Its router may have cancelled it meanwhile.
            self._for(session).returned.append(attempt_id)

    def add_capacity(self, capacity: Capacity) -> None:
        for session, serial in self.serials.items():
            capacity.serial = serial
            self._for(session).capacity.CopyFrom(capacity)

    def flush(self) -> None:
        for session, report in self._unsent.items():
            session.reports.put(report)
        self._unsent.clear()
