"""One request as a worker sees it."""

import sys
from array import array
from dataclasses import dataclass, field

from cluster.requests import Sampling
from protos.worker_pb2 import Destination, Submit
from workers.sampling.processors import LogitsProcessor


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    """There is no state field. Progress is three counts: tokens known, tokens computed and tokens sent."""

    attempt_id: int
    tokens: list[int]
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    processor: LogitsProcessor | None = None
    top_logprobs: int | None = None
    prompt_top_logprobs: int = 0
    logprobs_owed: range = range(0)  # positions in the prompt whose logprobs are not yet computed
    salt: bytes = b""
    background: bool = False
    awaits_kv: bool = False  # It waits for a prefill worker to send the prompt's KV.
    loading: bool = False  # The cache tiers are filling its pages, and it sits out the steps meanwhile.
    local_prefill_up_to: int = 0  # It does not wait if at most this many prompt tokens are uncached.
    destination: Destination | None = None  # the decode worker that gets its KV
    second_text_start: int = 0  # See `TokenRequest`.

    prompt_len: int = field(init=False)
    last_step_len: int = field(init=False)  # it takes part in steps until it knows this many tokens
    pages: "array[int]" = field(
        default_factory=lambda: array("i")
    )  # An array copies quickly into a page table.
    keys: list[bytes] = field(default_factory=list)  # of its full pages
    published: int = 0  # pages added to the prefix cache
    cached: int = 0  # prompt tokens taken from it
    computed: int = 0  # tokens whose KV is in its pages, or will be once the planned steps have run
    drawn_to: int = 0  # its length after the last planned draw
    pending_row: int = 0  # that draw's index in its step
    unverified: int = 0  # proposals in the planned steps, which the other counts leave out
    unsent: list[range] = field(
        default_factory=list
    )  # by group of the cache: the positions still to hand off
    received: dict[tuple[int, int], int] = field(default_factory=dict)  # tokens, by a chunk's group and start
    uncached_on_arrival: int = 0
    promised_step: int = sys.maxsize  # If it waits for pages, others may pass it only until then.
    admitted: bool = False  # It has had pages.
    arrived_at: float = 0.0
    arrived_at_step: float = 0
    lease_ends_at: float = 0.0
    finished: bool = False  # Nobody wants more of its tokens.

    def __post_init__(self) -> None:
        self.prompt_len = len(self.tokens)
        self.last_step_len = self.prompt_len + (1 if self.destination else self.max_tokens)

    @classmethod
    def submitted(cls, submit: Submit, vocab_size: int) -> "Sequence":
        how, tokens = submit.sampling, list(submit.token_ids)
        with_logprobs = min(submit.answer_start, len(tokens)) if submit.HasField("prompt_top_logprobs") else 0
        return cls(
            attempt_id=submit.attempt_id,
            tokens=tokens,
            max_tokens=submit.max_tokens,
            stop_ids=frozenset(submit.stop_ids),
            sampling=Sampling(how.temperature, min(how.top_k, vocab_size), how.top_p, how.min_p, how.seed),
            top_logprobs=min(submit.top_logprobs, vocab_size) if submit.HasField("top_logprobs") else None,
            prompt_top_logprobs=min(submit.prompt_top_logprobs, vocab_size),
            logprobs_owed=range(1, with_logprobs),
            salt=submit.cache_salt,
            background=submit.background,
            awaits_kv=submit.awaits_kv,
            local_prefill_up_to=submit.local_prefill_up_to,
            destination=submit.destination if submit.destination.address else None,
            second_text_start=submit.second_text_start,
        )

    @property
    def known(self) -> int:
        """Its length once the planned steps have run, if each gives one token."""
        return max(len(self.tokens), self.drawn_to)

    @property
    def pending(self) -> bool:
        """Whether a planned step has yet to give its last token."""
        return self.drawn_to > len(self.tokens)

    @property
    def unheard(self) -> int:
        """The most tokens that the planned steps may give."""
        return self.pending + self.unverified

    @property
    def uncomputed(self) -> int:
        return self.known - self.computed

    @property
    def skippable(self) -> int:
        """Leading tokens whose logits nobody needs, so that their KV may come from the cache."""
        return (self.logprobs_owed.start if self.logprobs_owed else len(self.tokens)) - 1

    def ends_with(self, token: int) -> bool:
        """Whether `token`, just appended, is the answer's last."""
        return token in self.stop_ids or len(self.tokens) >= self.prompt_len + self.max_tokens
