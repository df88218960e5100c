"""Carrying out steerers' edits on the device. Only the touched ids and one bit a token cross the bus."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cluster.errors import InvalidRequest
from workers.runner.batch import Draw
from workers.runner.inputs import upload
from workers.sampling.penalties import EXTREME
from workers.sampling.processors import LogitsUpdate


def updates_for(draws: Sequence[Draw]) -> tuple[dict[int, LogitsUpdate], dict[int, str]]:
    """By draw: the edits of those that are steered, and why any steerer failed."""
    edits, failures = {}, {}
    for index, draw in enumerate(draws):
        if draw.processor is not None:
            try:
                edits[index] = draw.processor.edit(draw.tokens)
            except InvalidRequest as error:
                failures[index] = str(error)
    return edits, failures


def steer(edits: dict[int, LogitsUpdate], logits: Tensor, first_row: int) -> Tensor:
    """A run of a step's rows, edited, in float32. Leaves `logits` alone, and never waits for a GPU."""
    own = {row: edits[first_row + row] for row in range(len(logits)) if first_row + row in edits}
    if not own:
        return logits
    steered = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    flat, vocab_size = steered.view(-1), logits.shape[1]
    masks = {row: edit.allowed.view(np.int32) for row, edit in own.items() if edit.allowed is not None}
    arrays = [
        np.concatenate([edit.ids + row * vocab_size for row, edit in own.items()]),
        np.concatenate([edit.terms for edit in own.values()]).view(np.int32),
        np.concatenate([edit.banned + row * vocab_size for row, edit in own.items()]),
        np.array(list(masks), np.int32),
        np.array(list(masks.values()), np.int32),
    ]
    touched, terms, banned, masked_rows, allowed = upload(arrays, logits.device)
    if len(touched):
        bias, factor, toll = terms.view(torch.float32).unbind(1)
        values = flat[touched] + bias
        values = torch.where(values < 0, values * factor, values / factor) - toll
        flat[touched] = values.clamp_(-EXTREME, EXTREME)
    if len(banned):
        flat.index_fill_(0, banned.long(), -math.inf)
    if masks:
        steered[masked_rows] = steered[masked_rows].where(_unpack(allowed)[:, :vocab_size], -math.inf)
    return steered


def _unpack(words: Tensor) -> Tensor:
    """`[M, W]` of int32 to `[M, 32 * W]` of bool, lowest bit first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=words.device)
    return (words.view(torch.uint8)[:, :, None] >> shifts).bitwise_and_(1).view(torch.bool).flatten(1)
