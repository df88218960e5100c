"""Tells real growth from noise and from warm-up, given one reading for each round."""

from collections.abc import Sequence
from statistics import median, quantiles

MIN_READINGS = 8


def thirds(readings: Sequence[float]) -> tuple[float, float, float] | None:
    """Returns the early, middle and late medians after the first quarter, or None for too few readings."""
    if len(readings) < MIN_READINGS:
        return None
    early, middle, late = map(median, _split(readings))
    return early, middle, late


def _split(readings: Sequence[float]) -> tuple[Sequence[float], ...]:
    warm = readings[len(readings) // 4 :]
    third = len(warm) // 3
    return warm[:third], warm[third:-third], warm[-third:]


def leaks(early: float, middle: float, late: float, allowed: float) -> bool:
    """A leak is growth that is still going on. A cache that filled and then levelled off is no leak."""
    return late - early > allowed and late - middle > allowed / 4


def drifts(readings_ms: Sequence[float], allowed_ratio: float, floor_ms: float) -> bool:
    """Drift is a rise that stands clear of the scatter between rounds: the quartiles do not overlap."""
    early, _, late = _split(readings_ms)
    _, early_median, early_high = quantiles(early, method="inclusive")
    late_low, late_median, _ = quantiles(late, method="inclusive")
    return late_median > max(early_median * allowed_ratio, early_median + floor_ms) and late_low > early_high
