"""What each slot of a batch was doing, rebuilt from the requests' stage timings."""

from dataclasses import dataclass

from loadgen.records import Record
from loadgen.report.svg import Span

PROMPT, GENERATING, HELD = "reading the prompt", "generating", "held, doing useless work"
COLORS = {PROMPT: "#e69f00", GENERATING: "#0072b2", HELD: "#f0b8b0"}


@dataclass(frozen=True, order=True)
class _Timeline:
    admitted: float
    first_token: float
    second_token: float
    ended: float


def slot_rows(records: list[Record], policy: str, slots: int) -> list[list[Span]]:
    """Returns a row for each batch slot. If disaggregated, a row for the prefill worker comes first."""
    timelines = sorted(map(_timeline, records))
    rows: list[list[Span]] = [[] for _ in range(slots)]
    if policy == "disaggregated":
        for timeline in sorted(timelines, key=lambda timeline: timeline.second_token):
            _longest_free(rows).append((GENERATING, timeline.second_token, timeline.ended))
        return [[(PROMPT, timeline.admitted, timeline.first_token) for timeline in timelines], [], *rows]
    if policy == "continuous":
        for timeline in timelines:
            _longest_free(rows).extend(
                [
                    (PROMPT, timeline.admitted, timeline.first_token),
                    (GENERATING, timeline.first_token, timeline.ended),
                ]
            )
        return rows
    for batch in _batches(timelines):
        prompts_read, all_done = (
            max(timeline.first_token for timeline in batch),
            max(timeline.ended for timeline in batch),
        )
        for row, timeline in zip(rows, batch, strict=False):
            done = max(timeline.ended, prompts_read)
            row += [
                (PROMPT, timeline.admitted, prompts_read),
                (GENERATING, prompts_read, done),
                (HELD, done, all_done),
            ]
    return rows


def _timeline(record: Record) -> _Timeline:
    """Uses the server's stage timings, because a token that adds no text sends no chunk."""
    stages = record.stages or {}
    admitted = record.sent + stages.get("queue", 0)
    first_token = admitted + stages.get("prefill", 0)
    second_token = record.chunks[1] if len(record.chunks) > 1 else record.ended
    return _Timeline(admitted, first_token, second_token, record.ended)


def _longest_free(rows: list[list[Span]]) -> list[Span]:
    return min(rows, key=lambda row: row[-1][2] if row else 0)


def _batches(timelines: list[_Timeline]) -> list[list[_Timeline]]:
    """A batch is admitted at one instant, and the next only after all of it has ended."""
    batches: list[list[_Timeline]] = []
    for timeline in timelines:
        if (
            not batches
            or timeline.admitted > (batches[-1][0].admitted + max(s.ended for s in batches[-1])) / 2
        ):
            batches.append([])
        batches[-1].append(timeline)
    return batches
