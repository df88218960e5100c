"""What the scheduler decided for one step."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from protos.rank_pb2 import Send
from workers.batch import Batch, Draw
from workers.scheduling.pages import PagePool
from workers.scheduling.sequence import Sequence


class Token(NamedTuple):
    ticket: int
    position: int
    id: int


@dataclass(frozen=True, slots=True)
class Plan:
    admitted: list[int]  # tickets that got pages for the first time
    sends: list[Send]  # to be copied out before the batch runs, which may reuse their pages
    batch: Batch | None
    draws: list[Draw]
    sampled: list[Sequence]  # whom each draw is for


class BatchBuilder:
    """Packs runs of tokens end to end, and moves each sequence's counts as if the step had run."""

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self.runs: list[tuple[Sequence, int]] = []

    def add(self, sequence: Sequence, count: int) -> None:
        self.runs.append((sequence, count))

    def build(self, admitted: list[int], sends: list[Send]) -> Plan:
        if not self.runs:
            return Plan(admitted, sends, None, [], [])
        runs = sorted(self.runs, key=lambda run: run[1] > 1)
        token_ids: list[int] = []
        positions: list[int] = []
        sample_rows: list[int] = []
        draws: list[Draw] = []
        sampled: list[Sequence] = []
        page_table = np.zeros((len(runs), max(len(sequence.pages) for sequence, _ in runs)), np.int32)
        for row, (sequence, count) in enumerate(runs):
            start, stop = sequence.computed, sequence.computed + count
            token_ids += sequence.tokens[start:stop]
            if stop > len(sequence.tokens):
                token_ids.append(-1 - sequence.pending_row)
            positions += range(start, stop)
            page_table[row, : len(sequence.pages)] = sequence.pages
            sequence.computed = stop
            if stop == sequence.known < sequence.last_step_len:
                sequence.pending += 1
                sequence.pending_row = len(sampled)
                sample_rows.append(len(token_ids) - 1)
                draws.append(Draw(sequence.sampling, stop))
                sampled.append(sequence)

        counts = [count for _, count in runs]
        position_array = np.array(positions, np.int32)
        page_index, offset = np.divmod(position_array, self._pool.page_size)
        batch = Batch(
            token_ids=np.array(token_ids, np.int32),
            positions=position_array,
            slots=page_table[np.repeat(np.arange(len(runs)), counts), page_index] * self._pool.page_size
            + offset,
            query_starts=np.array([0, *accumulate(counts)], np.int32),
            context_lens=np.array([sequence.computed for sequence, _ in runs], np.int32),
            page_table=page_table,
            sample_rows=np.array(sample_rows, np.int32),
        )
        return Plan(admitted, sends, batch, draws, sampled)
