"""One step's input and output, as plain data on the host: the seam between scheduling and the model."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from protos.worker_pb2 import Logprobs

Ints = NDArray[np.int32]
NO_INTS: Ints = np.zeros(0, np.int32)


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """A ragged batch of S sequences that bring T new tokens in all.

    Sequences that bring one token come first. A token's KV lives in slot
    `page * page_size + position % page_size`. A negative token id `-1 - i` stands for the i-th token that
    the previous step sampled, which lets a step be planned before that one has finished.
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


@dataclass(frozen=True, slots=True)
class StepOutput:
    """What a step produced. The engine fills in the attempt id and position of each `Logprobs`."""

    # For each draw, the sequence's tokens from the draw's position on. There is at least one. The scheduler
    # keeps those up to the end of the answer, and a later step computes their KV.
    token_ids: list[list[int]]
    logprobs: dict[int, list[Logprobs]] = field(default_factory=dict)  # by draw: one for each of its tokens
    prompt_logprobs: list[Logprobs] = field(default_factory=list)  # one for each of `logprob_rows`
    failures: dict[int, str] = field(default_factory=dict)  # by draw: why its logits processor gave up
