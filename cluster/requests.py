"""A tokenised request, as the router hands it to the workers."""

from dataclasses import dataclass, field

# A worker's backlog counts at most this many output tokens of a request, since later ones delay nobody soon.
MAX_COUNTED_OUTPUT_TOKENS = 256


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose a token. Each draw is a function of (seed, position) alone."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit; at most the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # unsigned, 64 bits


@dataclass(frozen=True, slots=True)
class LogitsProcessing:
    """Settings of the logits processors. Their state follows from the tokens, so a retry rebuilds it."""

    presence_penalty: float = 0.0  # counts the answer's tokens only
    frequency_penalty: float = 0.0  # counts the answer's tokens only
    repetition_penalty: float = 1.0  # counts the prompt's tokens too
    logit_bias: dict[int, float] = field(default_factory=dict)
    min_tokens: int = 0  # no stop id is drawn while the answer is shorter
    grammar: str = ""  # in llguidance's format; once it is complete, only a stop id may follow


@dataclass(frozen=True, slots=True)
class TokenRequest:
    prompt_ids: list[int]
    max_tokens: int  # An embedding model's or a reranker's vector counts as one.
    stop_ids: frozenset[int] = frozenset()  # end-of-sequence ids included, unless they are ignored
    sampling: Sampling = Sampling()
    logits_processing: LogitsProcessing | None = None
    top_logprobs: int | None = None  # return each new token's logprob, with this many alternatives
    prompt_top_logprobs: int | None = None  # the same for the prompt's tokens, from the second on
    cache_salt: str = ""  # only requests with the same salt share cached pages
    background: bool = False  # the lower priority class, which yields to all other requests
    priority: int = 0  # among the waiting requests of one API key, the lowest goes to a worker first
    deadline_s: float | None = None  # counted from acceptance; replaces --worker-wait
    second_text_start: int = 0  # in a reranker's pair, where the tokens of type 1 begin; 0 if none do
    is_follow_up: bool = False  # a later input of a call that the queue has accepted, so it is not refused
    generation: str = ""  # whose tokenizer made the ids, and so whose workers must serve them
