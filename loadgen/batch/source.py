"""Reading a job's input, a line at a time."""

import hashlib
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import orjson

from loadgen.errors import LoadError

MAX_LINE_CHARACTERS = 1 << 24
MAX_MODELS_NOTED = 64
ROUTES = {  # each with the task of a model that serves it
    "/v1/chat/completions": "generate",
    "/v1/completions": "generate",
    "/v1/embeddings": "embed",
    "/v1/rerank": "rerank",
}
KEYS = ("custom_id", "method", "url", "body")
EXAMPLE = '{"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
UNREADABLE = "invalid_json_line"


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    size: int  # characters, by which progress is judged
    custom_id: str
    route: str
    body: dict[str, object]


@dataclass(frozen=True, slots=True)
class BadRow:
    line: int
    size: int
    custom_id: str | None
    code: str
    message: str


class Source:
    """The constructor reads the whole file once to count its rows, and `rows` reads it again."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path, self._file = path, file
        self._stamp = self._current_stamp()
        with path.open("rb") as raw:
            self.sha256 = hashlib.file_digest(raw, "sha256").hexdigest()
        self.count = self.size = self.last_line = 0
        self.models: Counter[str] = Counter()  # rows for each of the first few models that it names
        self.unnamed = 0  # rows that name no model, which any cluster serves
        self.tasks: set[str] = set()
        first, readable = None, False
        for row in self._parsed():
            self.count, self.size, self.last_line = self.count + 1, self.size + row.size, row.line
            first = first or row
            readable = readable or isinstance(row, Row) or row.code != UNREADABLE
            if isinstance(row, Row):
                self.tasks.add(ROUTES[row.route])
                self._note_model(row.body.get("model"))
        if not readable:
            why = f"line {first.line}: {first.message}" if isinstance(first, BadRow) else "it is empty"
            raise LoadError(f"{path} holds no requests: {why}. Each line should be {EXAMPLE}")

    @property
    def usual_model(self) -> str | None:
        """The model that the most rows name, or None if more rows name none."""
        model, rows = self.models.most_common(1)[0] if self.models else (None, 0)
        return model if rows >= self.unnamed else None

    def rows(self) -> Iterator[Row | BadRow]:
        # With no name, the database is a temporary file, so the ids take no memory.
        with closing(sqlite3.connect("")) as ids:
            ids.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, line INTEGER) WITHOUT ROWID")
            for row in self._parsed():
                claim = "INSERT OR IGNORE INTO ids VALUES (?, ?)"
                if row.custom_id is None or ids.execute(claim, (row.custom_id, row.line)).rowcount:
                    yield row
                    continue
                (first,) = ids.execute("SELECT line FROM ids WHERE id = ?", [row.custom_id]).fetchone()
                message = f"line {first} already has the custom_id {row.custom_id!r:.200}"
                # The error row has no custom_id, so a join on that id still finds the first line's answer.
                yield BadRow(row.line, row.size, None, "duplicate_custom_id", message)

    def _note_model(self, model: object) -> None:
        if not model:
            self.unnamed += 1
        elif isinstance(model, str) and (model in self.models or len(self.models) < MAX_MODELS_NOTED):
            self.models[model] += 1

    def _parsed(self) -> Iterator[Row | BadRow]:
        self._file.seek(0)
        for number, text in enumerate(iter(self._read_line, ""), 1):
            if len(text) > MAX_LINE_CHARACTERS:
                while text and not text.endswith("\n"):
                    text = self._read_line()
                message = f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                yield BadRow(number, 1, None, UNREADABLE, message)
            elif text.strip():
                yield _parse(number, text)

    def _read_line(self) -> str:
        text = self._file.readline(MAX_LINE_CHARACTERS + 1)
        if self._current_stamp() != self._stamp:
            raise LoadError(f"{self.path} was changed while the job ran")
        return text

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    try:
        if path.exists() and not path.is_file():
            raise LoadError(f"{path} must be a regular file, since a job reads it more than once")
        # The JSON parser refuses the escapes of bytes that are not UTF-8, so only their line is lost.
        file = path.open(encoding="utf-8-sig", errors="surrogateescape")
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    with file:
        yield Source(path, file)


def _parse(number: int, text: str) -> Row | BadRow:
    custom_id = None

    def bad(code: str, message: str) -> BadRow:
        return BadRow(number, len(text), custom_id, code, message)

    if text.lstrip().startswith("["):
        return bad(UNREADABLE, "a JSON array: write one object on each line, as `jq -c '.[]'` does")
    try:
        text.encode()
        fields = orjson.loads(text)
        orjson.dumps(fields)  # Writing allows less nesting than reading, and the row must be sent on.
    except UnicodeEncodeError:
        return bad(UNREADABLE, "not UTF-8 text: save the file as UTF-8")
    except orjson.JSONDecodeError as error:
        return bad(UNREADABLE, f"not one JSON object on one line: {error.msg} (column {error.pos + 1})")
    except orjson.JSONEncodeError:
        return bad(UNREADABLE, "the JSON is nested too deeply")
    if not isinstance(fields, dict):
        return bad(UNREADABLE, "not a JSON object")
    if not (isinstance(fields.get("custom_id"), str) and fields["custom_id"]):
        return bad("invalid_custom_id", f"custom_id is {_shown(fields, 'custom_id')}: it must be text")
    custom_id = fields["custom_id"]
    if unknown := [key for key in fields if key not in KEYS]:
        return bad("unknown_parameter", f"unknown key {unknown[0]!r:.60}: a line has {', '.join(KEYS)}")
    if str(fields.get("method", "POST")).upper() != "POST":
        return bad("invalid_method", f"method is {_shown(fields, 'method')}: it must be POST")
    route = "/v1" + str(fields.get("url")).removeprefix("/v1")  # Azure's files leave it out.
    if route not in ROUTES:
        return bad("invalid_url", f"url is {_shown(fields, 'url')}: it must be one of {', '.join(ROUTES)}")
    if not isinstance(fields.get("body"), dict):
        return bad("invalid_body", f"body is {_shown(fields, 'body')}: it must be a JSON object")
    return Row(number, len(text), fields["custom_id"], route, fields["body"])


def _shown(fields: dict[str, object], name: str) -> str:
    return f"{fields[name]!r:.60}" if name in fields else "missing"
