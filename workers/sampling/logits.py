"""Applying logits processors' updates on the device. Only the touched ids and grammar masks are uploaded."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cluster.errors import InvalidRequest
from workers.kernels.upload import upload
from workers.sampling.draw import Draw
from workers.sampling.penalties import EXTREME
from workers.sampling.processors import LogitsUpdate


def updates_for(draws: Sequence[Draw]) -> tuple[dict[int, LogitsUpdate], dict[int, str]]:
    """By draw: each logits processor's update, and the reasons of the processors that failed."""
    updates, failures = {}, {}
    for index, draw in enumerate(draws):
        if draw.processor is not None:
            try:
                updates[index] = draw.processor.update_after(draw.tokens)
            except InvalidRequest as error:
                failures[index] = str(error)
    return updates, failures


def apply_updates(updates: dict[int, LogitsUpdate], logits: Tensor, first_row: int) -> Tensor:
    """Returns a run of a step's rows with their updates applied. It neither changes `logits` nor waits."""
    own = {row: updates[first_row + row] for row in range(len(logits)) if first_row + row in updates}
    if not own:
        return logits
    processed = logits.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    flat, vocab_size = processed.view(-1), logits.shape[1]
    masks = {row: update.allowed.view(np.int32) for row, update in own.items() if update.allowed is not None}
    arrays = [
        np.concatenate([update.ids + row * vocab_size for row, update in own.items()]),
        np.concatenate([update.terms for update in own.values()]).view(np.int32),
        np.concatenate([update.banned + row * vocab_size for row, update in own.items()]),
        np.array(list(masks), np.int32),
        np.array(list(masks.values()), np.int32),
    ]
    touched, terms, banned, masked_rows, allowed = upload(arrays, logits.device)
    if len(touched):
        bias, factor, penalty = terms.view(torch.float32).unbind(1)
        values = flat[touched] + bias
        values = torch.where(values < 0, values * factor, values / factor) - penalty
        flat[touched] = values.clamp_(-EXTREME, EXTREME)
    if len(banned):
        flat.index_fill_(0, banned.long(), -math.inf)
    if masks:
        processed[masked_rows] = processed[masked_rows].where(_unpack(allowed)[:, :vocab_size], -math.inf)
    return processed


def _unpack(words: Tensor) -> Tensor:
    """`[M, W]` of int32 to `[M, 32 * W]` of bool, lowest bit first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=words.device)
    return (words.view(torch.uint8)[:, :, None] >> shifts).bitwise_and_(1).view(torch.bool).flatten(1)
