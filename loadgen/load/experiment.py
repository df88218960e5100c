"""What `baton load` does: plan a workload from the settings, then run it once or sweep its rate."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import TypedDict

from loadgen.clients import Client
from loadgen.errors import LoadError
from loadgen.load.config import MAX_REQUESTS, LoadConfig, WorkloadConfig
from loadgen.load.driver import Run, run_workload
from loadgen.load.summary import Spread, Summary, Targets, spread, summarise
from loadgen.records import POOLING_TASKS
from loadgen.workload.arrivals import arrival_times
from loadgen.workload.files import read_trace
from loadgen.workload.lengths import CHAT_REQUESTS
from loadgen.workload.plan import Workload, chat_workload
from loadgen.workload.prompts import read_prompts
from loadgen.workload.text import Writer
from loadgen.workload.tokens import TokenCounter

GOOD_FRACTION = 0.9
SWEEP_PRECISION = 1.1
SWEEP_START_RATE = 1.0
SWEEP_STEP_S = 30
SWEEP_STEP_REQUESTS = 20  # the fewest in a step
WARMUP_EDITION = -1


class Outline(TypedDict):
    """A workload as planned. Lengths are of each request's new text."""

    source: str
    loop: str
    requests: int
    prompt_tokens: Spread
    output_tokens: Spread
    total_prompt_tokens: int
    total_output_tokens: int
    repeated_prefix_fraction: float
    span_s: float | None
    offered_rate: float | None
    context: int | None
    clipped: int
    skipped: int


@dataclass(frozen=True)
class Step:
    outline: Outline
    run: Run
    summary: Summary

    @property
    def passed(self) -> bool:
        return self.complete and self.summary["good_fraction"] >= GOOD_FRACTION

    @property
    def complete(self) -> bool:
        return len(self.run.records) == self.run.planned


def plan(config: WorkloadConfig, counter: TokenCounter, context: int | None, edition: int = 0) -> Workload:
    rate = config.rate or (SWEEP_START_RATE if config.sweep else None)
    count = config.requests
    if rate and config.duration:
        count = math.ceil(min(rate * config.duration / (config.time_scale or 1), MAX_REQUESTS + 1))
    elif rate and config.sweep and not count:
        count = max(SWEEP_STEP_REQUESTS, math.ceil(rate * SWEEP_STEP_S))
    if count and count > MAX_REQUESTS:
        raise LoadError(f"a run holds at most {MAX_REQUESTS:,} requests: for longer ones use `baton soak`")
    if config.trace:
        workload = Workload(
            read_trace(config.trace, count, config.length_scale), Writer(counter), config.seed
        )
    elif config.prompts:
        prompts = read_prompts(config.prompts, counter, config.output_tokens, config.seed, count)
        workload = Workload(prompts, Writer(counter), config.seed)
    else:
        workload = chat_workload(
            counter,
            config.seed,
            count or CHAT_REQUESTS,
            prompt_tokens=config.prompt_tokens,
            output_tokens=config.output_tokens,
            length_scale=config.length_scale,
            prefix_tokens=config.prefix_tokens,
            prefixes=config.prefixes,
            turns=config.turns,
        )
    if config.duration and not rate:
        early = [
            each for each in workload.conversations if each.arrival_s * config.time_scale < config.duration
        ]
        workload = replace(workload, conversations=early)
    workload = replace(
        workload, chat=workload.chat or config.chat, ignore_eos=config.ignore_eos, edition=edition
    )
    if isinstance(config, LoadConfig) and config.task in POOLING_TASKS:
        workload = workload.pooled(config.task)
    if context:
        workload = workload.fitted(context)
    times = [conversation.arrival_s for conversation in workload.conversations]
    if rate:
        times = arrival_times(
            config.arrivals, rate * len(times) / len(workload.turns), len(times), config.seed
        )
    return workload.arriving_at([time * config.time_scale for time in times])


