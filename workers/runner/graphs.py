"""Steps as CUDA graphs: one for each bucket of batch sizes, and one for each bucket of mixed steps' tokens.

A graph fixes every address and shape. So a batch is padded to its bucket and copied into buffers that
never move, and the graph leaves its result in another. Without CUDA the same function runs on the same
buffers uncaptured, which is how this path is tested on a CPU.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cluster.model.memory import graph_buckets, token_buckets
from workers.kernels.interface import AttentionMetadata
from workers.kernels.upload import aligned
from workers.runner.batch import NO_INTS, ForwardBatch, Ints
from workers.runner.inputs import StepInputs, shift_tokens, upload_batch
from workers.runner.options import RunnerOptions
from workers.speculation.verification import LateInputs

# (token ids, metadata) -> the hidden states of all tokens
Step = Callable[[Tensor, AttentionMetadata], Tensor]

_EMPTY = ForwardBatch(
    NO_INTS, NO_INTS, NO_INTS, np.zeros(1, np.int32), NO_INTS, np.zeros((0, 1), np.int32), NO_INTS
)


class Bucket(NamedTuple):
    tokens: int
    sequences: int
    mixed: bool  # Its sequences may bring any number of tokens, and the last of them is always padding.


class StepGraphs:
    """Every rank of a group builds and runs these in step, because the graphs hold its all-reduces."""

    def __init__(
        self,
        step: Step,
        options: RunnerOptions,
        sparse_pools: int,
        hidden_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._step, self._sparse_pools, self._device = step, sparse_pools, device
        self._page_size, batch_size = options.page_size, options.max_batch_size
        self._decode = [Bucket(size, size, False) for size in graph_buckets(batch_size)]
        self._mixed = [
            Bucket(size, min(size, batch_size) + 1, True)
            for size in token_buckets(options.limits.graph_tokens)
        ]
        buckets = sorted(self._decode + self._mixed, reverse=True)
        tokens, pages = buckets[0].tokens, options.pages_for(options.max_model_len)
        # No array but the page table is longer than a row for each token and each sequence.
        capacity = 6 * aligned(tokens + batch_size + 2) + aligned(batch_size * pages)
        self._buffer = torch.zeros((1 + sparse_pools) * capacity, dtype=torch.int32, device=device)
        self._page_tables = [
            torch.zeros(batch_size + 1, pages, dtype=torch.int32, device=device)
            for _ in range(1 + sparse_pools)
        ]
        self._hidden = torch.zeros(tokens, hidden_size, dtype=dtype, device=device)
        self._replays = (
            self._capture(buckets) if device.type == "cuda" else {each: self._bind(each) for each in buckets}
        )

    def bucket_for(self, batch: ForwardBatch) -> Bucket | None:
        tokens, (sequences, pages) = len(batch.token_ids), batch.page_table.shape
        if sequences > self._decode[-1].sequences or pages > self._page_tables[0].shape[1]:
            return None
        buckets = self._decode if tokens == sequences else self._mixed
        return next((bucket for bucket in buckets if bucket.tokens >= tokens), None)

    def run(self, batch: ForwardBatch, bucket: Bucket, late: LateInputs | None) -> Tensor:
        """Returns the hidden states of the sample rows and the logprob rows."""
        token_ids, metadata, wanted_rows = self._upload(batch, bucket)
        if late:
            token_ids[: len(late.token_ids)] = late.token_ids
            if late.shifts is not None:
                shift_tokens(batch, metadata, late.shifts, self._page_size)
        # Only the rows and columns in use cross the bus. What lies beyond a context's end is never read.
        sequences, pages = batch.page_table.shape
        for table, pool in zip(self._page_tables, (metadata, *metadata.sparse), strict=True):
            table[:sequences, :pages] = pool.page_table
        self._replays[bucket]()
        return self._hidden.index_select(0, wanted_rows)

    def _upload(self, batch: ForwardBatch, bucket: Bucket) -> StepInputs:
        return upload_batch(_padded(batch, bucket), self._sparse_pools, self._device, self._buffer)

    def _bind(self, bucket: Bucket) -> Callable[[], object]:
        """Returns a bucket's step on the static buffers, and fills those with padding."""
        token_ids, metadata, _ = self._upload(_EMPTY, bucket)
        full, *sparse = (
            replace(
                pool,
                page_table=table[: bucket.sequences],
                decode_count=None if bucket.mixed else bucket.sequences,
                max_query_len=bucket.tokens if bucket.mixed else 1,
            )
            for table, pool in zip(self._page_tables, (metadata, *metadata.sparse), strict=True)
        )
        metadata = replace(full, sparse=tuple(sparse))
        step, hidden = self._step, self._hidden[: bucket.tokens]
        return lambda: hidden.copy_(step(token_ids, metadata))

    def _capture(self, buckets: list[Bucket]) -> dict[Bucket, Callable[[], object]]:
        """The largest bucket must come first, so that the others fit in the memory that it frees."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)
        replays: dict[Bucket, Callable[[], object]] = {}
        for bucket in buckets:
            step = self._bind(bucket)
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                step()  # Compiling kernels, cuBLAS's workspace and NCCL's connections cannot be captured.
            graph = torch.cuda.CUDAGraph()
            # thread_local: NCCL's watchdog thread goes on polling events meanwhile.
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                step()
            graph.replay()  # The first launch uploads the graph.
            replays[bucket] = graph.replay
        return replays


def _padded(batch: ForwardBatch, bucket: Bucket) -> ForwardBatch:
    """Pads as `AttentionMetadata` describes. In a mixed step, one sequence brings all the padding tokens."""

    def extend(array: Ints, size: int, value: int) -> Ints:
        extended = np.full((*array.shape[:-1], size), value, np.int32)
        extended[..., : array.shape[-1]] = array
        return extended

    tokens, sequences, mixed = bucket
    return replace(
        batch,
        token_ids=extend(batch.token_ids, tokens, 0),
        positions=extend(batch.positions, tokens, 0),
        slots=extend(batch.slots, tokens, -1),
        sparse_slots=extend(batch.sparse_slots, tokens, -1) if batch.sparse_slots.size else NO_INTS,
        query_starts=(
            extend(batch.query_starts, sequences + 1, tokens)
            if mixed
            else np.arange(tokens + 1, dtype=np.int32)
        ),
        context_lens=extend(batch.context_lens, sequences, 0),
    )
