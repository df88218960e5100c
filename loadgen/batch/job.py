"""Sending the rows that the output lacks.

One loop starts requests and writes their results. A task for each request, and one that watches the server,
report to that loop through a queue. A fault in a row becomes an error row. A fault in the server stops the
job instead, so that a later run can resume it.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic

import aiohttp
import orjson

from loadgen.batch.bundler import Bundler, Post
from loadgen.batch.grouping import grouped
from loadgen.batch.journal import OutputJournal, Result
from loadgen.batch.pace import Pace
from loadgen.batch.source import BadRow, Row, Source
from loadgen.clients.base import task_of
from loadgen.clients.openai import OpenAIClient, error_message
from loadgen.errors import LoadError

WATCH_INTERVAL_S = 1.0
RETRY_S, LONGEST_RETRY_S = 1.0, 30.0
TRIES = 3  # A row that fails while the server is healthy is sent this many times.
MOST_SUSPECTS = 16  # If this many rows fail with no success between them, the server is at fault.
ANSWER_KEYS = ("choices", "data", "results")
ROW_FAULTS = (400, 413, 422)


@dataclass(frozen=True)
class Options:
    model: str | None = None  # This replaces the model that each row names.
    concurrency: int | None = None
    patience_s: float = 300


@dataclass(frozen=True)
class Progress:
    rows: int
    failed: int
    total: int
    share: float  # of the input's text
    tokens_per_s: float
    seconds_left: float | None
    trouble: str | None


@dataclass(frozen=True)
class _Reply:
    result: Result
    final: bool  # an answer, or a refusal that another try would repeat
    retry_s: float
    healthy: bool  # whether the server was healthy straight after a failure


class Job:
    def __init__(
        self, source: Source, journal: OutputJournal, client: OpenAIClient, options: Options
    ) -> None:
        if options.model:
            wanted, remedy = [options.model], "name one of those"
        else:
            # If any row can be answered, the job runs, and each row for another model is an error row.
            wanted = [] if source.unnamed else list(source.models)
            remedy = "--model replaces the name in every row"
        if not client.models:
            raise LoadError(f"{client.url}/v1/models lists no model: is that the cluster's HTTP port?")
        if wanted and set(wanted).isdisjoint(client.models):
            raise LoadError(f"{client.url} serves {', '.join(client.models)}, not {wanted[0]:.200}: {remedy}")
        self._source, self._journal, self._client, self._options = source, journal, client, options
        self._post: Post = lambda route, body: client.post(route, orjson.dumps(body))
        self._pace = Pace(options.concurrency)
        self._fresh = grouped(self._unanswered())
        self._again: deque[Row] = deque()
        self._open: dict[int, asyncio.Task[None]] = {}
        self._events: asyncio.Queue[_Reply | None] = asyncio.Queue()  # None is the watcher's tick
        self._failures: Counter[int] = Counter()
        # These rows used up their tries. They are written only once a success shows that the server works.
        self._suspects: list[Result] = []
        self._began = self._heard_at = monotonic()
        self._trouble: str | None = None
        self._answered = False  # Refusals come at once, so the time left is estimated only after an answer.
        self._size_before = self._size_now = self._tokens = 0

    async def run(self, show: Callable[[Progress], None]) -> None:
        """Raises `LoadError` if the server fails. What was written until then stays good."""
        status, wanted = await self._client.status(), self._source.tasks
        if status and wanted and (served := task_of(status)) not in wanted:
            raise LoadError(
                f"the task of {self._client.url} is to {served}, and the rows ask it to {min(wanted)}: "
                "give the --url of another cluster, or start one for the job with --serve-flags ''"
            )
        if status:  # The server is Baton.
            self._post = Bundler(self._client).post
        watcher = asyncio.create_task(self._watch())
        try:
            while self._fill():
                if reply := await self._events.get():
                    self._settle(reply)
                    continue
                show(self.progress())
                if self._trouble and monotonic() - self._heard_at > self._options.patience_s:
                    raise LoadError(f"{self._client.url} has been out of service too long: {self._trouble}")
            self._write_suspects()
        finally:
            tasks = [watcher, *self._open.values()]
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def progress(self) -> Progress:
        seconds, done = monotonic() - self._began, self._size_before + self._size_now
        return Progress(
            rows=self._journal.count,
            failed=self._journal.failed,
            total=self._source.count,
            share=done / self._source.size,
            tokens_per_s=self._tokens / seconds,
            seconds_left=seconds * (self._source.size - done) / self._size_now if self._answered else None,
            trouble=self._trouble,
        )

    def _unanswered(self) -> Iterator[Row]:
        for row in self._source.rows():
            if self._journal.has(row.line):
                self._size_before += row.size
            elif isinstance(row, BadRow):
                self._size_before += row.size
                self._journal.add(Result(row, error=(row.code, row.message)))
            else:
                yield row

    def _fill(self) -> bool:
        """Starts as many requests as the pace allows, and returns whether any work remains."""
        while len(self._open) < self._pace.limit:
            row = self._again.popleft() if self._again else next(self._fresh, None)
            if row is None:
                break
            if monotonic() < self._pace.held_until:
                self._again.appendleft(row)
                break
            self._open[row.line] = asyncio.create_task(self._send(row))
        return bool(self._open or self._again)

    def _settle(self, reply: _Reply) -> None:
        result, row = reply.result, reply.result.row
        assert isinstance(row, Row)
        del self._open[row.line]
        if reply.final:
            if not result.error:
                self._heard_at, self._answered = monotonic(), True
                self._pace.answered()
                self._write_suspects()
            self._write(result)
            return
        assert result.error
        if result.status in (401, 403):
            raise LoadError(f"{self._client.url} refused the API key: set --api-key or BATON_API_KEY")
        if result.status == 429:
            self._pace.refused(len(self._open))
        elif reply.healthy:
            self._failures[row.line] += 1
        if self._failures[row.line] < TRIES:
            self._again.append(row)
            self._pace.hold(monotonic() + reply.retry_s)
            return
        self._suspects.append(result)
        if len(self._suspects) >= MOST_SUSPECTS:
            raise LoadError(f"{self._client.url} fails every request: {result.error[1]}")

    def _write_suspects(self) -> None:
        while self._suspects:
            self._write(self._suspects.pop())

    def _write(self, result: Result) -> None:
        self._journal.add(result)
        del self._failures[result.row.line]
        self._size_now += result.row.size
        match result.body:
            case {"usage": {"completion_tokens": int(tokens)} | {"prompt_tokens": int(tokens)}}:
                self._tokens += tokens

    async def _send(self, row: Row) -> None:
        body = {name: value for name, value in row.body.items() if name not in ("stream", "stream_options")}
        body["model"] = self._options.model or body.get("model") or self._client.model
        body["service_tier"] = "flex"  # The lowest priority class yields to interactive requests.
        retry_s = RETRY_S
        try:
            status, headers, content = await self._post(row.route, body)
        except (aiohttp.ClientError, OSError) as error:
            result = Result(row, error=("connection_error", str(error) or "the connection failed"))
        else:
            result = _read(row, status, content)
            with suppress(ValueError):
                retry_s = min(LONGEST_RETRY_S, max(0.0, float(headers.get("retry-after", RETRY_S))))
        unknown_model = result.status == 404 and body["model"] not in self._client.models
        final = not result.error or result.status in ROW_FAULTS or unknown_model
        healthy = final or result.status == 429 or not await self._client.health_problem()
        self._events.put_nowait(_Reply(result, final, retry_s, healthy))

    async def _watch(self) -> None:
        while True:
            self._trouble = await self._client.health_problem()
            if not self._trouble:
                self._heard_at = monotonic()
                if status := await self._client.status():
                    self._pace.cluster_runs(sum(worker.running for worker in status.workers))
            self._events.put_nowait(None)
            await asyncio.sleep(WATCH_INTERVAL_S)


def _read(row: Row, status: int, content: bytes) -> Result:
    try:
        body = orjson.loads(content)
    except orjson.JSONDecodeError:
        body = None
    if status == 200 and isinstance(body, dict) and not body.keys().isdisjoint(ANSWER_KEYS):
        return Result(row, status, body)
    message = " ".join(error_message(content).split())[:500]
    return Result(row, status, body, (f"http_{status}", f"{message or 'no reason given'} (HTTP {status})"))
