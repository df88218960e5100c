"""Sending a workload, in a closed or an open loop."""

import asyncio
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import perf_counter, process_time

from loadgen.clients import Client
from loadgen.load.watch import Sample, Thinned, cluster_gauges
from loadgen.records import Message, Record
from loadgen.signals import until
from loadgen.workload.plan import Conversation, Workload

SAMPLE_INTERVAL_S = 0.5
STALL_PROBE_S = 0.05


@dataclass
class Run:
    """A run's measurements so far. Requests that are in flight when it is stopped get no record."""

    planned: int
    records: list[Record] = field(default_factory=list)  # in order of ending
    samples: Thinned[Sample] = field(default_factory=Thinned)
    stalls: Thinned[float] = field(default_factory=lambda: Thinned(4096))  # how late our timers fired
    in_flight: int = 0
    held_back: bool = False  # an arrival had to wait for `max_in_flight`
    failed: int = 0
    output_tokens: int = 0
    duration_s: float = 0.0
    cpu_s: float = 0.0


async def run_workload(
    client: Client,
    workload: Workload,
    *,
    concurrency: int | None = None,
    max_in_flight: int | None = None,
    think_s: float = 0.0,
    watch: bool = True,
    stop: asyncio.Event | None = None,
    progress: Callable[[Run], None] | None = None,
) -> Run:
    """Runs a closed loop of `concurrency` streams, or else an open loop that follows each `arrival_s`.

    An open loop's arrivals wait while `max_in_flight` are open, and the wait counts as latency.
    `watch` samples the server's queues and pools meanwhile.
    """
    driver = _Driver(client, workload, think_s)
    cpu_before = process_time()
    watchers = [
        asyncio.create_task(driver.time_stalls()),
        asyncio.create_task(driver.sample(watch, progress)),
    ]
    try:
        await until(stop, driver.closed_loop(concurrency) if concurrency else driver.open_loop(max_in_flight))
    finally:
        driver.run.duration_s = perf_counter() - driver.start
        driver.run.cpu_s = process_time() - cpu_before
        for watcher in watchers:
            watcher.cancel()
        await asyncio.wait(watchers)
    return driver.run


class _Driver:
    def __init__(self, client: Client, workload: Workload, think_s: float) -> None:
        self.client, self.workload, self.think_s = client, workload, think_s
        self.run = Run(planned=len(workload.turns))
        self.start = perf_counter()

    async def closed_loop(self, concurrency: int) -> None:
        async def user(queue: Iterator[Conversation]) -> None:
            for conversation in queue:
                await self._converse(conversation, None)

        queue = iter(self.workload.conversations)
        async with asyncio.TaskGroup() as group:
            for _ in range(min(concurrency, len(self.workload.conversations))):
                group.create_task(user(queue))

    async def open_loop(self, max_in_flight: int | None) -> None:
        permits = asyncio.Semaphore(max_in_flight or len(self.workload.conversations))
        async with asyncio.TaskGroup() as group:
            for conversation in self.workload.conversations:
                due = self.start + conversation.arrival_s
                await asyncio.sleep(due - perf_counter())
                self.run.held_back |= permits.locked()
                await permits.acquire()
                task = group.create_task(self._converse(conversation, due))
                task.add_done_callback(lambda _: permits.release())

    async def _converse(self, conversation: Conversation, due: float | None) -> None:
        history: tuple[Message, ...] = ()
        history_tokens = 0
        for index, turn in enumerate(conversation.turns):
            if index:
                due = perf_counter() + self.think_s
                await asyncio.sleep(self.think_s)
            request = self.workload.request(turn, history)
            record = Record(scheduled=due or perf_counter())
            self.run.in_flight += 1
            answer = await self.client.send(request, record)
            self.run.in_flight -= 1
            if not record.counted_by_server:
                counter = self.workload.writer.counter
                counted = counter.count(answer) if counter.name else 0
                record.output_tokens = max(counted, len(record.chunks))
            record.prompt_tokens = record.prompt_tokens or history_tokens + turn.prompt_tokens
            if not record.error and not isinstance(request.prompt, str):
                history = (*request.prompt, Message("assistant", answer))
                history_tokens += turn.prompt_tokens + record.output_tokens
            self._keep(record)

    def _keep(self, record: Record) -> None:
        record.scheduled -= self.start
        record.sent -= self.start
        record.ended -= self.start
        record.chunks = array("d", [at - self.start for at in record.chunks])
        self.run.records.append(record)
        self.run.failed += bool(record.error)
        self.run.output_tokens += 0 if record.error else record.output_tokens

    async def time_stalls(self) -> None:
        """Measures how late timers fire: a busy client stamps chunks late, which looks like a slow server."""
        while True:
            due = perf_counter() + STALL_PROBE_S
            await asyncio.sleep(STALL_PROBE_S)
            self.run.stalls.add(max(0.0, perf_counter() - due))

    async def sample(self, watch: bool, progress: Callable[[Run], None] | None) -> None:
        while True:
            gauges = cluster_gauges(await self.client.status()) if watch else {}
            self.run.duration_s = perf_counter() - self.start
            if gauges:
                self.run.samples.add({"t": round(self.run.duration_s, 3), **gauges})
            if progress:
                progress(self.run)
            await asyncio.sleep(SAMPLE_INTERVAL_S)
