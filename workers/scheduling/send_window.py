"""The cap on KV that has left its pages and is not yet acknowledged."""

import itertools
from dataclasses import dataclass

from cluster.control.counters import Counters
from protos.rank_pb2 import Send
from workers.kv_cache.page_pool import PagePool
from workers.scheduling.sequence import Sequence

# KV that does not fit the window is cut to fit, but to no less than a full chunk divided by this.
SMALLEST_SHARE = 4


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
        """Sends what earlier steps computed. The last chunk waits for the first token, which it carries.

        Finished prompts go first, and the shortest of them, because their clients wait for a second token.
        """
        sends: list[Send] = []
        for sequence in sorted(sequences, key=lambda s: (s.computed < s.prompt_len, s.prompt_len - s.sent)):
            assert sequence.destination
            destination, start = sequence.destination.worker_id, sequence.sent
            room = min(self._free, self._chunk_tokens - self._open_to(destination))
            stop = min(sequence.computed, start + room)
            is_sliver = stop < sequence.computed and room < self._chunk_tokens // SMALLEST_SHARE
            if stop <= start or sequence.pending or is_sliver:
                continue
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
