"""What each slot of a batch was doing, rebuilt from the requests' stage timings."""

from dataclasses import dataclass

from loadgen.records import Record
from loadgen.report.svg import Span

PROMPT, GENERATING, HELD = "reading the prompt", "generating", "held, doing useless work"
COLORS = {PROMPT: "#e69f00", GENERATING: "#0072b2", HELD: "#f0b8b0"}


@dataclass(frozen=True, order=True)
class _Stay:
    admitted: float
    first_token: float
    second_token: float
    ended: float


def slot_rows(records: list[Record], policy: str, slots: int) -> list[list[Span]]:
    """A row for each slot; when disaggregated, the decode worker's, under one for the prefill worker."""
    stays = sorted(map(_stay, records))
    rows: list[list[Span]] = [[] for _ in range(slots)]
    if policy == "disaggregated":
        for stay in sorted(stays, key=lambda stay: stay.second_token):
            _longest_free(rows).append((GENERATING, stay.second_token, stay.ended))
        return [[(PROMPT, stay.admitted, stay.first_token) for stay in stays], [], *rows]
    if policy == "continuous":
        for stay in stays:
            _longest_free(rows).extend(
                [(PROMPT, stay.admitted, stay.first_token), (GENERATING, stay.first_token, stay.ended)]
            )
        return rows
    for batch in _batches(stays):
        prompts_read, all_done = max(stay.first_token for stay in batch), max(stay.ended for stay in batch)
        for row, stay in zip(rows, batch, strict=False):
            done = max(stay.ended, prompts_read)
            row += [
                (PROMPT, stay.admitted, prompts_read),
                (GENERATING, prompts_read, done),
                (HELD, done, all_done),
            ]
    return rows


def _stay(record: Record) -> _Stay:
    """From the server's own account, since a token that adds no text sends no chunk."""
    stages = record.stages or {}
    admitted = record.sent + stages.get("queue", 0)
    first_token = admitted + stages.get("prefill", 0)
    second_token = record.chunks[1] if len(record.chunks) > 1 else record.ended
    return _Stay(admitted, first_token, second_token, record.ended)


def _longest_free(rows: list[list[Span]]) -> list[Span]:
    return min(rows, key=lambda row: row[-1][2] if row else 0)


def _batches(stays: list[_Stay]) -> list[list[_Stay]]:
    """A batch is admitted at one instant, and the next only after all of it has ended."""
    batches: list[list[_Stay]] = []
    for stay in stays:
        if not batches or stay.admitted > (batches[-1][0].admitted + max(s.ended for s in batches[-1])) / 2:
            batches.append([])
        batches[-1].append(stay)
    return batches
