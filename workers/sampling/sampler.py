"""Choosing tokens from logits: logits processors, temperature, then top-k, top-p and min-p.

That is transformers' order. Each filter is a threshold, so a token that ties with the last one kept is kept
too. `workers.kernels.race` describes the draw itself.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from cluster.model.memory import SAMPLER_ROWS
from workers.sampling.draw import Draw


class Sampler(Protocol):
    def sample(
        self, logits: Tensor, draws: Sequence[Draw], out: Tensor, shifts: Tensor | None = None
    ) -> dict[int, str]:
        """Writes a token for each row of `logits` to int32 `out`, and leaves the logits as they are.

        `shifts` are added to the draws' positions. They are 0 for a draw with a logits processor.
        Returns, by draw, why a logits processor gave up. The token of such a draw means nothing.
        """


def row_runs(count: int) -> list[slice]:
    """Splits rows of logits into runs that fit the working memory."""
    return [slice(start, start + SAMPLER_ROWS) for start in range(0, count, SAMPLER_ROWS)]
