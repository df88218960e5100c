"""Running batches through one model: in a graph if there is one for the batch, and otherwise as recorded."""

from collections.abc import Callable
from copy import deepcopy

import torch
from torch import Tensor

from workers.kernels.interface import Kernels
from workers.kv_cache.tensors import KvCache
from workers.models.interface import Model
from workers.runner.batch import ForwardBatch
from workers.runner.graphs import StepGraphs
from workers.runner.inputs import shift_tokens, upload_batch
from workers.runner.options import RunnerOptions
from workers.speculation.verification import LateInputs


class ForwardPass:
    """A recording and a graph hold the cache's addresses, so a new cache needs a new one of these.

    `resolve` replaces negative token ids.
    """

    def __init__(
        self,
        model: Model,
        cache: KvCache,
        kernels: Kernels,
        options: RunnerOptions,
        resolve: Callable[[Tensor], Tensor],
    ) -> None:
        self.model, self._layers, self._resolve = model, cache.layers, resolve
        self._options, self._sparse_pools = options, len(cache.spec.retentions)
        self._device, layers = cache.device, cache.layers
        self.recorded = kernels.record(lambda ids, metadata, rows: model.forward(ids, metadata, layers, rows))
        self.graphs: StepGraphs | None = None

    def capture(self, dtype: torch.dtype) -> None:
        model, layers, resolve = self.model, self._layers, self._resolve
        self.graphs = StepGraphs(
            lambda ids, metadata: model.forward(resolve(ids), metadata, layers, None),
            self._options,
            self._sparse_pools,
            model.hidden_size,
            dtype,
            self._device,
        )

    def __call__(self, batch: ForwardBatch, late: LateInputs | None = None) -> Tensor:
        """Returns the hidden states of the sample rows and the logprob rows."""
        if self.graphs is not None and (bucket := self.graphs.bucket_for(batch)):
            return self.graphs.run(batch, bucket, late)
        shifts = late.shifts if late else None
        if shifts is not None and self._device.type == "cpu":  # There, an upload shares the batch's memory.
            batch = deepcopy(batch)
        token_ids, metadata, wanted_rows = upload_batch(batch, self._sparse_pools, self._device)
        if shifts is not None:
            shift_tokens(batch, metadata, shifts, self._options.page_size)
        if late:
            token_ids = late.token_ids
        elif batch.token_ids.min() < 0:
            token_ids = self._resolve(token_ids)
        return self.recorded(token_ids, metadata, wanted_rows)
