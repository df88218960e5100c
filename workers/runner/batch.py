"""One step's input and output, as plain data on the host: the seam between scheduling and the model."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from protos.worker_pb2 import Logprobs

Ints = NDArray[np.int32]
NO_INTS: Ints = np.zeros(0, np.int32)


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """A ragged batch of S sequences that bring T new tokens in all.

    Sequences that bring one token come first. A token's KV lives in slot
    `page * page_size + position % page_size`. A negative token id `-1 - i` stands for the last token of the
    previous step's i-th draw, which lets a step be planned before that one has finished. Such a token is
    placed as if that draw accepted no proposal, and the device moves it on.

    A proposed token is a sequence of its own, with the pages of the one before it. A step that verifies is
    therefore a plain decode step to the kernels and the graphs.
    """

    token_ids: Ints  # [T]
    positions: Ints  # [T]
    slots: Ints  # [T]
    query_starts: Ints  # [S + 1] where each sequence's tokens begin
    context_lens: Ints  # [S] cached and new tokens together
    page_table: Ints  # [S, most pages of any sequence], padded with 0
    sample_rows: Ints  # [R] the tokens whose successor is wanted; may be empty
    logprob_rows: Ints = field(default_factory=lambda: NO_INTS)  # [Q] prompt tokens that need logits
    logprob_targets: Ints = field(default_factory=lambda: NO_INTS)  # [Q] the token after each
    logprob_widths: Ints = field(default_factory=lambda: NO_INTS)  # [Q] how many alternatives to list
    # `page_table` and `slots` in each sparse pool. A batch without them uses page 0 there.
    sparse_tables: Ints = field(default_factory=lambda: NO_INTS)  # [pools, S, pages]
    sparse_slots: Ints = field(default_factory=lambda: NO_INTS)  # [pools, T]
    # Only a step of D draws with proposals has these two.
    proposed: Ints = field(default_factory=lambda: NO_INTS)  # [D] the rows of proposals after each draw's own
    earlier_draws: Ints = field(default_factory=lambda: NO_INTS)  # [D] its sequence's draw in the step before
    # The next token of each sequence that has no draw, because its prompt goes on.
    successors: Ints = field(default_factory=lambda: NO_INTS)
    token_types: Ints = field(default_factory=lambda: NO_INTS)  # [T] if any is 1; see `AttentionMetadata`


def decode_batch(
    source: ForwardBatch, sequences: NDArray[np.integer], token_ids: Ints, positions: Ints, page_size: int
) -> ForwardBatch:
    """A step that samples after each token. `sequences` says whose pages in `source` each has."""
    pages, offsets = np.divmod(positions, page_size)
    starts, tables = np.arange(len(positions) + 1, dtype=np.int32), source.sparse_tables
    return ForwardBatch(
        token_ids=token_ids,
        positions=positions,
        slots=source.page_table[sequences, pages] * page_size + offsets,
        query_starts=starts,
        context_lens=positions + 1,
        page_table=source.page_table[sequences],
        sample_rows=starts[:-1],
        sparse_tables=tables[:, sequences] if tables.size else NO_INTS,
        sparse_slots=tables[:, sequences, pages] * page_size + offsets if tables.size else NO_INTS,
    )


@dataclass(frozen=True, slots=True)
class StepOutput:
    """What a step produced. The engine fills in the attempt id and position of each `Logprobs`."""

    # For each draw, the next tokens: the accepted proposals, whose KV the step wrote, and one more.
    token_ids: list[list[int]]
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # by draw: one for each of its tokens
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # one for each of `logprob_rows`
    failures: dict[int, str] = field(default_factory=dict)  # by draw: why its logits processor gave up
    # By draw, from a model that gives no tokens: the sequence's whole answer, as float32.
    vectors: dict[int, bytes] = field(default_factory=dict)


class Step(Protocol):
    """A step that has been launched."""

    def result(self) -> StepOutput:
        """Waits for it."""
