"""A request once it is tokens: what the router hands to the workers."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose a token. Each draw is a function of (seed, position) alone."""

    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is no limit; at most the vocabulary's size
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0  # unsigned, 64 bits


@dataclass(frozen=True, slots=True)
class TokenRequest:
    prompt_ids: list[int]
    max_tokens: int
    stop_ids: frozenset[int] = frozenset()  # end-of-sequence ids included, unless they are ignored
    sampling: Sampling = Sampling()
