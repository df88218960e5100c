"""Drives a runner with no scheduler: sequence i owns the i-th run of pages."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from cluster.config.settings import PAGE_SIZE
from workers.runner.batch import ForwardBatch
from workers.runner.options import RunnerOptions


def runner_options(
    device: torch.device,
    dtype: str,
    *,
    sequences: int,
    length: int,
    step_tokens: int,
    folder: Path = Path(),
    graphs: bool = True,
) -> RunnerOptions:
    """Options for a runner that has room for `sequences` of `length` tokens each."""
    return RunnerOptions(
        folder=folder,
        device=device,
        dtype=dtype,
        page_size=PAGE_SIZE,
        max_model_len=max(length, step_tokens),
        max_batch_size=sequences,
        max_step_tokens=step_tokens,
        kv_tokens=max(sequences * -(-length // PAGE_SIZE) * PAGE_SIZE, step_tokens),
        staging_tokens=0,
        channel_count=0,
        sharers=1,
        graphs=graphs,
    )


def make_batch(chunks: Sequence[tuple[int, Sequence[int]]], length: int) -> ForwardBatch:
    """Builds a step from each sequence's (cached count, new ids). Decodes come first, and all are sampled."""
    pages = -(-length // PAGE_SIZE)
    table = np.arange(len(chunks) * pages, dtype=np.int32).reshape(-1, pages)
    order = sorted(range(len(chunks)), key=lambda index: len(chunks[index][1]) > 1)
    cached, ids = zip(*(chunks[index] for index in order), strict=True)
    counts = [len(new) for new in ids]
    positions = np.concatenate([np.arange(start, start + n) for start, n in zip(cached, counts, strict=True)])
    starts = np.cumsum([0, *counts], dtype=np.int32)
    return ForwardBatch(
        token_ids=np.concatenate(ids, dtype=np.int32),
        positions=positions.astype(np.int32),
        slots=(positions + np.repeat(order, counts) * pages * PAGE_SIZE).astype(np.int32),
        query_starts=starts,
        context_lens=np.add(cached, counts, dtype=np.int32),
        page_table=table[order],
        sample_rows=starts[1:][np.argsort(order)] - 1,
    )


def next_decode(contexts: Sequence[int], length: int) -> ForwardBatch:
    """Builds a decode step whose inputs are the previous step's samples, which are still on the device."""
    return make_batch([(context, [-1 - index]) for index, context in enumerate(contexts)], length)
