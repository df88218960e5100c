"""Decode steps as CUDA graphs, one for each bucket of batch sizes.

A graph fixes every address and shape. So a batch is padded to its bucket and copied into buffers that
never move, and the graph leaves its result in another. Without CUDA the same function runs on the same
buffers uncaptured, which is how this path is tested on a CPU.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cluster.model.memory import graph_buckets
from cluster.model.spec import ModelSpec
from workers.kernels.interface import AttentionMetadata
from workers.kernels.upload import aligned
from workers.runner.batch import ForwardBatch, Ints
from workers.runner.inputs import StepInputs, upload_batch
from workers.runner.options import RunnerOptions
from workers.sampling.sampler import NO_DRAWS, Floats, table_width

Decode = Callable[[Tensor, AttentionMetadata], Tensor]


class DecodeGraphs:
    """Every rank of a group builds and runs these in step, because the graphs hold its all-reduces."""

    def __init__(
        self,
        decode: Decode,
        spec: ModelSpec,
        options: RunnerOptions,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._decode, self._device = decode, device
        self._buckets = graph_buckets(options.max_batch_size)
        rows, max_pages = options.max_batch_size, aligned(options.pages_for(options.max_model_len))
        capacity = 7 * aligned(rows + 1) + rows * (max_pages + table_width(spec.vocab_size))
        self._buffer = torch.zeros(capacity, dtype=torch.int32, device=self._device)
        self._page_table = torch.zeros(rows, max_pages, dtype=torch.int32, device=self._device)
        self._hidden = torch.zeros(rows, spec.hidden_size, dtype=dtype, device=self._device)
        self._replays: dict[int, Callable[[], None]] = {}
        if self._device.type == "cuda":
            self._capture_all()
        else:
            self._replays = {bucket: self._bind(bucket) for bucket in self._buckets}

    def accepts(self, batch: ForwardBatch) -> bool:
        (sequences, pages), (most_sequences, most_pages) = batch.page_table.shape, self._page_table.shape
        fits = len(batch.token_ids) == sequences <= most_sequences and pages <= most_pages
        return fits and not len(batch.logprob_rows)

    def run(self, batch: ForwardBatch, draw_table: Floats) -> tuple[StepInputs, Tensor]:
        """The inputs and hidden states, both valid until the next run."""
        bucket = self._buckets[bisect_left(self._buckets, len(batch.token_ids))]
        inputs = upload_batch(_padded(batch, bucket), draw_table, self._device, self._buffer)
        # Only the columns in use cross the bus. What lies beyond a context's end is never read.
        table = inputs.metadata.page_table
        self._page_table[:bucket, : table.shape[1]] = table
        self._replays[bucket]()
        return inputs, self._hidden

    def _bind(self, bucket: int) -> Callable[[], None]:
        """Returns a bucket's step on the static buffers, and fills those with padding."""
        none = np.zeros(0, np.int32)
        empty = ForwardBatch(none, none, none, none, none, np.zeros((0, 1), np.int32), none)
        inputs = upload_batch(_padded(empty, bucket), NO_DRAWS.table, self._device, self._buffer)
        metadata = replace(inputs.metadata, page_table=self._page_table[:bucket])
        return partial(self._step, inputs.token_ids, metadata)

    def _step(self, token_ids: Tensor, metadata: AttentionMetadata) -> None:
        self._hidden[: len(token_ids)] = self._decode(token_ids, metadata)

    def _capture_all(self) -> None:
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)
        for bucket in reversed(self._buckets):  # Largest first: the others fit in the memory that it frees.
            step = self._bind(bucket)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # Compiling kernels, cuBLAS's workspace and NCCL's connections cannot be captured.
            graph = torch.cuda.CUDAGraph()
            # thread_local: NCCL's watchdog thread goes on polling events meanwhile.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                step()
            graph.replay()  # The first launch uploads the graph.
            self._replays[bucket] = graph.replay


def _padded(batch: ForwardBatch, size: int) -> ForwardBatch:
    def extend(array: Ints, value: int) -> Ints:
        extended = np.full((size, *array.shape[1:]), value, np.int32)
        extended[: len(array)] = array
        return extended

    return ForwardBatch(
        token_ids=extend(batch.token_ids, 0),
        positions=extend(batch.positions, 0),
        slots=extend(batch.slots, -1),
        query_starts=np.arange(size + 1, dtype=np.int32),
        context_lens=extend(batch.context_lens, 0),
        page_table=extend(batch.page_table, 0),
        sample_rows=batch.sample_rows,
    )