def outline(config: WorkloadConfig, workload: Workload, context: int | None) -> Outline:
    turns, starts = workload.turns, len(workload.conversations)
    span = None if config.streams else workload.conversations[-1].arrival_s
    prompt_tokens = sum(turn.prompt_tokens for turn in turns)
    file = config.trace or config.prompts
    arrivals = f"{config.arrivals} arrivals" if config.rate or config.sweep else "the trace's arrivals"
    if config.concurrency:
        arrivals += f", at most {config.concurrency} at a time"
    return Outline(
        source=file.name if file else "generated text" + f", {config.turns} turns" * (config.turns > 1),
        loop=f"closed, {config.streams} at a time" if config.streams else f"open, {arrivals}",
        requests=len(turns),
        prompt_tokens=spread([turn.prompt_tokens for turn in turns]),
        output_tokens=spread([turn.output_tokens for turn in turns]),
        total_prompt_tokens=prompt_tokens,
        total_output_tokens=sum(turn.output_tokens for turn in turns),
        repeated_prefix_fraction=workload.repeated_prefix_tokens() / max(1, prompt_tokens),
        span_s=span,
        offered_rate=round((starts - 1) / span * len(turns) / starts, 6) if span else None,
        context=context,
        clipped=workload.clipped,
        skipped=workload.skipped,
    )


def workload_notes(config: WorkloadConfig, workload: Workload, context: int | None) -> list[str]:
    notes, turns = [], workload.turns
    if workload.clipped:
        notes.append(
            f"Shortened to fit the context of {context:,} tokens: {workload.clipped:,} of the requests."
        )
    if workload.skipped:
        notes.append(
            f"Left out as over the context of {context:,} tokens: {workload.skipped:,} of the requests."
        )
    if config.trace and not context:
        notes.append("The context limit is unknown, so no row was shortened: --max-model-len sets it.")
    if config.trace and (config.requests or 0) > len(turns) + workload.skipped:
        notes.append(f"The trace has only {len(turns) + workload.skipped:,} rows.")
    openings = [conversation.turns[0].verbatim for conversation in workload.conversations]
    if config.prompts and (repeats := len(openings) - len(set(openings))):
        notes.append(f"{repeats:,} prompts repeat an earlier one, which a prefix cache serves quickly.")
    if config.prompts and workload.edition:
        notes.append("Each step put a new sentence before the file's prompts, to defeat the prefix cache.")
    return notes


async def run_experiment(
    config: LoadConfig,
    client: Client,
    counter: TokenCounter,
    stop: asyncio.Event | None = None,
    progress: Callable[[str, Run], None] = lambda *_: None,
) -> list[Step]:
    """Returns the one step of a plain run, or a sweep's steps in the order in which they ran."""
    context = config.max_model_len or client.context
    targets = Targets(config.slo_ttft_ms or None, config.slo_tpot_ms or None, config.slo_e2e_ms or None)

    async def measure(title: str, config: LoadConfig, edition: int) -> Step:
        workload = plan(config, counter, context, edition)
        run = await run_workload(
            client,
            workload,
            concurrency=config.streams,
            max_in_flight=config.concurrency,
            think_s=config.think_time,
            stop=stop,
            progress=lambda run: progress(title, run),
        )
        summary = summarise(run, targets)
        summary["notes"] += workload_notes(config, workload, context)
        return Step(outline(config, workload, context), run, summary)

    if config.warmup:
        warmup = plan(config, counter, context, WARMUP_EDITION)
        warmup = replace(warmup, conversations=list(islice(cycle(warmup.conversations), config.warmup)))
        await run_workload(client, warmup, concurrency=config.streams or 1, watch=False, stop=stop)
    if not config.sweep:
        return [await measure("Load", config, 0)]

    steps: list[Step] = []
    verdicts: dict[float, bool] = {}
    rate: float | None = config.rate or SWEEP_START_RATE
    while rate and len(steps) < config.sweep_steps:
        step = await measure(
            f"Step {len(steps) + 1}, {rate:.3g}/s", replace(config, rate=rate), len(steps) + 1
        )
        step.outline["offered_rate"] = rate
        if step.passed and (step.outline["span_s"] or 0) * 1000 < 5 * (step.summary["e2e_ms"]["p50"] or 0):
            step.summary["notes"].append(
                "Arrivals lasted less than five requests' time, too short for a queue to build, so this rate "
                "may not be sustainable: use a longer --duration."
            )
        steps.append(step)
        if not step.complete or (step.run.failed == step.run.planned and len(steps) == 1):
            break
        verdicts[rate] = step.passed
        rate = next_rate(verdicts)
    return steps


def next_rate(verdicts: dict[float, bool]) -> float | None:
    """Doubles or halves until one rate passes and one fails, then bisects. Returns None when done."""
    passed = max((rate for rate, good in verdicts.items() if good), default=None)
    failed = min((rate for rate, good in verdicts.items() if not good), default=None)
    if passed and failed:
        return math.sqrt(passed * failed) if failed / passed > SWEEP_PRECISION else None
    return passed * 2 if passed else min(verdicts) / 2
