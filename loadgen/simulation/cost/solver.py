"""Fits some of the constants to measurements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from loadgen.simulation.cost.hardware import Constants

OUTLIER = 0.1  # A measurement that is further off than this counts for less and less.
PRIOR_WEIGHT = 0.02  # It keeps a constant near its starting value if no measurement depends on it.
MAX_ROUNDS = 40


def solve(
    start: Constants, names: Sequence[str], log_errors: Callable[[Constants], np.ndarray], prior: float = 1.0
) -> Constants:
    """Runs Levenberg-Marquardt on the logarithms of the constants `names`, which keeps them positive.

    `log_errors` gives log(predicted / measured) for each measurement, and `prior` scales `PRIOR_WEIGHT`.
    """
    pull = (prior * PRIOR_WEIGHT) ** 2

    def constants_at(point: np.ndarray) -> Constants:
        moved = {name: getattr(start, name) * math.exp(x) for name, x in zip(names, point, strict=True)}
        return replace(start, **moved)

    def loss(point: np.ndarray, errors: np.ndarray) -> float:
        return float(2 * OUTLIER * np.hypot(OUTLIER, errors).sum() + pull * point @ point)

    point, unit, damping = np.zeros(len(names)), np.eye(len(names)), 0.1
    errors = log_errors(start)
    for _ in range(MAX_ROUNDS):
        slopes = np.array([log_errors(constants_at(point + 1e-4 * axis)) - errors for axis in unit]) / 1e-4
        weighted = slopes * OUTLIER / np.hypot(OUTLIER, errors)
        while True:
            move = np.linalg.solve(
                weighted @ slopes.T + (pull + damping) * unit, -weighted @ errors - pull * point
            ).clip(-1, 1)
            if np.abs(move).max() < 5e-3:
                return constants_at(point)
            moved_errors = log_errors(constants_at(point + move))
            if loss(point + move, moved_errors) < loss(point, errors):
                point, errors, damping = point + move, moved_errors, damping / 4
                break
            damping *= 8
    return constants_at(point)
