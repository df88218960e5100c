"""What a benchmark has found so far. Most save it after every round, so an interrupted run keeps it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from loadgen.load.summary import NOTABLE_CACHED_SHARE, Summary, cached_share
from loadgen.report.page import Page

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Outcome:
    figures: Mapping[str, object]  # the JSON file's content
    page: Page | None = None


Keep = Callable[[Outcome], None]


@dataclass(frozen=True)
class Ratio:
    """The median and range of the ratios within pairs, in which the machine's drift cancels out."""

    median: float
    lowest: float
    highest: float

    @classmethod
    def of(cls, ours: Sequence[float], theirs: Sequence[float]) -> "Ratio | None":
        """Returns None if there is no pair, or if one would divide by zero."""
        if not ours or not all(theirs):
            return None
        ratios = [our / their for our, their in zip(ours, theirs, strict=True)]
        return cls(median(ratios), min(ratios), max(ratios))


def shown(ratio: Ratio | None) -> str:
    return f"{ratio.median:.2f} ({ratio.lowest:.2f}–{ratio.highest:.2f})" if ratio else "–"


def cache_notes(summaries: Iterable[Summary]) -> list[str]:
    """Warns of prefix cache hits in runs whose prompts should all have been new."""
    share = max(map(cached_share, summaries))
    if share <= NOTABLE_CACHED_SHARE:
        return []
    return [f"A prefix cache served up to {share:.0%} of a turn's prompt tokens, which flatters that turn."]
