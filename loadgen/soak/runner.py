"""The soak test itself.

It runs in rounds. Each sends the same lengths in new words, then lets the server fall idle and reads its
gauges, so that one round compares with another. Nothing is kept of a request once its round is over.
"""

import asyncio
import math
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from time import perf_counter

from loadgen.clients import Client
from loadgen.load.summary import latencies_ms, spread
from loadgen.load.watch import Sample, Thinned
from loadgen.records import Record, Request
from loadgen.signals import until
from loadgen.soak.canaries import Canaries
from loadgen.soak.chaos import Chaos
from loadgen.soak.config import SoakConfig
from loadgen.soak.pools import HostPools
from loadgen.workload.plan import chat_workload
from loadgen.workload.tokens import TokenCounter

ROUNDS = 20
MAX_ROUND_S = 60
PLANNED_LENGTHS = 1024
# Every round sends its requests in this pattern. Each kind comes early, so even a short round has them all.
MIX: tuple[str, ...] = ("canary", "normal", "cancel", "bad", *["normal"] * 3, "canary", *["normal"] * 4)
MIX += ("cancel", "canary", *["normal"] * 6)
# Only a canary shows whether an answer that was resumed is still right.
CHAOS_MIX = tuple("canary" if kind == "normal" and place % 2 else kind for place, kind in enumerate(MIX))
REFUSED = ("http_429", "grpc_resource_exhausted")
REJECTED = ("http_400", "http_422", "grpc_invalid_argument")
BACK_OFF_S = 0.25
SETTLE_POLL_S = 0.05
POOL_SAMPLE_S = 0.25


