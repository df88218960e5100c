"""Telling growth from noise and from warming up, in one reading a round."""

from collections.abc import Sequence
from statistics import median

MIN_READINGS = 8


def thirds(readings: Sequence[float]) -> tuple[float, float, float] | None:
    """The early, middle and late medians, leaving out the first quarter. None if there are too few."""
    if len(readings) < MIN_READINGS:
        return None
    warm = readings[len(readings) // 4 :]
    third = len(warm) // 3
    return median(warm[:third]), median(warm[third:-third]), median(warm[-third:])


def leaks(early: float, middle: float, late: float, allowed: float) -> bool:
    """Growth that is still going on. A cache that filled and then levelled off is no leak."""
    return late - early > allowed and late - middle > allowed / 4


def drifts(early_ms: float, late_ms: float, allowed_ratio: float, floor_ms: float) -> bool:
    return late_ms > early_ms * allowed_ratio and late_ms - early_ms > floor_ms
