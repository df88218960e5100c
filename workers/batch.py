"""One step's input, as integers on the host: the seam between scheduling and the model."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cluster.requests import Sampling

Ints = NDArray[np.int32]


@dataclass(frozen=True, slots=True)
class Batch:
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


@dataclass(frozen=True, slots=True)
class Draw:
    """How to sample for one of `Batch.sample_rows`."""

    sampling: Sampling
    position: int  # of the token to be drawn
