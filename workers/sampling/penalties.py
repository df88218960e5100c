"""Biases and penalties, as a table with one row for each token that they touch."""

import numpy as np
from numpy.typing import NDArray

from protos.worker_pb2 import LogitsProcessingSpec

# A logit gains the bias, is divided by the factor (multiplied, if it is negative), and loses the penalty.
BIAS, FACTOR, PENALTY = range(3)
UNTOUCHED = np.array([0, 1, 0], np.float32)
EXTREME = 1e30  # Settings and processed logits stay within this, so that float32 gives no inf - inf.


class Penalties:
    """Each new token changes one row of the table, so a step's cost does not grow with the answer."""

    def __init__(self, logits_processing: LogitsProcessingSpec, prompt: NDArray[np.int32]) -> None:
        self._presence, self._frequency = (
            logits_processing.presence_penalty,
            logits_processing.frequency_penalty,
        )
        self._factor = min(max(logits_processing.repetition_penalty, 1 / EXTREME), EXTREME)
        self._counts_tokens = bool(self._presence or self._frequency or self._factor != 1)
        self._counts: dict[int, int] = {}
        self._ids = np.unique(prompt if self._factor != 1 else prompt[:0])
        self._rows = {token: row for row, token in enumerate(self._ids.tolist())}
        self._terms = np.tile(UNTOUCHED, (len(self._ids), 1))
        self._terms[:, FACTOR] = self._factor
        for token, bias in logits_processing.logit_bias.items():
            self._terms_of(token)[BIAS] = min(max(bias, -EXTREME), EXTREME)

    def add(self, token: int) -> None:
        """Counts a token of the answer."""
        if self._counts_tokens:
            self._counts[token] = count = self._counts.get(token, 0) + 1
            self._terms_of(token)[FACTOR:] = self._factor, self._presence + self._frequency * count

    def table(self) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Distinct ids `[n]` and their terms `[n, 3]`, valid until the next `add`."""
        return self._ids[: len(self._rows)], self._terms[: len(self._rows)]

    def _terms_of(self, token: int) -> NDArray[np.float32]:
        row = self._rows.setdefault(token, len(self._rows))
        if row == len(self._ids):
            self._ids = np.concatenate([self._ids, np.zeros(row + 1, np.int32)])
            self._terms = np.concatenate([self._terms, np.tile(UNTOUCHED, (row + 1, 1))])
        self._ids[row] = token
        return self._terms[row]
