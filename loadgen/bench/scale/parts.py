"""The measurements. Each yields the rows of one table, as they are found."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from statistics import median, quantiles
from time import perf_counter

import numpy as np
import orjson
import uvloop
from tokenizers import Tokenizer

from cluster.model.hub import fetch_model
from loadgen.bench.measure import measure, warm_up
from loadgen.bench.outcome import Keep, Outcome
from loadgen.bench.scale.fake_workers import Fleet
from loadgen.bench.scale.overload import FLOODING_KEY, SECOND_KEY, Flood, Reply
from loadgen.bench.scale.rig import Rig, start_rig
from loadgen.clients import OpenAIClient, allow_many_open_files, connect
from loadgen.errors import LoadError
from loadgen.report.page import Page, Section, Table
from loadgen.report.svg import number
from loadgen.workload.plan import Workload, chat_workload, scaled
from loadgen.workload.text import Passage, Writer
from loadgen.workload.tokens import load_tokenizer
from workers.scheduling.scheduler import Scheduler
from workers.scheduling.sequence import Sequence

Row = dict[str, str | float]  # by the column's heading

PROMPT_TOKENS = 64
STREAMS, STREAMED_TOKENS, STREAMING_STEP_S = 1000, 200, 0.05
PLANNED_SEQUENCES, PLANNED_CONTEXT, PLANNED_STEPS = 256, 1024, 512
QUEUED_REQUESTS, QUEUED_TOKENS, QUEUED_BATCH_SLOTS = 4000, 4, 8
QUEUES = [(4, 100), (4, 1000), (40, 1000)]  # workers, and waiting requests
# A larger fleet gets slower steps, so the request rate and the size of a report stay the same.
QUEUED_STEP_S_PER_WORKER = 0.003
ANSWER_TOKENS, LONG_STREAMS = (500, 2000, 8000), 8
FLOODED_BATCH_SLOTS, FLOODED_TOKENS, FLOODED_QUEUE, FLOOD_S = 100, 64, 256, 30


@dataclass(frozen=True)
class Setup:
    model: str  # only its tokenizer is used
    parts: list[str]
    size: float  # multiplies the counts of streams, requests and tokens


class Bench:
    def __init__(self, setup: Setup) -> None:
        self._size = setup.size
        self._folder = fetch_model(setup.model, weights=False)
        self._counter = load_tokenizer(str(self._folder))
        story = Writer(self._counter).write([Passage("answer", 1024)], salt="")
        tokenizer = Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        self._words = tokenizer.encode(story, add_special_tokens=False).ids

    def streams(self) -> Iterator[Row]:
        streams, tokens = self._sized(STREAMS), self._sized(STREAMED_TOKENS)
        fleet = Fleet(
            4, batch_slots=streams, step_s=STREAMING_STEP_S, max_model_len=4 * PROMPT_TOKENS + tokens
        )
        with self._rig(fleet) as rig:
            warm_up(rig.urls["HTTP"], self._counter)
            for seed, (api, url) in enumerate(rig.urls.items()):
                before = rig.router.cpu_s()
                run = measure(url, self._workload(seed, streams, tokens), streams)
                cpu_s = rig.router.cpu_s() - before
                yield {
                    "API": api,
                    "Streams": streams,
                    "Tokens/s": run.output_tokens / run.duration_s,
                    "Tokens a message": run.output_tokens / sum(len(each.chunks) for each in run.records),
                    "Router, cores": cpu_s / run.duration_s,
                    "Router, µs a token": 1e6 * cpu_s / run.output_tokens,
                    "Client, cores": run.cpu_s / run.duration_s,
                }

    def planning(self) -> Iterator[Row]:
        steps = max(2, self._sized(PLANNED_STEPS))
        for waiting in (0, self._sized(1000)):
            longest = PLANNED_CONTEXT + 2 * PLANNED_SEQUENCES + steps
            scheduler = Scheduler(Fleet(2, PLANNED_SEQUENCES, 0, longest).limits("colocated"))
            for attempt_id in range(PLANNED_SEQUENCES + waiting):
                prompt = [attempt_id] * (PLANNED_CONTEXT - attempt_id % PLANNED_SEQUENCES)
                scheduler.add(Sequence(attempt_id, prompt, max_tokens=longest - PLANNED_CONTEXT), now=0)
            planning_ms: list[float] = []
            committing_ms: list[float] = []
            while len(planning_ms) < steps:
                began = perf_counter()
                plan = scheduler.plan(now=0)
                planned = perf_counter()
                scheduler.commit(plan, [[1]] * len(plan.draws))
                if plan.batch and len(plan.batch.token_ids) == len(plan.draws) == PLANNED_SEQUENCES:
                    committing_ms.append(1e3 * (perf_counter() - planned))
                    planning_ms.append(1e3 * (planned - began))
                elif not plan.batch:
                    raise LoadError(f"the scheduler never ran {PLANNED_SEQUENCES} sequences at once")
            yield {
                "Sequences": PLANNED_SEQUENCES,
                "Waiting": waiting,
                "Plan p50, ms": median(planning_ms),
                "Plan p99, ms": quantiles(planning_ms, n=100, method="inclusive")[-1],
                "Commit p50, ms": median(committing_ms),
            }

    def queues(self) -> Iterator[Row]:
        requests = self._sized(QUEUED_REQUESTS)
        for workers, waiting in QUEUES:
            fleet = Fleet(workers, QUEUED_BATCH_SLOTS, workers * QUEUED_STEP_S_PER_WORKER, 4 * PROMPT_TOKENS)
            with self._rig(fleet) as rig:
                warm_up(rig.urls["HTTP"], self._counter)
                # Each batch slot has one request running and one reserved, and neither counts as waiting.
                streams = self._sized(waiting + 2 * fleet.all_batch_slots)
                before = rig.router.cpu_s(), rig.workers.cpu_s()
                run = measure(
                    rig.urls["HTTP"], self._workload(0, requests, QUEUED_TOKENS), streams, watch=True
                )
                seen = [
                    sum(value for name, value in sample.items() if name.startswith("waiting/"))
                    for sample in run.samples.items
                ]
                yield {
                    "Workers": workers,
                    "Waiting, median": median(seen or [0]),
                    "Requests/s": requests / run.duration_s,
                    "Router, µs a request": 1e6 * (rig.router.cpu_s() - before[0]) / requests,
                    "Workers, µs a request": 1e6 * (rig.workers.cpu_s() - before[1]) / requests,
                }

    def answers(self) -> Iterator[Row]:
        lengths = [self._sized(tokens) for tokens in ANSWER_TOKENS]
        with self._rig(Fleet(2, LONG_STREAMS, 0, 4 * PROMPT_TOKENS + max(lengths))) as rig:
            warm_up(rig.urls["HTTP"], self._counter)
            for streamed in (True, False):
                for tokens in lengths:
                    url, workload = rig.urls["HTTP"], self._workload(tokens, LONG_STREAMS, tokens)
                    before = rig.router.cpu_s()
                    asyncio.run(_ask_all(url, workload, streamed))
                    cpu_s = rig.router.cpu_s() - before
                    rig.router.trace_memory()
                    asyncio.run(_ask_all(url, replace(workload, edition=1), streamed))
                    peak = rig.router.peak_bytes() / LONG_STREAMS
                    yield {
                        "Answer": "streamed" if streamed else "whole",
                        "Tokens": tokens,
                        "Router, µs a token": 1e6 * cpu_s / (LONG_STREAMS * tokens),
                        "Peak kB an answer": peak / 1e3,
                        "Peak bytes a token": peak / tokens,
                    }

    def overload(self) -> Iterator[Row]:
        fleet = Fleet(4, self._sized(FLOODED_BATCH_SLOTS), STREAMING_STEP_S, 4 * PROMPT_TOKENS)
        keys, seconds = (f"flood={FLOODING_KEY}", f"second={SECOND_KEY}"), self._sized(FLOOD_S)
        queue = max(self._sized(FLOODED_QUEUE), 2 * fleet.all_batch_slots)
        allow_many_open_files()
        with start_rig(str(self._folder), fleet, self._words, keys, queue) as rig:
            flood = Flood(rig.urls["HTTP"], self._words[:PROMPT_TOKENS], self._sized(FLOODED_TOKENS))
            capacity = uvloop.run(flood.capacity(2 * fleet.all_batch_slots, rounds=2))
            replies = uvloop.run(flood.run(capacity, seconds))
        refusals = [reply for reply in replies.flood if reply.status == 429]
        others = [reply for reply in replies.flood if reply.status != 429] + replies.health
        yield {
            "Capacity, requests/s": capacity,
            "Flood, requests/s": len(replies.flood) / seconds,
            "429s": len(refusals),
            "429 p99, ms": _p99_ms(refusals),
            "/health p99, ms": _p99_ms(replies.health),
            "Other failures": sum(reply.status != 200 for reply in others),
            "Second key's requests": len(replies.second_key),
            "Second key's failures": sum(reply.status != 200 for reply in replies.second_key),
            "Second key's TTFT p99, ms": _p99_ms(replies.second_key),
        }

    def _rig(self, fleet: Fleet) -> AbstractContextManager[Rig]:
        return start_rig(str(self._folder), fleet, self._words)

    def _sized(self, count: int) -> int:
        return scaled(count, self._size)

    def _workload(self, seed: int, requests: int, tokens: int) -> Workload:
        return chat_workload(
            self._counter, seed, requests, prompt_tokens=str(PROMPT_TOKENS), output_tokens=str(tokens)
        )


PARTS: dict[str, tuple[str, Callable[[Bench], Iterator[Row]]]] = {
    "streams": ("One router, many streams", Bench.streams),
    "planning": ("Planning a step", Bench.planning),
    "queues": ("A request's cost in CPU time", Bench.queues),
    "answers": ("Long answers", Bench.answers),
    "overload": ("Ten times capacity, on new connections", Bench.overload),
}


def run_parts(setup: Setup, say: Callable[[str], None], keep: Keep) -> None:
    bench, found = Bench(setup), dict[str, list[Row]]()
    for name in setup.parts:
        title, rows = PARTS[name]
        say(title)
        for row in rows(bench):
            found.setdefault(name, []).append(row)
            keep(_outcome(setup, found))


def _outcome(setup: Setup, found: dict[str, list[Row]]) -> Outcome:
    def cells(row: Row) -> list[str]:
        return [value if isinstance(value, str) else number(value) for value in row.values()]

    sections = [
        Section(PARTS[name][0], table=Table(list(rows[0]), list(map(cells, rows))))
        for name, rows in found.items()
    ]
    subtitle = f"A fake model with the tokenizer of {setup.model}."
    return Outcome(
        {"model": setup.model, "size": setup.size, **found},
        Page("Scale", subtitle, verdicts=[], tiles=[], notes=[], sections=sections),
    )


def _p99_ms(replies: list[Reply]) -> float | str:
    return 1e3 * float(np.percentile([reply.head_s for reply in replies], 99)) if replies else "–"


async def _ask_all(url: str, workload: Workload, streamed: bool) -> None:
    """Reads each reply without parsing it, so that the client keeps up."""
    async with connect(url) as client:
        assert isinstance(client, OpenAIClient)
        common = {"model": client.model, "stream": streamed, "ignore_eos": True}
        bodies = [
            orjson.dumps({"prompt": prompt, "max_tokens": turn.output_tokens, **common})
            for prompt, turn in zip(workload.prompts(), workload.turns, strict=True)
        ]
        for _, _, reply in await asyncio.gather(*(client.post("/v1/completions", body) for body in bodies)):
            if b'"finish_reason":"length"' not in reply:
                raise LoadError(
                    f"an answer did not reach its length: {reply[-200:].decode(errors='replace')}"
                )
