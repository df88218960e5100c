"""One request as a worker sees it."""

from dataclasses import dataclass, field

from cluster.requests import Sampling
from protos.worker_pb2 import Destination


@dataclass(eq=False, slots=True)
class Sequence:
    """There is no phase, only counts: `computed` chases `known`, and `sent` chases `computed`."""

    ticket: int
    tokens: list[int]
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    awaits_kv: bool = False  # the prompt is computed elsewhere
    destination: Destination | None = None  # the answer is generated there

    prompt_len: int = field(init=False)
    last_step_len: int = field(init=False)  # it takes part in steps until it knows this many tokens
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # tokens whose KV is in its pages, or will be once the planned steps have run
    pending: int = 0  # tokens that planned steps will sample
    pending_row: int = 0  # which of its step's samples the latest of those is
    sent: int = 0
    received: int = 0  # in heads times tokens, since each rank gets its heads separately
    arrived_at: float = 0.0
    arrived_at_step: float = 0
    lease_ends_at: float = 0.0
    finished: bool = False  # nobody wants more tokens, though a static batch may keep it stepping

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        self.last_step_len = self.prompt_len + (1 if self.destination else self.max_tokens)

    @property
    def known(self) -> int:
        return len(self.tokens) + self.pending

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) + self.pending - self.computed

    def ends_with(self, token: int) -> bool:
        """Whether `token`, just appended, is the answer's last."""
        return token in self.stop_ids or len(self.tokens) >= self.prompt_len + self.max_tokens
