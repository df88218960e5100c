"""Reading Azure and Mooncake traces, and files of prompts."""

import csv
import json
import math
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from itertools import chain, islice
from pathlib import Path

from loadgen.errors import LoadError
from loadgen.records import Message
from loadgen.workload.lengths import MAX_TOKENS, distribution
from loadgen.workload.plan import Conversation, Turn, scaled
from loadgen.workload.text import Passage
from loadgen.workload.tokens import TokenCounter

AZURE_COLUMNS = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
MOONCAKE_BLOCK_TOKENS = 512
NO_DATA = re.compile(r"\s*($|#|//|```)")  # blank lines, comments and fences
TITLE_LINES = 20  # how far down a CSV's header may be

Lines = Iterator[tuple[int, str]]


def read_trace(path: Path, limit: int | None = None, length_scale: float = 1.0) -> list[Conversation]:
    """Returns the first `limit` rows by arrival time, from 0. The format is detected from the content."""
    with _lines(path) as lines:
        first = list(islice(lines, 1))
        read = _mooncake if first and first[0][1].lstrip().startswith(("{", "[")) else _azure
        rows = sorted(islice(read(chain(first, lines), length_scale), limit), key=lambda row: row[0])
        if not rows:
            raise LoadError("it holds no requests")
    return [Conversation((turn,), seconds - rows[0][0]) for seconds, turn in rows]


def read_prompts(path: Path, counter: TokenCounter, output_tokens: str, seed: int) -> list[Conversation]:
    """Reads one JSON object a line, with `prompt` or `messages`, and perhaps `max_tokens`."""
    draw, output_length = random.Random(f"lengths/{seed}"), distribution(output_tokens)
    conversations = []
    with _lines(path) as lines:
        for number, line in lines:
            with _at(number):
                row = _object(line)
                prompt = _prompt(row)
                text = prompt if isinstance(prompt, str) else " ".join(each.content for each in prompt)
                text.encode()  # JSON can spell half a surrogate pair, which no server accepts
                wanted = (
                    output_length(draw)
                    if row.get("max_tokens") is None
                    else _count(row, "max_tokens", least=1)
                )
                turn = Turn(counter.count(text) + counter.special_tokens, wanted, verbatim=prompt)
            conversations.append(Conversation((turn,)))
        if not conversations:
            raise LoadError("it holds no prompts")
    return conversations


@contextmanager
def _lines(path: Path) -> Iterator[Lines]:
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
def _at(number: int) -> Iterator[None]:
    try:
        yield
    except (ValueError, csv.Error) as error:
        raise LoadError(f"line {number}: {error}") from None


def _azure(lines: Lines, scale: float) -> Iterator[tuple[float, Turn]]:
    delimiter, header = _azure_header(lines)
    dated = None
    for number, line in lines:
        with _at(number):
            cells = [
                cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            ]
            if not any(cells):
                continue
            if any(cells[len(header) :]):
                raise ValueError(f"{len(cells)} values under {len(header)} column names")
            row = dict(zip(header, cells, strict=False))
            seconds, is_date = _azure_time(row.get("TIMESTAMP", ""))
            if dated not in (None, is_date):
                raise ValueError("TIMESTAMP mixes dates with plain seconds")
            dated = is_date
            prompt = Passage(f"row {number}", scaled(_count(row, "ContextTokens"), scale))
            turn = Turn.of([prompt], scaled(_count(row, "GeneratedTokens"), scale))
        yield seconds, turn


def _azure_header(lines: Lines) -> tuple[str, list[str]]:
    known = {column.lower(): column for column in AZURE_COLUMNS}
    for number, line in islice(lines, TITLE_LINES):
        for delimiter in ",;\t|":
            names = [re.sub("[^a-z0-9]", "", cell.lower()) for cell in line.split(delimiter)]
            if len(known.keys() & set(names)) > 1:
                if missing := known.keys() - set(names):
                    raise LoadError(f"line {number}: there is no column {known[missing.pop()]}")
                if any(names.count(name) > 1 for name in known):
                    raise LoadError(f"line {number}: a column is named twice")
                return delimiter, [known.get(name, name) for name in names]
    raise LoadError(
        f"it is neither an Azure trace (CSV with the header {','.join(AZURE_COLUMNS)}) "
        "nor a Mooncake trace (one JSON object a line)"
    )


def _azure_time(text: str) -> tuple[float, bool]:
    if re.fullmatch(r"\d{1,10}(\.\d+)?", text):
        return float(text), False
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError(
            f"TIMESTAMP is {text!r:.60}: write it as 2023-11-16 18:15:46.68, or in seconds"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), True


def _mooncake(lines: Lines, scale: float) -> Iterator[tuple[float, Turn]]:
    for number, line in lines:
        with _at(number):
            row = _object(line)
            milliseconds, ids = _number(row, "timestamp"), row.get("hash_ids") or []
            if not 0 <= milliseconds < 1e15:
                raise ValueError(f"timestamp is {_shown(row, 'timestamp')}: it must be in milliseconds")
            if not isinstance(ids, list) or not all(isinstance(each, int | float | str) for each in ids):
                raise ValueError("hash_ids must be a list of ids")
            total, passages, done = scaled(_count(row, "input_length"), scale), [], 0
            for blocks, block_id in enumerate(ids, 1):
                end = min(total, math.ceil(blocks * MOONCAKE_BLOCK_TOKENS * scale))
                passages.append(Passage(f"block {block_id}", end - done))
                done = end
            passages.append(Passage(f"row {number}", total - done))
            turn = Turn.of(passages, scaled(_count(row, "output_length"), scale))
        yield milliseconds / 1000, turn


def _object(line: str) -> dict[str, object]:
    if line.lstrip().startswith("["):
        raise ValueError("a JSON array: write one object on each line, as `jq -c '.[]'` does")
    try:
        row = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not one JSON object on one line: {error.msg} (column {error.pos + 1})") from None
    if not isinstance(row, dict):
        raise ValueError("expected one JSON object on each line")
    return {key.strip().lower(): value for key, value in row.items()}


def _prompt(row: Mapping[str, object]) -> str | tuple[Message, ...]:
    prompt, messages = row.get("prompt"), row.get("messages")
    if isinstance(prompt, str) and prompt and messages is None:
        return prompt
    if isinstance(messages, list) and messages and prompt is None:
        return tuple(map(_message, messages))
    raise ValueError('give either "prompt" (text) or "messages" (a list), and not empty')


def _message(message: object) -> Message:
    match message:
        case {"role": str(role), "content": str(content)}:
            return Message(role, content)
    raise ValueError('each message needs "role" and "content", both text')


def _number(row: Mapping[str, object], name: str) -> float:
    try:
        return float(str(row.get(name)))
    except ValueError:
        return math.nan


def _count(row: Mapping[str, object], name: str, least: int = 0) -> int:
    count = _number(row, name)
    maybe_thousands = re.fullmatch(r"\d{1,3}\.000", str(row.get(name)))
    if maybe_thousands or not count.is_integer() or not least <= count <= MAX_TOKENS:
        raise ValueError(
            f"{name} is {_shown(row, name)}: it must be plain digits, from {least} to {MAX_TOKENS}"
        )
    return int(count)


def _shown(row: Mapping[str, object], name: str) -> str:
    return f"{row[name]!r:.60}" if name in row else "missing"
