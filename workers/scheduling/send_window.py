"""The cap on KV that has left its pages and is not yet acknowledged."""

import itertools
from dataclasses import dataclass

from cluster.control.counters import Counters
from protos.rank_pb2 import Send
from workers.kv_cache.page_pool import PagePool
from workers.scheduling.sequence import Sequence


@dataclass(slots=True)
class _OpenSend:
    attempt_id: int
    destination: str
    tokens: int
    opened_at: float
    ranks_left: int


class SendWindow:
    """A decode worker may have at most one full chunk open, so a stalled transfer blocks no other."""

    def __init__(self, tokens: int, chunk_tokens: int, ranks: int, counters: Counters) -> None:
        self._free = tokens
        self._chunk_tokens = chunk_tokens
        self._ranks = ranks
        self._counters = counters
        self._ids = itertools.count()
        self._open: dict[int, _OpenSend] = {}

    def __len__(self) -> int:
        return len(self._open)

    def plan(self, sequences: list[Sequence], pool: PagePool, now: float) -> list[Send]:
        """Sends what earlier steps computed. The last chunk waits for the first token, which it carries."""
        sends: list[Send] = []
        full: set[str] = set()  # These get no later chunk either, or small chunks could starve a large one.
        for sequence in sequences:
            assert sequence.destination
            destination, start = sequence.destination.worker_id, sequence.sent
            stop = min(sequence.computed, start + self._chunk_tokens)
            if stop <= start or sequence.pending or destination in full:
                continue
            if self._open_to(destination) + stop - start > self._chunk_tokens:
                full.add(destination)
                continue
            if stop - start > self._free:
                break
            send_id = next(self._ids)
            self._open[send_id] = _OpenSend(sequence.attempt_id, destination, stop - start, now, self._ranks)
            self._free -= stop - start
            sequence.sent = stop
            sends.append(
                Send(
                    send_id=send_id,
                    attempt_id=sequence.attempt_id,
                    start=start,
                    slots=pool.slots(sequence, start, stop),
                    destination=sequence.destination,
                    next_token=sequence.tokens[-1] if stop == sequence.prompt_len else None,
                )
            )
        return sends

    def close(self, send_id: int, now: float) -> int:
        """Called once for each rank, whether its part arrived or failed. Returns the send's attempt id."""
        send = self._open[send_id]
        send.ranks_left -= 1
        if not send.ranks_left:
            self._free += self._open.pop(send_id).tokens
            self._counters.kv_transfers += 1
            self._counters.kv_transfer_seconds += now - send.opened_at
        return send.attempt_id

    def _open_to(self, destination: str) -> int:
        return sum(send.tokens for send in self._open.values() if send.destination == destination)
