"""A forward batch on the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.kernels.interface import AttentionMetadata
from workers.kernels.upload import upload
from workers.runner.batch import ForwardBatch


class StepInputs(NamedTuple):
    token_ids: Tensor
    metadata: AttentionMetadata
    wanted_rows: Tensor  # the sample rows, then the logprob rows


def upload_batch(batch: ForwardBatch, device: torch.device, into: Tensor | None = None) -> StepInputs:
    wanted = batch.sample_rows
    if len(batch.logprob_rows):
        wanted = np.concatenate([wanted, batch.logprob_rows])
    # A graph reads the first five in place, so they come before those whose size varies within a bucket.
    arrays = [batch.token_ids, batch.positions, batch.slots, batch.query_starts, batch.context_lens]
    token_ids, positions, slots, starts, context_lens, table, rows = upload(
        [*arrays, batch.page_table, wanted], device, into
    )
    decode_count, longest = len(batch.context_lens), 1
    if len(batch.token_ids) != decode_count:
        query_lens = np.diff(batch.query_starts)
        decode_count, longest = int((query_lens > 1).argmax()), int(query_lens.max())
    metadata = AttentionMetadata(positions, slots, starts, context_lens, table, decode_count, longest)
    return StepInputs(token_ids, metadata, rows)
