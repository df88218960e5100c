"""A forward batch on the device."""

from dataclasses import replace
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


def upload_batch(
    batch: ForwardBatch, sparse_pools: int, device: torch.device, into: Tensor | None = None
) -> StepInputs:
    wanted = batch.sample_rows
    if len(batch.logprob_rows):
        wanted = np.concatenate([wanted, batch.logprob_rows])
    sparse_slots, sparse_tables = [*batch.sparse_slots[:sparse_pools]], [*batch.sparse_tables[:sparse_pools]]
    if sparse_pools and not sparse_slots:
        sparse_slots = [np.minimum(batch.slots, 0)] * sparse_pools
        sparse_tables = [np.zeros_like(batch.page_table)] * sparse_pools
    # A graph reads all but the tables and rows in place, so they come before those, whose size varies.
    fixed = [batch.token_ids, batch.positions, batch.query_starts, batch.context_lens, batch.slots]
    types = [batch.token_types] if len(batch.token_types) else []
    token_ids, positions, starts, context_lens, *paging, rows = upload(
        [*fixed, *sparse_slots, batch.page_table, *sparse_tables, *types, wanted], device, into
    )
    token_types = paging.pop() if types else None
    slots, tables = paging[: 1 + sparse_pools], paging[1 + sparse_pools :]
    decode_count, longest = len(batch.context_lens), 1
    if len(batch.token_ids) != decode_count:
        query_lens = np.diff(batch.query_starts)
        decode_count, longest = int((query_lens > 1).argmax()), int(query_lens.max())
    metadata = AttentionMetadata(
        positions, slots[0], starts, context_lens, tables[0], decode_count, longest, token_types=token_types
    )
    if sparse_pools:
        pools = zip(slots[1:], tables[1:], strict=True)
        metadata = replace(metadata, sparse=tuple(replace(metadata, slots=s, page_table=t) for s, t in pools))
    return StepInputs(token_ids, metadata, rows)


def shift_tokens(batch: ForwardBatch, metadata: AttentionMetadata, shifts: Tensor, page_size: int) -> None:
    """Moves the uploaded tokens of `batch` to later positions, in place. Only decodes ever move."""
    decodes = int((np.diff(batch.query_starts) == 1).sum())
    positions = metadata.positions[:decodes].add_(shifts[:decodes])
    metadata.context_lens[:decodes].add_(shifts[:decodes])
    pages, offsets = (positions // page_size).long().unsqueeze(1), positions % page_size
    for pool in (metadata, *metadata.sparse):
        pool.slots[:decodes] = pool.page_table[:decodes].gather(1, pages)[:, 0] * page_size + offsets
