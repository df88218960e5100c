"""The order in which rows are sent."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import orjson

from loadgen.batch.source import Row

WINDOW_ROWS = 1024
WINDOW_CHARACTERS = 1 << 24
PROMPT_KEYS = ("messages", "prompt", "input")
PREFIX_BYTES = 128  # This is about two pages of KV. A shorter shared prefix is not worth grouping for.


def grouped(rows: Iterable[Row], window_rows: int = WINDOW_ROWS) -> Iterator[Row]:
    """Reads a window of rows at a time, and reorders only within it."""
    window: list[Row] = []
    characters = 0
    for row in rows:
        window.append(row)
        characters += row.size
        if len(window) >= window_rows or characters >= WINDOW_CHARACTERS:
            yield from _ordered(window)
            window, characters = [], 0
    yield from _ordered(window)


def _ordered(window: list[Row]) -> Iterator[Row]:
    """Groups the prompts by how they begin, and sends the groups with the longest prompts first.

    Within a group, alphabetical order puts each prompt next to the one that shares the longest prefix with
    it, while that prefix is still cached. The job ends on short prompts, so that its tail is short.
    """
    groups: dict[bytes, list[tuple[bytes, Row]]] = defaultdict(list)
    for row in window:
        prompt = orjson.dumps(
            [row.body.get("tools"), next(filter(None, map(row.body.get, PROMPT_KEYS)), None)]
        )
        groups[prompt[:PREFIX_BYTES]].append((prompt, row))
    for group in sorted(groups.values(), key=lambda group: -max(len(prompt) for prompt, _ in group)):
        yield from (row for _, row in sorted(group, key=lambda entry: entry[0]))
