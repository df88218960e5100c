"""Gathering what a step has to say into one report for each router."""

import queue
from dataclasses import dataclass, field

from protos.worker_pb2 import Logprobs, Report
from workers.scheduling.plan import Token


@dataclass(eq=False)
class Session:
    """One router's stream. None in `reports` ends it."""

    reports: queue.SimpleQueue[Report | None] = field(default_factory=queue.SimpleQueue)


class Reports:
    def __init__(self) -> None:
        self.owners: dict[
            int, Session
        ] = {}  # by attempt id; finished ones stay until the router cancels them
        self._unsent: dict[Session, Report] = {}

    def about(self, attempt_id: int) -> Report:
        session = self.owners[attempt_id]
        if session not in self._unsent:
            self._unsent[session] = Report()
        return self._unsent[session]

    def add_tokens(self, tokens: list[Token]) -> None:
        for attempt_id, position, token_id in tokens:
            report = self.about(attempt_id)
            report.attempt_ids.append(attempt_id)
            report.positions.append(position)
            report.token_ids.append(token_id)

    def add_logprobs(self, attempt_id: int, position: int, score: Logprobs) -> None:
        score.attempt_id, score.position = attempt_id, position
        self.about(attempt_id).logprobs.append(score)

    def flush(self) -> None:
        for session, report in self._unsent.items():
            session.reports.put(report)
        self._unsent.clear()
