"""How many requests a job keeps open. It does no I/O, and takes the clock as an argument."""

import math

LEAST_OPEN, MOST_OPEN = 128, 4096
BACK_OFF = 0.75


class Pace:
    """Keeps open twice as many requests as the cluster runs, so that a full batch always waits.

    A refusal lowers a ceiling to below what the server accepted, and each round of answers raises it by one.
    """

    def __init__(self, fixed: int | None) -> None:
        self._fixed = fixed
        self._wanted = fixed or LEAST_OPEN
        self._ceiling = math.inf
        self.held_until = -math.inf  # No request is sent before this time.

    @property
    def limit(self) -> int:
        return int(min(self._wanted, self._ceiling))

    def cluster_runs(self, requests: int) -> None:
        self._wanted = self._fixed or min(MOST_OPEN, max(LEAST_OPEN, 2 * requests))

    def answered(self) -> None:
        self._ceiling += 1 / self._ceiling

    def refused(self, still_open: int) -> None:
        self._ceiling = max(1, min(self._ceiling, BACK_OFF * still_open))

    def hold(self, until: float) -> None:
        self.held_until = max(self.held_until, until)
