"""What the two APIs have in common."""

import asyncio
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import perf_counter
from urllib.parse import urlsplit

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from loadgen.records import POOLING_TASKS, Record, Request
from protos.admin_pb2 import ClusterStatus

CONTROL_TIMEOUT_S = 10
PROCESS_GAUGES = {
    "baton_process_resident_memory_bytes": "memory",
    "baton_process_open_files": "files",
    "process_resident_memory_bytes": "memory",
    "process_open_fds": "files",
}


class Client(ABC):
    def __init__(
        self,
        session: aiohttp.ClientSession,
        url: str,
        model: str | None,
        api_key: str | None,
        metrics_url: str | None,
        timeout_s: float,
    ) -> None:
        self.url = url.rstrip("/")
        self.model = model or ""
        self.context: int | None = None  # tokens of prompt and answer together, if the server says
        self.timeout_s = timeout_s
        self._session = session
        self._metrics_url = metrics_url
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}

    @abstractmethod
    async def open(self) -> None:
        """Learns `model` and `context`, or raises `LoadError`."""

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def status(self) -> ClusterStatus | None:
        """Returns None if the server is not Baton, or does not answer."""

    @abstractmethod
    def _stream(self, request: Request, record: Record) -> AsyncGenerator[str]:
        """Yields the text of each chunk of the answer. Usage and failure go in `record`."""

    @abstractmethod
    async def _pool(self, request: Request, record: Record) -> None:
        """Has the prompt embedded or scored. Usage and failure go in `record`."""

    async def send(self, request: Request, record: Record, leave_after: int | None = None) -> str:
        """Fills in `record` and returns the answer. Hangs up after `leave_after` chunks, if that is given."""
        pieces = []
        # The client makes the id, so that even a request that gets no reply can be looked up.
        record.request_id = secrets.token_hex(16)
        record.max_tokens, record.sent = request.max_tokens, perf_counter()
        try:
            answer = self._stream if request.task == "generate" else self._as_one_chunk
            async with asyncio.timeout(self.timeout_s), aclosing(answer(request, record)) as stream:
                async for piece in stream:
                    record.chunks.append(perf_counter())
                    pieces.append(piece)
                    if len(pieces) == leave_after:
                        break
        except TimeoutError:
            record.fail("timeout", f"no complete answer within {self.timeout_s:g} s")
        record.ended = perf_counter()
        return "".join(pieces)

    async def _as_one_chunk(self, request: Request, record: Record) -> AsyncGenerator[str]:
        await self._pool(request, record)
        if not record.error:
            record.counted_by_server = True  # There are no output tokens for the client to count.
            yield ""

    def _headers_for(self, record: Record) -> dict[str, str]:
        return {**self._headers, "x-request-id": record.request_id or ""}

    async def process_gauges(self) -> dict[str, float]:
        """Returns gauges such as "memory/router" and "files/router", if the server exports any."""
        if not self._metrics_url:
            return {}
        try:
            _, body = await self._get(self._metrics_url)
            lines = [line for line in body.decode().splitlines() if line.startswith(tuple(PROCESS_GAUGES))]
            samples = [
                sample
                for family in text_string_to_metric_families("\n".join(lines))
                for sample in family.samples
                if sample.name in PROCESS_GAUGES
            ]
        except (aiohttp.ClientError, TimeoutError, ValueError):
            return {}
        samples = [sample for sample in samples if sample.name.startswith("baton_")] or samples
        return {f"{PROCESS_GAUGES[s.name]}/{s.labels.get('process', 'server')}": s.value for s in samples}

    async def _get(self, url: str) -> tuple[int, bytes]:
        same_host = urlsplit(url).hostname == urlsplit(self.url).hostname
        async with (
            asyncio.timeout(CONTROL_TIMEOUT_S),
            self._session.get(
                url, headers=self._headers if same_host else {}, allow_redirects=False
            ) as reply,
        ):
            return reply.status, await reply.read()


def task_of(status: ClusterStatus | None) -> str:
    """What a server's model does. Only Baton says, so any other is taken to generate."""
    task = status.settings.get("task") if status else None
    return str(task) if task in POOLING_TASKS else "generate"
