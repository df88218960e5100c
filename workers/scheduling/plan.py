"""What the scheduler decided for one step."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from protos.rank_pb2 import Send, Store
from workers.kv_cache.page_pool import PagePool
from workers.runner.batch import NO_INTS, ForwardBatch, Ints, decode_batch
from workers.sampling.draw import Draw
from workers.scheduling.sequence import Sequence

Run = tuple[Sequence, int]  # a sequence, and how many of its tokens the step computes
Proposals = dict[Sequence, list[int]]


class Token(NamedTuple):
    attempt_id: int
    position: int
    id: int


@dataclass(frozen=True, slots=True)
class StepPlan:
    admitted: list[int]  # the attempts that got pages for the first time
    returned: list[int]  # the attempts that go back to their routers
    cached: dict[int, int]  # by attempt: the tokens taken from the prefix cache so far, if that rose
    sends: list[Send]  # These are copied out before the batch runs, since it may reuse their pages.
    prompt_tokens: int = 0
    batch: ForwardBatch | None = None
    draws: list[Draw] = field(default_factory=list)
    sampled: list[Sequence] = field(default_factory=list)  # each draw's sequence
    logprob_owners: list[tuple[Sequence, int]] = field(default_factory=list)  # of each row, with its position
    # Whether the next step must wait to be planned until this one ends. A grammar needs this step's tokens,
    # as does any logits processor that speculates. So does a hand-off, and its copy of the KV would queue
    # behind a step launched early.
    blocks_next: bool = False

    def written_pages(self, stores: Iterable[Store], page_size: int) -> list[int]:
        """The full pool's pages that the step or `stores` may write, and some more. Accepted proposals move a
        lone token's slot on the device, so all the pages of its sequence count."""
        pages = [slot // page_size for store in stores for slot in store.slots]
        if batch := self.batch:
            lone = np.diff(batch.query_starts) == 1
            pages += np.union1d(batch.slots // page_size, batch.page_table[lone]).tolist()
        return pages


def with_batch(plan: StepPlan, runs: list[Run], pool: PagePool, proposals: Proposals) -> StepPlan:
    """Packs runs of tokens end to end, and moves each sequence's counts as if the step had run."""
    if not runs:
        return plan
    runs = [run for run in runs if run[1] == 1] + [run for run in runs if run[1] > 1]
    token_ids: list[int] = []
    sample_rows: list[int] = []
    logprob_rows: list[int] = []
    successors: list[int] = []
    earlier_draws = [sequence.pending_row for sequence, _ in runs] if proposals else []
    blocks_next = any(sequence.processor for sequence in proposals)
    for sequence, count in runs:
        tokens, start = sequence.tokens, sequence.computed
        sequence.computed = stop = start + count
        if sequence.logprobs_owed:
            owed = sequence.logprobs_owed[: max(0, stop + 1 - sequence.logprobs_owed.start)]
            sequence.logprobs_owed = sequence.logprobs_owed[len(owed) :]
            logprob_rows += [len(token_ids) + position - 1 - start for position in owed]
            plan.logprob_owners.extend((sequence, position) for position in owed)
        blocks_next |= sequence.destination is not None
        token_ids += tokens[start:stop]
        if stop > len(tokens):
            token_ids.append(-1 - sequence.pending_row)
        if stop == sequence.known < sequence.last_step_len:
            sequence.drawn_to = stop + 1
            sequence.pending_row = len(sample_rows)
            sample_rows.append(len(token_ids) - 1)
            plan.sampled.append(sequence)
            if sequence.processor and not sequence.finished:
                plan.draws.append(
                    Draw(sequence.sampling, stop, sequence.top_logprobs, sequence.processor, tokens)
                )
                blocks_next |= sequence.processor.has_grammar
            else:
                plan.draws.append(Draw(sequence.sampling, stop, sequence.top_logprobs))
        else:
            successors.append(tokens[stop] if stop < len(tokens) else 0)

    counts = _ints([count for _, count in runs])
    query_starts = np.concatenate([_ints([0]), counts.cumsum(dtype=np.int32)])
    context_lens = _ints([sequence.computed for sequence, _ in runs])
    rows = np.repeat(np.arange(len(runs)), counts)
    positions = np.arange(len(token_ids), dtype=np.int32) + (context_lens - query_starts[1:])[rows]
    page_table = _page_table([sequence.pages for sequence, _ in runs])
    sparse_tables = np.zeros((len(pool.sparse), *page_table.shape), np.int32)
    for table, sparse in zip(sparse_tables, pool.sparse, strict=True):
        own = _page_table([sparse.table(sequence) for sequence, _ in runs])
        table[:, : own.shape[1]] = own
    page_index, offset = np.divmod(positions, pool.page_size)
    batch = ForwardBatch(
        token_ids=_ints(token_ids),
        positions=positions,
        slots=page_table[rows, page_index] * pool.page_size + offset,
        query_starts=query_starts,
        context_lens=context_lens,
        page_table=page_table,
        sample_rows=_ints(sample_rows),
        logprob_rows=_ints(logprob_rows),
        logprob_targets=_ints([sequence.tokens[position] for sequence, position in plan.logprob_owners]),
        logprob_widths=_ints([sequence.prompt_top_logprobs for sequence, _ in plan.logprob_owners]),
        sparse_tables=sparse_tables,
        sparse_slots=sparse_tables[:, rows, page_index] * pool.page_size + offset,
        successors=_ints(successors),
        token_types=_token_types(runs, rows, positions),
    )
    if any(proposals.values()):
        chains = [proposals.get(sequence, []) for sequence, _ in runs]
        batch = replace(_with_chains(batch, chains, pool.page_size), earlier_draws=_ints(earlier_draws))
    return replace(plan, batch=batch, blocks_next=blocks_next)


def _with_chains(batch: ForwardBatch, chains: list[list[int]], page_size: int) -> ForwardBatch:
    """Puts each sequence's proposals after its one token."""
    proposed, last_tokens = _ints([len(chain) for chain in chains]), batch.token_ids.tolist()
    token_ids = [token for last, chain in zip(last_tokens, chains, strict=True) for token in (last, *chain)]
    owners = np.repeat(np.arange(len(chains)), proposed + 1)
    ahead = _ints([step for chain in chains for step in range(len(chain) + 1)])
    rows = decode_batch(batch, owners, _ints(token_ids), batch.positions[owners] + ahead, page_size)
    return replace(rows, proposed=proposed)


def _token_types(runs: list[Run], rows: NDArray[np.integer], positions: Ints) -> Ints:
    if not any(sequence.second_text_start for sequence, _ in runs):
        return NO_INTS
    starts = _ints([sequence.second_text_start or sequence.prompt_len for sequence, _ in runs])
    return (positions >= starts[rows]).astype(np.int32)


def _page_table(rows: list["array[int]"]) -> Ints:
    lengths = _ints([len(row) for row in rows])
    table = np.zeros((len(rows), lengths.max()), np.int32)
    table[np.arange(table.shape[1]) < lengths[:, None]] = np.frombuffer(b"".join(rows), np.int32)
    return table


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)
