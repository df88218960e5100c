"""The cap on KV that has left its pages and is not yet acknowledged."""

import itertools
from dataclasses import dataclass

from cluster.control.counters import Counters
from protos.rank_pb2 import Send
from workers.kv_cache.page_pool import PagePool
from workers.kv_cache.staging_space import StagingSpace
from workers.scheduling.limits import SchedulerLimits
from workers.scheduling.sequence import Sequence

# KV that does not fit the window is cut to fit, but to no less than a full chunk divided by this.
SMALLEST_SHARE = 4


@dataclass(slots=True)
class _OpenSend:
    send: Send
    opened_at: float
    staged_tokens: int


class SendWindow:
    """Gives each send its place in the staging buffer.

    A decode worker may have at most one full chunk open, so a stalled transfer never fills the buffer.
    """

    def __init__(self, limits: SchedulerLimits, counters: Counters) -> None:
        self._space, self._groups = StagingSpace(limits.staging_tokens), limits.groups
        self._chunk_tokens = max([limits.max_step_tokens, *(each.staged_tokens for each in limits.groups)])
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
        saving_for: set[str] = (
            set()
        )  # A state waits for room to these workers, so no later chunk may take it.
        for sequence in sorted(sequences, key=lambda s: (s.computed < s.prompt_len, sum(map(len, s.unsent)))):
            assert sequence.destination
            worker_id = sequence.destination.worker_id
            for number, group in enumerate(() if sequence.pending else self._groups):
                due = sequence.unsent[number]
                due = due[: max(0, sequence.computed - due.start)]
                if not due or worker_id in saving_for:
                    continue
                room = min(self._space.free, self._chunk_tokens - self._open_to(worker_id))
                if min(room, self._space.largest_gap()) < group.staged_tokens:
                    saving_for.add(worker_id)
                    continue
                left = min(len(due), room // group.staged_tokens)
                if left < len(due) and room < self._chunk_tokens // SMALLEST_SHARE:
                    continue
                while left:  # The room may lie in several gaps.
                    count = min(left, self._space.largest_gap() // group.staged_tokens)
                    sends.append(self._next_send(sequence, number, count, pool, now))
                    left -= count
        return sends

    def close(self, send_id: int, now: float) -> int:
        """Called once, whether the chunk arrived or failed. Returns the send's attempt id."""
        closed = self._open.pop(send_id)
        self._space.release(closed.send.offset)
        self._counters.kv_transfers += 1
        self._counters.kv_transfer_seconds += now - closed.opened_at
        return closed.send.attempt_id

    def _next_send(self, sequence: Sequence, number: int, count: int, pool: PagePool, now: float) -> Send:
        group, start = self._groups[number], sequence.unsent[number].start
        sequence.unsent[number] = sequence.unsent[number][count:]
        send = Send(
            send_id=next(self._ids),
            attempt_id=sequence.attempt_id,
            start=start,
            slots=pool.slots(sequence, start, start + count, group.pool),
            destination=sequence.destination,
            next_token=None if sequence.unsent[number] else sequence.tokens[-1],
            offset=self._space.allocate(count * group.staged_tokens),
            group=number,
        )
        self._open[send.send_id] = _OpenSend(send, now, count * group.staged_tokens)
        return send

    def _open_to(self, worker_id: str) -> int:
        return sum(o.staged_tokens for o in self._open.values() if o.send.destination.worker_id == worker_id)
