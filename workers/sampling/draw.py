"""How to sample one token. The scheduler writes these, so this module does not import torch."""

from collections.abc import Sequence
from typing import NamedTuple

from cluster.requests import Sampling
from workers.sampling.processors import LogitsProcessor


class Draw(NamedTuple):
    sampling: Sampling
    position: int  # of the token to be drawn
    top_logprobs: int | None = None  # If set, report the token's logprob and this many alternatives.
    processor: LogitsProcessor | None = None
    # The tokens so far, if there is a processor. The last is missing while the step that draws it still runs.
    tokens: Sequence[int] = ()
