"""The model's own log-probabilities: of chosen tokens, and of the likeliest ones beside them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from protos.worker_pb2 import Logprobs


@dataclass(frozen=True, slots=True)
class PendingLogprobs:
    """The logprobs of a few rows. The tensors are on the host, and valid once their step has finished."""

    logprobs: Tensor  # [n]
    top_ids: Tensor  # [n, the most of `widths`]
    top_logprobs: Tensor  # likewise
    widths: list[int]

    def result(self) -> list[Logprobs]:
        columns = self.logprobs.tolist(), self.top_ids.tolist(), self.top_logprobs.tolist(), self.widths
        return [
            Logprobs(logprob=logprob, top_ids=ids[:width], top_logprobs=values[:width])
            for logprob, ids, values, width in zip(*columns, strict=True)
        ]


def compute_logprobs(logits: Tensor, targets: Tensor, widths: list[int]) -> PendingLogprobs:
    """Each row's logprob of its target, with `widths` alternatives. It never waits for a GPU."""
    logprobs = torch.log_softmax(logits, 1, dtype=torch.float32)
    chosen = logprobs.gather(1, targets.long()[:, None])[:, 0]
    top = logprobs.topk(min(max(widths), logits.shape[1]))
    chosen, ids, values = (part.to("cpu", non_blocking=True) for part in (chosen, top.indices, top.values))
    return PendingLogprobs(chosen, ids, values, widths)
