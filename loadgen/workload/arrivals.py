"""When open-loop requests arrive."""

import math
import random
from itertools import accumulate

PATTERNS = ("poisson", "bursty", "constant", "ramp")
BURSTY_SHAPE = 1 / 9  # gamma intervals whose deviation is three times their mean


def arrival_times(pattern: str, rate: float, count: int, seed: int) -> list[float]:
    """Returns seconds from the start. Intervals average exactly 1 / rate, even in a short run."""
    draw = random.Random(f"arrivals/{seed}")
    if pattern == "constant":
        times = [float(index) for index in range(count)]
    elif pattern == "ramp":  # the rate climbs steadily from nothing to twice its mean
        times = [math.sqrt(index) for index in range(count)]
    else:
        shape = {"poisson": 1, "bursty": BURSTY_SHAPE}[pattern]
        times = list(accumulate((draw.gammavariate(shape, 1) for _ in range(count - 1)), initial=0.0))
    scale = (count - 1) / rate / times[-1] if times[-1] else 0
    return [time * scale for time in times]
