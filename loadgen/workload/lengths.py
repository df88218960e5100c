"""Distributions of lengths, in tokens."""

import math
import random
from collections.abc import Callable

from loadgen.errors import LoadError

CHAT_PROMPT_TOKENS = "lognormal:128,0.8,1024"
CHAT_OUTPUT_TOKENS = "lognormal:48,0.7,256"
CHAT_REQUESTS = 48
MAX_TOKENS = 10_000_000
MAX_SIGMA = 10


def distribution(spec: str) -> Callable[[random.Random], int]:
    kind, _, arguments = spec.rpartition(":")
    try:
        numbers = [float(number) for number in arguments.split(",")]
    except ValueError:
        numbers = []
    if all(0 < number <= MAX_TOKENS for number in numbers):
        match kind.strip(), numbers:
            case "", [length] if length.is_integer():
                return lambda _: int(length)
            case "uniform", [low, high] if 1 <= low <= high:
                return lambda draw: draw.randint(int(low), int(high))
            case "lognormal", [median, sigma, cap] if sigma <= MAX_SIGMA:
                return lambda draw: max(1, round(min(cap, draw.lognormvariate(math.log(median), sigma))))
    raise LoadError(
        f"{spec!r} is not a length: write N, uniform:LOW,HIGH or lognormal:MEDIAN,SIGMA,CAP, "
        f"with numbers above 0 and up to {MAX_TOKENS:,}"
    )
