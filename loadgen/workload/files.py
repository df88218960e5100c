"""Reading Azure, BurstGPT and Mooncake traces."""

import csv
import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

from loadgen.errors import LoadError
from loadgen.workload.plan import Conversation, Turn, scaled
from loadgen.workload.prompts import PROMPT_KEYS
from loadgen.workload.rows import Lines, at, count_in, json_rows, number_in, open_lines, shown
from loadgen.workload.text import Passage


class Columns(NamedTuple):
    time: str
    prompt: str
    output: str


AZURE_COLUMNS = Columns("TIMESTAMP", "ContextTokens", "GeneratedTokens")
BURSTGPT_COLUMNS = Columns("Timestamp", "Request tokens", "Response tokens")
MOONCAKE_BLOCK_TOKENS = 512
TITLE_LINES = 20  # how far down a CSV's header may be


def read_trace(path: Path, limit: int | None = None, length_scale: float = 1.0) -> list[Conversation]:
    """Returns the first `limit` rows by arrival time, from 0. The format is detected from the content."""
    with open_lines(path) as lines:
        first = list(islice(lines, 1))
        read = _mooncake if first and first[0][1].lstrip().startswith(("{", "[")) else _csv
        rows = sorted(islice(read(chain(first, lines), length_scale), limit), key=lambda row: row[0])
        if not rows:
            raise LoadError("it holds no requests")
    return [Conversation((turn,), seconds - rows[0][0]) for seconds, turn in rows]


def _csv(lines: Lines, scale: float) -> Iterator[tuple[float, Turn]]:
    delimiter, header, columns = _csv_header(lines)
    dated = None
    for number, line in lines:
        with at(f"line {number}"):
            cells = [
                cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
            if not any(cells):
                continue
            if any(cells[len(header) :]):
                raise ValueError(f"{len(cells)} values under {len(header)} column names")
            row = dict(zip(header, cells, strict=False))
            seconds, is_date = _csv_time(columns.time, row.get(columns.time, ""))
            if dated not in (None, is_date):
                raise ValueError(f"{columns.time} mixes dates with plain seconds")
            dated = is_date
            prompt = Passage(f"row {number}", scaled(count_in(row, columns.prompt), scale))
            turn = Turn.of([prompt], scaled(count_in(row, columns.output), scale))
        yield seconds, turn


def _csv_header(lines: Lines) -> tuple[str, list[str], Columns]:
    for number, line in islice(lines, TITLE_LINES):
        for delimiter, columns in product(",;\t|", (AZURE_COLUMNS, BURSTGPT_COLUMNS)):
            known = {_plain(column): column for column in columns}
            names = [_plain(cell) for cell in line.split(delimiter)]
            if len(known.keys() & set(names)) > 1:
                if missing := known.keys() - set(names):
                    raise LoadError(f"line {number}: there is no column {known[missing.pop()]}")
                if any(names.count(name) > 1 for name in known):
                    raise LoadError(f"line {number}: a column is named twice")
                return delimiter, [known.get(name, name) for name in names], columns
    raise LoadError(
        f"it is neither an Azure trace (CSV with the columns {','.join(AZURE_COLUMNS)}), a BurstGPT trace "
        f"(CSV with {','.join(BURSTGPT_COLUMNS)}) nor a Mooncake trace (one JSON object a line)"
    )


def _plain(column: str) -> str:
    return re.sub("[^a-z0-9]", "", column.lower())


def _csv_time(column: str, text: str) -> tuple[float, bool]:
    if re.fullmatch(r"\d{1,10}(\.\d+)?", text):
        return float(text), False
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"{column} is {text!r:.60}: write it as 2023-11-16 18:15:46.68, or in seconds"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), True


def _mooncake(lines: Lines, scale: float) -> Iterator[tuple[float, Turn]]:
    for place, number, row in json_rows(lines):
        with at(place):
            if "timestamp" not in row and not row.keys().isdisjoint(PROMPT_KEYS):
                raise ValueError("this is a prompt with no timestamp: give the file to --prompts")
            milliseconds, ids = number_in(row, "timestamp"), row.get("hash_ids") or []
            if not 0 <= milliseconds < 1e15:
                raise ValueError(f"timestamp is {shown(row, 'timestamp')}: it must be in milliseconds")
            if not isinstance(ids, list) or not all(isinstance(each, int | float | str) for each in ids):
                raise ValueError("hash_ids must be a list of ids")
            total, passages, done = scaled(count_in(row, "input_length"), scale), [], 0
            for blocks, block_id in enumerate(ids, 1):
                end = min(total, math.ceil(blocks * MOONCAKE_BLOCK_TOKENS * scale))
                passages.append(Passage(f"block {block_id}", end - done))
                done = end
            passages.append(Passage(f"row {number}", total - done))
            turn = Turn.of(passages, scaled(count_in(row, "output_length"), scale))
        yield milliseconds / 1000, turn
