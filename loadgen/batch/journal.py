"""The output journal: a job's output file, which is also the only record of what is done.

Each row names its input line and is appended whole, so a kill can at worst tear the last one. A small file
beside it, written before any row, says which input the rows belong to.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import FileIO
from pathlib import Path

import orjson

from loadgen.batch.source import BadRow, Row, Source
from loadgen.errors import LoadError

FORMAT_VERSION = 1
_PROGRESS_START = b'{"format_version":'


@dataclass(frozen=True, slots=True)
class Result:
    row: Row | BadRow
    status: int | None = None  # None if nothing answered
    body: object = None
    error: tuple[str, str] | None = None  # a code and a message


class OutputJournal:
    def __init__(self, path: Path, file: FileIO, source: Source, model: str | None) -> None:
        self.path, self._file, self._source = path, file, source
        self.count = self.failed = 0
        self._done = bytearray(source.last_line // 8 + 1)  # a bit for each line
        self._progress_path = path.with_name(f"{path.name}.progress")
        job = {"format_version": FORMAT_VERSION, "input_sha256": source.sha256, "model": model}
        if os.fstat(file.fileno()).st_size:
            self._check_same_job(job)
            self._read_rows()
        else:
            self._write_progress_file(job)

    def has(self, line: int) -> bool:
        return bool(self._done[line // 8] >> line % 8 & 1)

    def add(self, result: Result) -> None:
        line, response, error = result.row.line, None, None
        if result.status is not None:
            request_id = result.body.get("id") if isinstance(result.body, dict) else None
            response = {"status_code": result.status, "request_id": request_id or "", "body": result.body}
        if result.error:
            error = {"code": result.error[0], "message": f"line {line}: {result.error[1]}", "line": line}
        fields = {
            "id": f"batch_req_{self._source.sha256[:12]}_{line}",
            "custom_id": result.row.custom_id,
            "line": line,
            "response": response,
            "error": error,
        }
        unwritten = memoryview(orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE))
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as failure:
            raise LoadError(f"cannot write {self.path}: {failure.strerror}") from None
        self._mark(line, failed=bool(error))

    def _mark(self, line: int, *, failed: bool) -> None:
        self._done[line // 8] |= 1 << line % 8
        self.count += 1
        self.failed += failed

    def _write_progress_file(self, job: dict[str, object]) -> None:
        with self._progress_path.open("a+b") as file:
            file.seek(0)
            if not _PROGRESS_START.startswith(file.read(len(_PROGRESS_START))):  # It may have been torn.
                raise LoadError(
                    f"{self._progress_path} exists and is not a job's: move it, or choose another output"
                )
            file.truncate(0)
            file.write(orjson.dumps(job, option=orjson.OPT_APPEND_NEWLINE))
            file.flush()
            os.fsync(file.fileno())

    def _check_same_job(self, job: dict[str, object]) -> None:
        afresh = f"choose another output, or delete {self.path} to start again"
        try:
            begun = dict(orjson.loads(self._progress_path.read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            raise LoadError(
                f"{self.path} exists, and no {self._progress_path.name} says what from: {afresh}"
            ) from None
        if (version := begun.get("format_version")) != FORMAT_VERSION:
            raise LoadError(
                f"{self._progress_path} has format version {version!r}; this Baton reads {FORMAT_VERSION}"
            )
        if begun.get("input_sha256") != job["input_sha256"]:
            raise LoadError(
                f"{self.path} was begun from a different input than {self._source.path}: {afresh}"
            )
        if (model := begun.get("model")) != job["model"]:
            flag = f"with --model {model}" if model else "without --model"
            raise LoadError(f"{self.path} was begun {flag}: do the same, {afresh}")

    def _read_rows(self) -> None:
        whole = 0
        with self.path.open("rb") as rows:
            for number, text in enumerate(rows, 1):
                if not text.endswith(b"\n"):
                    self._file.truncate(whole)
                    break
                try:
                    fields = orjson.loads(text)
                    line, failed = fields["line"], bool(fields["error"])
                    valid = 1 <= line <= self._source.last_line and not self.has(line)
                except (ValueError, TypeError, LookupError):
                    valid = False
                if not valid:
                    raise LoadError(f"{self.path}: line {number} is damaged or repeated: delete that line")
                self._mark(line, failed=failed)
                whole += len(text)


@contextmanager
def open_journal(path: Path, source: Source, model: str | None) -> Iterator[OutputJournal]:
    """Holds a lock on the output, which the operating system releases however this process ends."""
    try:
        if path.exists() and (not path.is_file() or path.samefile(source.path)):
            raise LoadError(f"the output {path} must be a regular file other than the input")
        file = FileIO(path, "a")
    except OSError as error:
        raise LoadError(f"cannot write {path}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            journal = OutputJournal(path, file, source, model)
        except BlockingIOError:
            raise LoadError(f"another job is writing {path}") from None
        except OSError as error:
            raise LoadError(f"cannot write {error.filename or path}: {error.strerror}") from None
        yield journal
        os.fsync(file.fileno())
