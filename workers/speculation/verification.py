"""Verifying proposals. One is accepted if it is the token that the model draws at its position.

A draw depends only on the logits, the seed and the position, so the answer is the same whatever is proposed.
In a step with proposals, each draw has a chain of rows: its sequence's last token, then the proposals. The
verdict stays on the device, where the next step reads it, so that step can be launched before this one ends.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.kernels.upload import upload
from workers.sampling.draw import Draw
from workers.sampling.sampler import Sampler


class Chains(NamedTuple):
    """By draw: its first row, and how many rows of proposals follow that."""

    first: NDArray[np.int32]
    proposed: NDArray[np.int32]

    @classmethod
    def of(cls, proposed: NDArray[np.int32]) -> "Chains":
        return cls((proposed + 1).cumsum(dtype=np.int32) - proposed - 1, proposed)

    def row_draws(self, draws: Sequence[Draw]) -> list[Draw]:
        """A draw for each row. Only a chain's first has its logits processor; see `redraw_processed`."""
        return [
            Draw(draw.sampling, draw.position + ahead, draw.top_logprobs) if ahead else draw
            for draw, proposed in zip(draws, self.proposed.tolist(), strict=False)  # A follower has no draws.
            for ahead in range(proposed + 1)
        ]


class LateInputs(NamedTuple):
    """What the host may not know of a step's tokens when it launches the step."""

    token_ids: Tensor  # [T]
    # [T] How much later each token sits than was planned, because the previous step accepted proposals.
    shifts: Tensor | None = None

    def select(self, rows: Tensor) -> "LateInputs":
        return LateInputs(self.token_ids[rows], None if self.shifts is None else self.shifts[rows])


class Verdict(NamedTuple):
    chains: Chains
    accepted: Tensor  # by draw: how many of its proposals
    last_rows: Tensor  # by draw: the row of its last token


class Verifier:
    """Holds the latest step's verdict. Every rank comes to the same."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.tokens = torch.zeros(capacity, dtype=torch.int32, device=device)  # the last one of each draw
        self.accepted: Tensor | None = None  # by draw, if the step had proposals

    def resolve(self, token_ids: Tensor) -> Tensor:
        """Puts the previous step's tokens in the place of negative ids."""
        earlier = self.tokens.index_select(0, (-1 - token_ids).clamp_(min=0))
        return torch.where(token_ids < 0, earlier, token_ids)

    def begin(self, token_ids: NDArray[np.int32], chains: Chains | None) -> LateInputs:
        """Applies the previous step's verdict to a new step."""
        accepted, self.accepted = self.accepted, None
        if accepted is None or token_ids.min() >= 0:
            return LateInputs(self.resolve(*upload([token_ids], self.tokens.device)))
        heads = np.repeat(token_ids[chains.first], chains.proposed + 1) if chains else token_ids
        ids, earlier, waits = upload(
            [token_ids, (-1 - heads).clip(min=0), (heads < 0).astype(np.int32)], self.tokens.device
        )
        return LateInputs(self.resolve(ids), accepted[earlier] * waits)

    def accept(self, chains: Chains, token_ids: Tensor, drawn: Tensor) -> Verdict:
        """Takes each row's input and the token drawn after it."""
        ahead, proposed = np.arange(chains.proposed.max(), dtype=np.int32), chains.proposed[:, None]
        exists = (ahead < proposed).astype(np.int32)
        first, rows, inside = upload(
            [chains.first, (chains.first[:, None] + ahead) * exists, exists], drawn.device
        )
        agrees = (drawn[rows] == token_ids[rows + 1]) * inside
        self.accepted = agrees.cumprod(1).sum(1, dtype=torch.int32)
        last = first + self.accepted
        self.tokens[: len(last)] = drawn[last]
        return Verdict(chains, self.accepted, last)


def redraw_processed(
    sampler: Sampler,
    logits: Tensor,
    draws: Sequence[Draw],
    chains: Chains,
    token_ids: Tensor,
    drawn: Tensor,
    row_failures: dict[int, str],
) -> dict[int, str]:
    """Draws the later rows of chains that have a logits processor. Returns all failures, by draw.

    It goes one position at a time, and waits for the device at each. A processor therefore sees only tokens
    that were accepted, and never has to take one back.
    """
    first, proposed = chains.first.tolist(), chains.proposed.tolist()
    live = [index for index, draw in enumerate(draws) if draw.processor and proposed[index]]
    inputs = token_ids.tolist() if live else []
    failures = {first.index(row): reason for row, reason in row_failures.items()}
    for ahead in range(1, max(proposed) + 1):
        tokens = drawn.tolist() if live else []
        live = [
            index
            for index in live
            if ahead <= proposed[index] and tokens[first[index] + ahead - 1] == inputs[first[index] + ahead]
        ]
        if not live:
            break
        wave = [
            draws[index]._replace(
                position=draws[index].position + ahead,
                tokens=[*draws[index].tokens, *inputs[first[index] + 1 : first[index] + ahead + 1]],
            )
            for index in live
        ]
        [rows], out = upload([chains.first[live] + ahead], drawn.device), drawn.new_zeros(len(live))
        failures = {live[at]: why for at, why in sampler.sample(logits[rows], wave, out).items()} | failures
        drawn[rows] = out
    return failures
