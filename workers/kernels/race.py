"""What every sampler must share, so that a seed gives the same tokens on any device.

A draw is an exponential race: the largest `weight / Exp(1)` wins. It is run between blocks of the
vocabulary and then inside the winning block, which needs only 2 * sqrt(vocabulary) random numbers. Unlike a
walk along cumulative sums, a race is almost never changed by the rounding that differs from one batch to
the next. The numbers are a hash of (seed, position), so no generator holds state.
"""

import math

import numpy as np
from numpy.typing import NDArray

from cluster.requests import Sampling

EXTREME = 1e30  # Settings and processed logits stay within this, so that float32 gives no NaN.
LEAST_SCORE = -60.0  # A score this low is never drawn, and its weight is not a slow subnormal float.
MASS_UNIT = 2.0**40  # Weights are summed as integers, which gives one answer in any order.


def sharpness_of(sampling: Sampling) -> float:
    """1 / temperature, or 0 if the draw is greedy."""
    if sampling.temperature == 0 or sampling.top_k == 1:
        return 0.0
    return 1 / min(max(sampling.temperature, 1 / EXTREME), EXTREME)


def block_size(vocab_size: int) -> int:
    """The side of a square that holds the vocabulary; a multiple of 16 so that every row sums alike."""
    return 16 * (math.isqrt(vocab_size - 1) // 16 + 1)


def speeds(seeds: list[int], positions: list[int], count: int) -> NDArray[np.float32]:
    """`[R, count]` of `1 / Exp(1)`, all positive and finite."""
    streams = mix(mix(np.array(seeds, np.uint64), np.zeros(1, np.uint64)), np.array(positions, np.uint64))
    bits = mix(streams[:, None], np.arange(count, dtype=np.uint64))
    return (-1 / np.log(((bits >> np.uint64(12)) + 0.5) * 2.0**-52)).astype(np.float32)


def mix(state: NDArray[np.uint64], index: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Output number `index` of the SplitMix64 generator that starts at `state`."""
    bits = state + (index + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(multiplier)
    return bits ^ (bits >> np.uint64(31))
