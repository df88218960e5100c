"""Predicting how many more tokens a sequence will generate.

`max_tokens` is exact when nothing else can end the answer. Otherwise it is only a bound, and usually a loose
one, so the prediction comes from the answers that this worker finished recently.
"""

from bisect import bisect_right, insort
from collections import deque

from workers.scheduling.sequence import Sequence

ANSWERS_KEPT = 256
# Too low a prediction ends in a preemption, which costs much more than a few idle pages.
QUANTILE = 0.75
LEAST_EVIDENCE = 4
# The first answers to end are the shortest, so they are not trusted until there are this many.
LEAST_ANSWERS = 64


class AnswerLengths:
    def __init__(self, assumed: int) -> None:
        """With too few longer answers to learn from, it predicts at least `assumed` more tokens."""
        self._assumed = assumed
        self._recent: deque[int] = deque()
        self._sorted: list[int] = []

    def remaining(self, sequence: Sequence) -> int:
        limit = sequence.last_step_len - sequence.known
        if not sequence.stop_ids:
            return limit
        return min(limit, self.remaining_after(sequence.known - sequence.prompt_len))

    def remaining_after(self, generated: int) -> int:
        shorter = bisect_right(self._sorted, generated)
        if (longer := len(self._sorted) - shorter) < LEAST_EVIDENCE:
            return max(self._assumed, generated // 2)
        learnt = self._sorted[shorter + int(QUANTILE * longer)] - generated
        return learnt if len(self._sorted) >= LEAST_ANSWERS else max(learnt, self._assumed)

    def record(self, sequence: Sequence) -> None:
        """Learns from a sequence that has ended. One that a low `max_tokens` cut short says nothing."""
        generated = len(sequence.tokens) - sequence.prompt_len
        cut_short = generated >= sequence.max_tokens and generated < self.remaining_after(0)
        if sequence.stop_ids and generated and not sequence.destination and not cut_short:
            self._recent.append(generated)
            insort(self._sorted, generated)
            if len(self._recent) > ANSWERS_KEPT:
                self._sorted.remove(self._recent.popleft())
