"""One step's input, as integers on the host: the seam between scheduling and the model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster.requests import Sampling
from protos.worker_pb2 import Logprobs

if TYPE_CHECKING:
    from workers.sampling.processors import LogitsProcessor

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
    logprob_rows: Ints = field(default_factory=lambda: NO_INTS)  # [Q] prompt tokens whose successor is scored
    logprob_targets: Ints = field(default_factory=lambda: NO_INTS)  # [Q] those successors
    logprob_widths: Ints = field(default_factory=lambda: NO_INTS)  # [Q] how many alternatives to list


class Draw(NamedTuple):
    """How to sample for one of `ForwardBatch.sample_rows`."""

    sampling: Sampling
    position: int  # of the token to be drawn
    top_logprobs: int | None = None  # score the token, with this many alternatives
    processor: "LogitsProcessor | None" = None
    tokens: Sequence[int] = ()  # given with a steerer: all `position` tokens so far


@dataclass(frozen=True, slots=True)
class Details:
    """What a step found besides its tokens. The engine fills in each score's attempt id and position."""

    draw_logprobs: dict[int, Logprobs]  # by draw, for those that asked
    prompt_logprobs: list[Logprobs]  # one for each of `ForwardBatch.logprob_rows`
    failures: dict[int, str]  # by draw: why its steerer could not go on
