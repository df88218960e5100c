"""Packing a step's host arrays into one buffer, so that they reach the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from workers.kernels.interface import AttentionMetadata
from workers.runner.batch import ForwardBatch, Ints
from workers.sampling.sampler import Floats

# Triton compiles a kernel anew for each alignment of its pointers and strides; this keeps them to one.
ALIGNMENT = 16


@dataclass(frozen=True, slots=True)
class StepInputs:
    """A `ForwardBatch` on the device."""

    token_ids: Tensor
    metadata: AttentionMetadata
    wanted_rows: Tensor  # the sample rows, then the score rows
    draw_table: Tensor  # float32; see `sampler.DrawPlan`


def aligned(count: int) -> int:
    return -(-count // ALIGNMENT) * ALIGNMENT


def upload(arrays: Sequence[Ints], device: torch.device, into: Tensor | None = None) -> list[Tensor]:
    """The arrays as views of one device buffer: a new one, or the start of `into`. Does not block.

    An array's place depends only on the sizes of those before it.
    """
    ends = list(accumulate(aligned(array.size) for array in arrays))
    starts = [0, *ends[:-1]]
    # torch keeps pinned memory from reuse until the copy out of it has ended, however many steps are queued.
    host = torch.empty(ends[-1], dtype=torch.int32, pin_memory=device.type == "cuda")
    flat = host.numpy()
    for start, array in zip(starts, arrays, strict=True):
        flat[start : start + array.size] = array.ravel()
    if into is None:
        buffer = host.to(device, non_blocking=True)
    else:
        buffer = into[: len(host)].copy_(host, non_blocking=True)
    return [
        buffer[start : start + array.size].view(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]


def upload_batch(
    batch: ForwardBatch, draw_table: Floats, device: torch.device, into: Tensor | None = None
) -> StepInputs:
    sequences, pages = batch.page_table.shape
    page_table = np.zeros((sequences, aligned(pages)), np.int32)
    page_table[:, :pages] = batch.page_table
    # A graph reads the first five in place, so they come before those whose size varies within a bucket.
    arrays = [batch.token_ids, batch.positions, batch.slots, batch.query_starts, batch.context_lens]
    arrays += [page_table, np.concatenate([batch.sample_rows, batch.logprob_rows]), draw_table.view(np.int32)]
    token_ids, positions, slots, starts, context_lens, table, rows, draws = upload(arrays, device, into)
    query_lens = batch.query_starts[1:] - batch.query_starts[:-1]
    longest = int(query_lens.max())
    decode_count = sequences if longest == 1 else int((query_lens > 1).argmax())
    metadata = AttentionMetadata(positions, slots, starts, context_lens, table, decode_count, longest)
    return StepInputs(token_ids, metadata, rows, draws.view(torch.float32))
