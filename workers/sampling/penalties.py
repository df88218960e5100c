"""Presence, frequency and repetition penalties."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workers.kernels.race import EXTREME


@dataclass(frozen=True, slots=True, eq=False)
class Penalties:
    """One sequence's settings. The fused sampler knows the sequence by this object's identity."""

    presence: float
    frequency: float
    factor: float  # divides the logit of a token that has been seen, or multiplies it if it is negative
    prompt_len: int

    @property
    def active(self) -> bool:
        return bool(self.presence or self.frequency or self.factor != 1)


class PenaltyTable:
    """The penalties on the host. Each new token changes one row, so a step does not read the whole answer."""

    def __init__(self, penalties: Penalties, tokens: Sequence[int]) -> None:
        self._penalties, self._length = penalties, penalties.prompt_len
        self._ids = np.unique(np.array(tokens[: self._length] if penalties.factor != 1 else [], np.int32))
        self._rows = {token: row for row, token in enumerate(self._ids.tolist())}
        self._losses = np.zeros(len(self._ids), np.float32)
        self._counts: dict[int, int] = {}

    def penalize(self, logits: NDArray[np.float32], tokens: Sequence[int]) -> None:
        """Changes a row of logits in place. `tokens` may only grow."""
        for token in tokens[self._length :]:
            self._count(token)
        self._length, factor = len(tokens), np.float32(self._penalties.factor)
        ids, losses = self._ids[: len(self._rows)], self._losses[: len(self._rows)]
        seen = logits[ids]
        with np.errstate(over="ignore"):
            penalized = np.where(seen < 0, seen * factor, seen / factor) - losses
        logits[ids] = np.where(seen > -np.inf, penalized.clip(-EXTREME, EXTREME), seen)

    def _count(self, token: int) -> None:
        row = self._rows.setdefault(token, len(self._rows))
        if row == len(self._ids):
            self._ids, self._losses = np.pad(self._ids, (0, row + 1)), np.pad(self._losses, (0, row + 1))
        self._counts[token] = count = self._counts.get(token, 0) + 1
        self._ids[row] = token
        self._losses[row] = self._penalties.presence + self._penalties.frequency * count
