"""What a benchmark has found so far. It is handed over after every pair, so an interrupted run keeps it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from loadgen.load.summary import NOTABLE_CACHED_SHARE, Summary, cached_share
from loadgen.report.page import Page

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Outcome:
    figures: dict[str, object]
    page: Page


Keep = Callable[[Outcome], None]


@dataclass(frozen=True)
class Ratio:
    """Of the pairs' own ratios. Both sides of a pair met the same drift, which two medians would not."""

    median: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Ratio | None":
        """None unless every pair has a ratio."""
        if not ours or not all(theirs):
            return None
        ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
        return cls(median(ratios), min(ratios), max(ratios))


def shown(ratio: Ratio | None) -> str:
    return f"{ratio.median:.2f} ({ratio.lowest:.2f}–{ratio.highest:.2f})" if ratio else "–"


def cache_notes(summaries: Iterable[Summary]) -> list[str]:
    """For runs whose prompts should all have been new."""
    share = max(map(cached_share, summaries))
    if share <= NOTABLE_CACHED_SHARE:
        return []
    return [f"A prefix cache served up to {share:.0%} of a turn's prompt tokens, which flatters that turn."]
