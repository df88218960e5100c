"""A forward batch on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workers.kernels.interface import AttentionMetadata
from workers.kernels.upload import aligned, upload
from workers.runner.batch import ForwardBatch
from workers.sampling.sampler import Floats


@dataclass(frozen=True, slots=True)
class StepInputs:
    token_ids: Tensor
    metadata: AttentionMetadata
    wanted_rows: Tensor  # the sample rows, then the logprob rows
    draw_table: Tensor  # float32; see `sampler.DrawPlan`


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
