"""The workers as one router sees them, and the choice between them."""

from dataclasses import dataclass, field

from protos.control_pb2 import Member
from router.dispatch.session import Transport


@dataclass(eq=False)
class Worker:
    member: Member
    transport: Transport = field(init=False)
    tickets: dict[int, int] = field(default_factory=dict)  # what this router has there, and each one's cost
    backlog: int = 0  # the sum of those costs
    answered: bool = False  # a dead worker may stay listed until its heartbeats are missed

    @property
    def ready(self) -> bool:
        return self.answered and self.member.state == "ready"

    def assign(self, ticket: int, cost: int) -> None:
        self.tickets[ticket] = cost
        self.backlog += cost

    def withdraw(self, ticket: int) -> None:
        """Idempotent. A worker remembers a ticket until it is withdrawn, even a finished one."""
        if ticket in self.tickets:
            self.backlog -= self.tickets.pop(ticket)
            self.transport.commands().cancels.append(ticket)


class Fleet:
    def __init__(self) -> None:
        self.workers: dict[str, Worker] = {}

    def least_loaded(self, role: str) -> Worker | None:
        """Ties go round, because the chosen worker moves to the back."""
        ready = [w for w in self.workers.values() if w.member.role == role and w.ready]
        chosen = min(ready, key=lambda worker: worker.backlog, default=None)
        if chosen:
            self.workers[chosen.member.id] = self.workers.pop(chosen.member.id)
        return chosen

    def can_serve(self) -> bool:
        roles = {worker.member.role for worker in self.workers.values() if worker.ready}
        return "colocated" in roles or roles >= {"prefill", "decode"}
