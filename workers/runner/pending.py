"""A step that has been launched, and on a GPU may still be running."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workers.runner.batch import StepOutput
from workers.sampling.logprobs import PendingLogprobs
from workers.speculation.verification import Chains


@dataclass(frozen=True, slots=True)
class PendingStep:
    """Its tensors are on the host, and valid once `finished` has fired."""

    tokens: Tensor  # [sample rows]
    verdict: tuple[Chains, Tensor] | None  # If there were proposals: how many of each chain were accepted.
    finished: torch.cuda.Event | None
    logprob_rows: list[int]  # the sample rows that `draw_logprobs` belong to
    draw_logprobs: list[PendingLogprobs]
    prompt_logprobs: list[PendingLogprobs]
    failures: dict[int, str]

    def result(self) -> StepOutput:
        """Waits for the step. The tokens of a draw that failed mean nothing."""
        if self.finished is not None:
            self.finished.synchronize()
        tokens = self.tokens.tolist()
        firsts, stops = list(range(len(tokens))), list(range(1, len(tokens) + 1))
        if self.verdict:
            chains, accepted = self.verdict
            firsts, stops = chains.first.tolist(), (chains.first + accepted.numpy() + 1).tolist()
        drawn = (logprobs for run in self.draw_logprobs for logprobs in run.result())
        by_row = dict(zip(self.logprob_rows, drawn, strict=True))
        return StepOutput(
            token_ids=[tokens[first:stop] for first, stop in zip(firsts, stops, strict=True)],
            logprobs={
                draw: [by_row[row] for row in range(first, stops[draw])]
                for draw, first in enumerate(firsts)
                if first in by_row
            },
            prompt_logprobs=[logprobs for run in self.prompt_logprobs for logprobs in run.result()],
            failures=self.failures,
        )


@dataclass(frozen=True, slots=True)
class PendingVectors:
    vectors: Tensor  # float32 [draws, size], on the host, and valid once `finished` has fired
    finished: torch.cuda.Event | None

    def result(self) -> StepOutput:
        if self.finished is not None:
            self.finished.synchronize()
        vectors = self.vectors.numpy()
        overflowed = np.flatnonzero(~np.isfinite(vectors).all(axis=1)).tolist()
        return StepOutput(
            token_ids=[[] for _ in vectors],
            failures=dict.fromkeys(overflowed, "the model overflowed on it; serve it in a wider --dtype"),
            vectors={draw: vector.tobytes() for draw, vector in enumerate(vectors)},
        )


def to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)
