"""The steps that a runner takes before it serves.

On a GPU, the first use of a kernel compiles or loads it, which stalls every stream and may wait for the whole
device. So these steps use every operator that serving does, and the largest take memory to its peak.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from cluster.model.memory import MAX_GRAPH_TOKENS, SAMPLER_ROWS, graph_buckets, token_buckets
from cluster.requests import Sampling
from protos.worker_pb2 import LogitsProcessingSpec, Submit
from workers.runner.batch import NO_INTS, ForwardBatch
from workers.runner.options import RunnerOptions
from workers.sampling.draw import Draw
from workers.sampling.processors import LogitsProcessor

Steps = Iterator[tuple[ForwardBatch, list[Draw]]]

TOP_LOGPROBS = 20  # the most that a request may ask for
_GREEDY = Draw(Sampling(), 0)
_PROCESSED = Submit(
    token_ids=[0, 0],
    answer_start=1,
    stop_ids=[1],
    logits_processing=LogitsProcessingSpec(
        presence_penalty=1, frequency_penalty=1, repetition_penalty=2, logit_bias={0: 1}, min_tokens=2
    ),
)


def every_path(options: RunnerOptions, vocab_size: int, sequences: int, tokens: int) -> Steps:
    """Prefill, mixed and decode steps of this size, which between them sample in every way."""

    def draws(sampling: Sampling, top_logprobs: int) -> list[Draw]:
        own = [
            Draw(sampling, 2, top_logprobs, _Masked(vocab_size, allowed=vocab_size), _PROCESSED.token_ids)
            for _ in range(sequences)
        ]
        return [*own[:-1], _GREEDY] if sequences > 1 else own

    tokens = max(tokens, sequences)
    prefill = _dummy_batch(options, _even(tokens, sequences))
    rows = np.arange(min(len(prefill.token_ids), SAMPLER_ROWS + 1), dtype=np.int32)
    prefill = replace(
        prefill,
        logprob_rows=rows,
        logprob_targets=np.zeros_like(rows),
        logprob_widths=np.full_like(rows, TOP_LOGPROBS),
    )
    yield prefill, draws(Sampling(temperature=1, top_k=50, top_p=0.9, min_p=0.01), TOP_LOGPROBS)
    mixed = _dummy_batch(options, [1] * (sequences - 1) + [tokens - sequences + 1])
    yield mixed, draws(Sampling(temperature=1, min_p=0.01), 1)
    decode = _dummy_batch(options, [1] * sequences)
    yield replace(decode, token_ids=decode.token_ids - 1), [_GREEDY] * sequences  # It reads the last samples.
    chunk = _dummy_batch(options, [min(2, tokens)])
    yield replace(chunk, sample_rows=NO_INTS, successors=chunk.token_ids[:1]), []


def prompts(options: RunnerOptions, tokens: int) -> Steps:
    """Steps of this size: of the longest prompts, of the most, and with one of a single token."""
    most = min(options.max_batch_size, tokens)
    fewest = min(-(-tokens // options.max_model_len), most)
    for lengths in (_even(tokens, fewest), _even(tokens, most), [1, 2][: min(most, tokens - 1)] or [1]):
        yield _dummy_batch(options, lengths), [_GREEDY] * len(lengths)


def with_proposals(options: RunnerOptions, vocab_size: int) -> Steps:
    """Steps that verify, with a logits processor and without, and steps that go on from their verdicts."""
    if (rows := min(3, options.max_batch_size, options.max_model_len)) < 2:
        return
    decode = _dummy_batch(options, [1] * rows)
    chain = replace(decode, proposed=np.array([rows - 1], np.int32), earlier_draws=decode.token_ids[:1])
    yield chain, [Draw(Sampling(), 2, 1, _Masked(vocab_size, allowed=1), _PROCESSED.token_ids)]
    yield replace(chain, token_ids=chain.token_ids - (chain.sample_rows == 0)), [Draw(Sampling(1), 0)]
    if rows > 2:  # torch scans several rows with another kernel than one.
        yield (
            replace(decode, proposed=np.array([1, 0], np.int32), earlier_draws=decode.token_ids[:2]),
            [_GREEDY] * 2,
        )
    mixed = _dummy_batch(options, [1, min(2, options.max_step_tokens - 1)])
    yield replace(mixed, token_ids=mixed.token_ids - (np.arange(len(mixed.slots)) == 0)), [_GREEDY] * 2


def every_size(options: RunnerOptions) -> Steps:
    """A step for each bucket, because cuBLAS and torch choose their kernels by a step's size."""
    for size in graph_buckets(options.max_batch_size):
        yield _dummy_batch(options, [1] * size), [_GREEDY] * size
    for size in token_buckets(min(options.max_step_tokens, MAX_GRAPH_TOKENS)):
        sequences = min(-(-size // options.max_model_len), options.max_batch_size)
        yield _dummy_batch(options, _even(size, sequences)), [_GREEDY] * sequences


class _Masked(LogitsProcessor):
    """Has every kind of processing. Its mask stands in for a grammar's, which would need a tokenizer."""

    def __init__(self, vocab_size: int, allowed: int) -> None:
        self._mask = np.packbits(np.arange(-(-vocab_size // 32) * 32) < allowed, bitorder="little")
        super().__init__(_PROCESSED, None)

    def allowed_after(self, tokens: Sequence[int]) -> NDArray[np.uint8]:
        return self._mask


def _even(tokens: int, sequences: int) -> list[int]:
    return [(tokens + index) // sequences for index in range(sequences)]


def _dummy_batch(options: RunnerOptions, lengths: list[int]) -> ForwardBatch:
    """New sequences of these lengths, or of the most allowed, whose every page is page 0."""
    lengths = [min(length, options.max_model_len) for length in lengths]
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
