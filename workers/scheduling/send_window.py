"""The cap on KV that has left its pages and is not yet acknowledged."""

import itertools
from dataclasses import dataclass

from cluster.control.counters import Counters
from protos.rank_pb2 import Send
from workers.kv_cache.page_pool import PagePool
from workers.kv_cache.staging_space import StagingSpace
from workers.scheduling.sequence import Sequence

# KV that does not fit the window is cut to fit, but to no less than a full chunk divided by this.
SMALLEST_SHARE = 4


@dataclass(slots=True)
class _OpenSend:
    send: Send
    opened_at: float


class SendWindow:
    """Gives each send its place in the staging buffer.

    A decode worker may have at most one full chunk open, so a stalled transfer never fills the buffer.
    """

    def __init__(self, tokens: int, chunk_tokens: int, counters: Counters) -> None:
        self._space = StagingSpace(tokens)
        self._chunk_tokens = chunk_tokens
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
            room = min(self._space.free, self._chunk_tokens - self._open_to(sequence.destination.worker_id))
            stop = min(sequence.computed, sequence.sent + room)
            is_sliver = stop < sequence.computed and room < self._chunk_tokens // SMALLEST_SHARE
            if sequence.pending or is_sliver:
                continue
            while sequence.sent < stop:  # The room may lie in several gaps.
                tokens = min(stop - sequence.sent, self._space.largest_gap())
                sends.append(send := self._next_send(sequence, tokens, pool))
                self._open[send.send_id] = _OpenSend(send, now)
        return sends

    def close(self, send_id: int, now: float) -> int:
        """Called once, whether the chunk arrived or failed. Returns the send's attempt id."""
        closed = self._open.pop(send_id)
        self._space.release(closed.send.offset)
        self._counters.kv_transfers += 1
        self._counters.kv_transfer_seconds += now - closed.opened_at
        return closed.send.attempt_id

    def _next_send(self, sequence: Sequence, tokens: int, pool: PagePool) -> Send:
        start = sequence.sent
        sequence.sent += tokens
        return Send(
            send_id=next(self._ids),
            attempt_id=sequence.attempt_id,
            start=start,
            slots=pool.slots(sequence, start, sequence.sent),
            destination=sequence.destination,
            next_token=sequence.tokens[-1] if sequence.sent == sequence.prompt_len else None,
            offset=self._space.allocate(tokens),
        )

    def _open_to(self, worker_id: str) -> int:
        sends = (each.send for each in self._open.values())
        return sum(len(send.slots) for send in sends if send.destination.worker_id == worker_id)
