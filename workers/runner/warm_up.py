"""The steps that a runner takes before it serves, so that kernels compile and memory reaches its peak."""

from collections.abc import Iterator

import numpy as np

from cluster.requests import Sampling
from workers.runner.batch import ForwardBatch
from workers.runner.options import RunnerOptions


def warm_up_steps(
    options: RunnerOptions, vocab_size: int, sequences: int, tokens: int
) -> Iterator[tuple[ForwardBatch, Sampling]]:
    """A prefill step, a mixed step and a decode step of this size, each with another kind of sampling."""
    tokens, longest = max(tokens, sequences), options.max_model_len
    even = [min(longest, (tokens + index) // sequences) for index in range(sequences)]
    mixed = [1] * (sequences - 1) + [min(longest, tokens - sequences + 1)]
    # A top-k of the whole vocabulary needs a sort, which takes the most memory.
    yield _dummy_batch(even, options), Sampling(temperature=1, top_k=vocab_size, top_p=0.9)
    yield _dummy_batch(mixed, options), Sampling(temperature=1, top_k=50, top_p=0.9)
    yield _dummy_batch([1] * sequences, options), Sampling()


def _dummy_batch(lengths: list[int], options: RunnerOptions) -> ForwardBatch:
    """New sequences of these lengths, whose every page is page 0."""
    positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
    starts = np.cumsum([0, *lengths], dtype=np.int32)
    return ForwardBatch(
        token_ids=np.zeros_like(positions),
        positions=positions,
        slots=positions % options.page_size,
        query_starts=starts,
        context_lens=np.array(lengths, np.int32),
        page_table=np.zeros((len(lengths), options.pages_for(max(lengths))), np.int32),
        sample_rows=starts[1:] - 1,
    )
