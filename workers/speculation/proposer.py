"""What a proposer is. It guesses on the host, and says how likely each guess is."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from cluster.requests import Sampling
from workers.sampling.processors import LogitsProcessor

LEAST_ODDS = 0.05  # A proposal that is less likely than this pays on no device.


class Stream(Protocol):
    """What a proposer reads of a decoding sequence. `workers.scheduling.sequence` explains the fields."""

    tokens: list[int]
    prompt_len: int
    sampling: Sampling
    processor: LogitsProcessor | None
    drawn_to: int

    @property
    def unheard(self) -> int: ...


class Proposal(NamedTuple):
    """Tokens that may follow all of a stream's, even those that a running step has yet to give."""

    token_ids: list[int]
    odds: list[float]  # that each is accepted along with all before it


class Proposer(Protocol):
    drafts: bool  # Whether a model on the device fills in the ids, at the cost of a pass for each position.

    def propose(self, streams: Sequence[Stream]) -> list[Proposal]:
        """A proposal for each stream, which may be empty."""

    def observe(self, stream: Stream, proposed: int, accepted: int) -> None:
        """Hears how a step's proposals for a stream fared."""


class Acceptance:
    """A measured share of right guesses. It starts at `prior`, and weighs recent guesses most."""

    PRIOR_WEIGHT = 4.0

    def __init__(self, prior: float, memory: float) -> None:
        self.rate, self._weight, self._memory = prior, self.PRIOR_WEIGHT, memory

    def count(self, right: float, guesses: float = 1) -> None:
        self._weight = min(self._weight, self._memory) + guesses
        self.rate += (right - guesses * self.rate) / self._weight