class Soak:
    def __init__(
        self, config: SoakConfig, client: Client, counter: TokenCounter, chaos: Chaos | None = None
    ) -> None:
        self.config, self.client, self.chaos = config, client, chaos
        self._mix = CHAOS_MIX if chaos else MIX
        workload = chat_workload(
            counter,
            config.seed,
            PLANNED_LENGTHS,
            prompt_tokens=config.prompt_tokens,
            output_tokens=config.output_tokens,
        )
        self._context = config.max_model_len or client.context
        self._workload = workload.fitted(self._context) if self._context else workload
        self._turns = self._workload.turns
        self._draw = random.Random(f"soak/{config.seed}")
        self._editions = count(1)
        self._pools = HostPools()
        self._start = perf_counter()
        self._end: float | None = None
        self.finished = False
        self.canaries = Canaries(self._workload.writer, config.seed)
        self.counts = Counter[str]()
        self.faults = Counter[str]()  # by check
        self.first_fault: dict[str, str] = {}
        self.rounds = Thinned[Sample]()
        self.rounds_done = 0
        self.output_tokens = 0

    @property
    def elapsed_s(self) -> float:
        return (self._end or perf_counter()) - self._start

    async def run(
        self, stop: asyncio.Event | None = None, after_round: Callable[[], object] = lambda: None
    ) -> None:
        try:
            await until(stop, self._run(after_round))
        finally:
            self._end = perf_counter()

    async def _run(self, after_round: Callable[[], object]) -> None:
        status = await self.client.status()
        dtypes = {worker.dtype for worker in status.workers if worker.dtype} if status else set()
        self.canaries.exact, self.canaries.salted = dtypes == {"float32"}, status is not None
        await self.canaries.learn(self.client)
        self._start = perf_counter()
        work = [
            self._rounds(after_round),
            *([self.chaos.run(self.client, self._start)] if self.chaos else []),
        ]
        tasks = [asyncio.create_task(each) for each in work]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    def _seconds_left(self) -> float:
        """A chaos soak runs on until it has recovered from its last fault."""
        return math.inf if self.chaos and not self.chaos.done else self.config.duration - self.elapsed_s

    async def _rounds(self, after_round: Callable[[], object]) -> None:
        round_s = min(self.config.duration / ROUNDS, MAX_ROUND_S)
        while (left := self._seconds_left()) > 0:
            reading = await self._round(min(round_s, left))
            if left < round_s:  # A short last round has other lengths, so its latencies do not compare.
                reading = {}
            reading |= await self._idle_gauges()
            reading |= self._pools.end_round(reading)
            self.rounds.add({"t": round(self.elapsed_s, 3), **reading})
            self.rounds_done += 1
            after_round()
            if (self.faults or (self.chaos and self.chaos.problems)) and not self.config.keep_going:
                break
        self.finished = self._seconds_left() <= 0

    async def _round(self, seconds: float) -> Sample:
        async def user(numbers: Iterator[int]) -> None:
            while perf_counter() < began + seconds:
                if record := await self._one(next(numbers)):
                    records.append(record)

        began, numbers, records = perf_counter(), count(), list[Record]()
        async with asyncio.TaskGroup() as group:
            watcher = group.create_task(self._watch_pools())
            await asyncio.wait([group.create_task(user(numbers)) for _ in range(self.config.concurrency)])
            watcher.cancel()
        reading = {
            "tokens_per_s/": sum(record.output_tokens for record in records) / (perf_counter() - began)
        }
        for name, values in latencies_ms(records).items():
            figures = spread(values)
            reading |= {f"{name}/{p}": figure for p in ("p50", "p99") if (figure := figures[p]) is not None}
        return reading

    async def _watch_pools(self) -> None:
        while True:
            if status := await self.client.status():
                self._pools.observe(status)
            await asyncio.sleep(POOL_SAMPLE_S)

    async def _one(self, number: int) -> Record | None:
        """Sends a round's `number`th request. Returns its record if it is an ordinary one that succeeded."""
        kind = self._mix[number % len(self._mix)]
        workload = replace(self._workload, edition=next(self._editions))
        request = workload.request(self._turns[number % len(self._turns)])
        record = Record(scheduled=perf_counter())
        if kind == "canary":
            canary, request = self.canaries.next()
            answer = await self.client.send(request, record)
            if not record.error and (reason := self.canaries.judge(canary, answer)):
                self._fault("corruption", reason)
        elif kind == "cancel":
            await self._abandon(request, record)
        elif kind == "bad":
            await self.client.send(self._make_invalid(request), record, leave_after=1)
            if record.error in REJECTED or not record.error:
                self.counts["bad" if record.error else "bad_accepted"] += 1
                return None
        else:
            await self.client.send(request, record)
        if self.chaos:
            self.chaos.observe(record, canary=kind == "canary")
        if record.error:
            self.counts["refused" if record.error in REFUSED else "lost"] += 1
            if record.error not in REFUSED:
                cause = f"{record.error}: {record.detail} (X-Request-Id {record.request_id})"
                self._fault("lost", f"a {kind} request ended in {cause}")
            await asyncio.sleep(BACK_OFF_S)
            return None
        if kind != "cancel" and _miscounted(record):
            self.counts["lost"] += 1
            self._fault(
                "lost", f"an answer had {record.output_tokens} tokens instead of {request.max_tokens}"
            )
            return None
        self.counts[kind] += 1
        self.output_tokens += record.output_tokens
        return record if kind == "normal" else None

    async def _abandon(self, request: Request, record: Record) -> None:
        """Hangs up in mid-answer, or after 1 to 500 ms: in the queue, the prefill or the transfer."""
        patience = 0.001 * 500 ** self._draw.random() if self._draw.random() < 0.5 else None
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self.client.send(
                    request, record, self._draw.randint(1, max(1, request.max_tokens // 2))
                )

    def _make_invalid(self, request: Request) -> Request:
        invalid = [
            replace(request, temperature=-1),
            replace(request, top_p=2),
            replace(request, max_tokens=-5),
            replace(request, prompt=""),
        ]
        if self._context:
            invalid.append(replace(request, max_tokens=2**30))
        return self._draw.choice(invalid)

    async def _idle_gauges(self) -> Sample:
        # Status lags by a heartbeat, and cancelled work may hold pages until its lease ends.
        deadline = perf_counter() + self.config.settle
        while status := await self.client.status():
            holders = {worker.id: worker.kv_pages_held for worker in status.workers if worker.kv_pages_held}
            if not holders or perf_counter() > deadline:
                if holders:
                    held = ", ".join(f"{name} holds {pages}" for name, pages in holders.items())
                    self._fault("pages", f"after {self.config.settle:g} s of idling, {held}")
                return {"pages/": sum(holders.values()), **await self.client.process_gauges()}
            await asyncio.sleep(SETTLE_POLL_S)
        return await self.client.process_gauges()

    def _fault(self, check: str, reason: str) -> None:
        self.faults[check] += 1
        self.first_fault.setdefault(check, f"at {self.elapsed_s:,.0f} s, {reason}")


def _miscounted(record: Record) -> bool:
    ran_to_limit = record.counted_by_server and record.finish_reason == "length"
    return ran_to_limit and record.output_tokens != record.max_tokens
