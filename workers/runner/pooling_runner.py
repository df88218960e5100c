"""The runner of an embedding model or a reranker. Where a language model draws a token, it gives a vector."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cluster.model.pooling import PoolingSpec
from workers.kernels.upload import upload
from workers.runner import warm_up
from workers.runner.batch import ForwardBatch, Step
from workers.runner.model_runner import ModelRunner
from workers.runner.pending import PendingVectors, to_host
from workers.sampling.draw import Draw
from workers.sampling.host import HostSampler
from workers.sampling.sampler import Sampler


class PoolingRunner(ModelRunner):
    def launch(self, batch: ForwardBatch, draws: Sequence[Draw]) -> Step:
        pooling = self.spec.pooling
        assert pooling
        self._claim_device()
        if pooling.modes == ("lasttoken",):
            pooled = self.forward(batch).float()
        elif pooling.modes == ("cls",):
            pooled = self.forward(replace(batch, sample_rows=batch.query_starts[:-1])).float()
        else:
            hidden = self.forward(replace(batch, sample_rows=np.arange(len(batch.slots), dtype=np.int32)))
            starts, positions = upload([batch.query_starts, batch.positions], self.device)
            pooled = torch.cat([pool(mode, hidden.float(), starts, positions) for mode in pooling.modes], 1)
        return PendingVectors(to_host(self._finish(pooling, pooled)), self._mark_end())

    def _finish(self, pooling: PoolingSpec, pooled: Tensor) -> Tensor:
        if pooling.task == "rerank":
            scores = self.model.logits(pooled)
            return scores.sigmoid() if pooling.sigmoid else scores
        return (F.normalize(pooled) if pooling.normalize else pooled)[:, : pooling.dimensions]

    def _build_sampler(self) -> Sampler:
        return HostSampler()  # It is never used, and holds no memory.

    def _warm_up(self, *, every_size: bool) -> None:
        options = self.options
        # A CPU's memory is not measured, so a small step will do.
        tokens = options.max_step_tokens if self.on_gpu else min(8, options.max_step_tokens)
        self.cache.zero_page(0)
        steps = chain(warm_up.prompts(options, tokens), warm_up.every_size(options) if every_size else ())
        for batch, draws in steps:
            self.launch(batch, draws).result()


def pool(mode: str, hidden: Tensor, starts: Tensor, positions: Tensor) -> Tensor:
    """`[T, hidden] -> [S, hidden]`. Each sequence is summed in order, so its neighbours change nothing."""
    if mode in ("cls", "lasttoken"):
        return hidden[starts[:-1] if mode == "cls" else starts[1:] - 1]
    rows, lengths = torch.arange(len(hidden), dtype=torch.int32, device=hidden.device), starts.diff()[:, None]
    if mode == "max":
        return F.embedding_bag(rows, hidden, starts[:-1], mode="max")
    weights = (positions + 1).float() if mode == "weightedmean" else None
    sums = F.embedding_bag(rows, hidden, starts[:-1], mode="sum", per_sample_weights=weights)
    if mode == "weightedmean":
        return sums / (lengths * (lengths + 1.0) / 2)
    return sums / (lengths if mode == "mean" else lengths.sqrt())
