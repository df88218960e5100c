"""A step that has been launched, and on a GPU may still be running."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.runner.batch import StepOutput
from workers.sampling.logprobs import PendingLogprobs


@dataclass(frozen=True, slots=True)
class PendingStep:
    tokens: Tensor  # [draws] on the host, and valid once `finished` has fired
    finished: torch.cuda.Event | None
    logprob_draws: list[int]  # the draws that `draw_logprobs` belong to
    draw_logprobs: list[PendingLogprobs]
    prompt_logprobs: list[PendingLogprobs]
    failures: dict[int, str]

    def result(self) -> StepOutput:
        """Waits for the step. The token of a draw that failed means nothing."""
        if self.finished is not None:
            self.finished.synchronize()
        drawn = [[logprobs] for run in self.draw_logprobs for logprobs in run.result()]
        return StepOutput(
            token_ids=[[token] for token in self.tokens.tolist()],
            logprobs=dict(zip(self.logprob_draws, drawn, strict=True)),
            prompt_logprobs=[logprobs for run in self.prompt_logprobs for logprobs in run.result()],
            failures=self.failures,
        )
