"""The cap on KV that has left its pages and is not yet acknowledged."""

import itertools
from dataclasses import dataclass


@dataclass(slots=True)
class _OpenSend:
    ticket: int
    tokens: int
    ranks_left: int


class SendWindow:
    def __init__(self, tokens: int, ranks: int) -> None:
        self.free = tokens
        self._ranks = ranks
        self._ids = itertools.count()
        self._open: dict[int, _OpenSend] = {}

    def __len__(self) -> int:
        return len(self._open)

    def open(self, ticket: int, tokens: int) -> int:
        send_id = next(self._ids)
        self._open[send_id] = _OpenSend(ticket, tokens, self._ranks)
        self.free -= tokens
        return send_id

    def close(self, send_id: int) -> int:
        """Called once for each rank, whether its part arrived or failed. Returns the send's ticket."""
        send = self._open[send_id]
        send.ranks_left -= 1
        if not send.ranks_left:
            self.free += self._open.pop(send_id).tokens
        return send.ticket
