"""Reading a workload file's lines and JSON rows, with errors that say where the fault is."""

import csv
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

from loadgen.errors import LoadError
from loadgen.workload.lengths import MAX_TOKENS

NO_DATA = re.compile(r"\s*($|#|//|```)")  # blank lines, comments and fences

Lines = Iterator[tuple[int, str]]
Row = Mapping[str, object]


@contextmanager
def open_lines(path: Path) -> Iterator[Lines]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield ((number, line) for number, line in enumerate(file, 1) if not NO_DATA.match(line))
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise LoadError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    except LoadError as error:
        raise LoadError(f"{path}: {error}") from None


@contextmanager
def at(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, csv.Error) as error:
        raise LoadError(f"{place}: {error}") from None


def json_rows(lines: Lines) -> Iterator[tuple[str, int, Row]]:
    """Yields each object of a JSON array or of JSON lines, after its place in words and its number."""
    if (first := next(lines, None)) is None:
        return
    lines = chain([first], lines)
    unit, values = ("item", _items(lines)) if first[1].lstrip().startswith("[") else ("line", _values(lines))
    for number, value in values:
        if not isinstance(value, dict):
            raise LoadError(f"{unit} {number}: expected one JSON object")
        yield f"{unit} {number}", number, {key.strip().lower(): item for key, item in value.items()}


def _values(lines: Lines) -> Iterator[tuple[int, object]]:
    for number, line in lines:
        try:
            yield number, json.loads(line)
        except json.JSONDecodeError as error:
            fault = f"{error.msg} (column {error.pos + 1})"
            raise LoadError(f"line {number}: not one JSON object on one line: {fault}") from None


def _items(lines: Lines) -> Iterator[tuple[int, object]]:
    numbers, texts = zip(*lines, strict=True)
    try:
        return enumerate(json.loads("".join(texts)), 1)
    except json.JSONDecodeError as error:
        number = numbers[min(error.lineno, len(numbers)) - 1]
        raise LoadError(f"line {number}: not one JSON array: {error.msg} (column {error.colno})") from None


def number_in(row: Row, name: str) -> float:
    try:
        return float(str(row.get(name)))
    except ValueError:
        return math.nan


def count_in(row: Row, name: str, least: int = 0) -> int:
    count = number_in(row, name)
    maybe_thousands = re.fullmatch(r"\d{1,3}\.000", str(row.get(name)))
    if maybe_thousands or not count.is_integer() or not least <= count <= MAX_TOKENS:
        raise ValueError(
            f"{name} is {shown(row, name)}: it must be plain digits, from {least} to {MAX_TOKENS}"
        )
    return int(count)


def shown(row: Row, name: str) -> str:
    return f"{row[name]!r:.60}" if name in row else "missing"
