"""The sampler of a GPU. The host describes each draw in a few numbers, and Triton kernels do the rest.

Penalty counts stay on the device, where the kernel that draws a token also counts it. A penalised sequence's
next draw can therefore be launched before the host has heard of that token. The counts are only a cache:
a sequence that is new here, or lost its slot while it was preempted, is counted again from its tokens.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cluster.errors import InvalidRequest
from workers.kernels.cuda.sampling import Row, SamplingKernels
from workers.kernels.race import sharpness_of
from workers.sampling.draw import Draw
from workers.sampling.penalties import Penalties


class FusedSampler:
    """See `Sampler`. It never waits for the device. `capacity` is the most draws in a step."""

    def __init__(self, capacity: int, vocab_size: int, device: torch.device) -> None:
        self._kernels = SamplingKernels(capacity, vocab_size, device)
        self._slots = CountSlots(capacity)

    def sample(
        self, logits: Tensor, draws: Sequence[Draw], out: Tensor, shifts: Tensor | None = None
    ) -> dict[int, str]:
        failures: dict[int, str] = {}
        rows, biases, masks, tokens = [], _Packed(), _Packed(), _Packed()
        self._slots.keep([draw.processor.penalties for draw in draws if draw.processor])
        for index, draw in enumerate(draws):
            how, position, processor = draw.sampling, draw.position, draw.processor
            top_k = how.top_k if how.top_k < logits.shape[1] else 0
            min_score = math.log(how.min_p) if how.min_p else -math.inf
            row = Row(
                sharpness_of(how), top_k, how.top_p, min_score, *divmod(how.seed, 2**32)[::-1], position
            )
            if processor:
                if len(pairs := processor.biases_at(position)):
                    row = row._replace(first_bias=biases.add(pairs), bias_count=len(pairs))
                if processor.penalties.active:
                    row = self._with_penalties(row, processor.penalties, draw.tokens, tokens)
                try:
                    if (allowed := processor.allowed_after(draw.tokens)) is not None:
                        row = row._replace(mask=masks.add(allowed.view(np.int32)[None]))
                except InvalidRequest as error:
                    failures[index] = str(error)
            rows.append(row)
        self._kernels.draw(
            logits, rows, out, shifts, biases=biases.whole(), masks=masks.whole(), tokens=tokens.whole()
        )
        return failures

    def _with_penalties(self, row: Row, penalties: Penalties, known: Sequence[int], tokens: "_Packed") -> Row:
        slot, counted = self._slots.claim(penalties, row.position)
        if not counted and len(known) < row.position:
            raise ValueError(f"counting {row.position} tokens afresh needs them all, not {len(known)}")
        return row._replace(
            slot=slot,
            presence=penalties.presence,
            frequency=penalties.frequency,
            factor=penalties.factor,
            prompt_len=penalties.prompt_len,
            first_token=-1 if counted else tokens.add(np.array(known[: row.position], np.int32)),
        )


class CountSlots:
    """Which sequence's penalty counts each slot on the device holds. The least recently used is reused."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: OrderedDict[Penalties, tuple[int, int]] = OrderedDict()  # slot, and tokens counted

    def keep(self, owners: list[Penalties]) -> None:
        """Protects a step's sequences from each other's claims, since the host may lack their last tokens."""
        for owner in owners:
            if owner in self._held:
                self._held.move_to_end(owner)

    def claim(self, owner: Penalties, position: int) -> tuple[int, bool]:
        """The slot for a draw, and whether it holds the counts of exactly the tokens before `position`."""
        if owner in self._held:
            slot, counted = self._held[owner]
        elif len(self._held) < self._capacity:
            slot, counted = len(self._held), -1
        else:
            slot, counted = self._held.popitem(last=False)[1][0], -1
        self._held[owner] = slot, position + 1
        return slot, counted == position


class _Packed:
    """Several draws' arrays, end to end."""

    def __init__(self) -> None:
        self._parts: list[NDArray[np.int32]] = []
        self._length = 0

    def add(self, part: NDArray[np.int32]) -> int:
        """Returns where the part begins."""
        self._parts.append(part)
        self._length += len(part)
        return self._length - len(part)

    def whole(self) -> NDArray[np.int32]:
        return np.concatenate(self._parts) if self._parts else np.zeros(0, np.int32)
