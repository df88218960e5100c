"""A cluster that speculates against one that does not, on the same requests."""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from statistics import median

from cluster.model.hub import fetch_model
from loadgen.bench.measure import metric_totals, warm_up
from loadgen.bench.outcome import Keep, Outcome, Ratio, shown
from loadgen.bench.paired import speculation_workloads as workloads
from loadgen.bench.paired.speculation_workloads import Turns
from loadgen.bench.servers import ServersUnderTest, in_turn
from loadgen.clients import Client, connect
from loadgen.errors import LoadError
from loadgen.records import Message, Record, Request
from loadgen.report.page import Page, Section, Table
from loadgen.report.svg import number
from loadgen.workload.tokens import TokenCounter, load_tokenizer

WORKLOADS = ("edit", "sampled", "dataset")
OFF, ON = "Baton --speculate off", "Baton speculating"
SCREENING_STREAMS = 32


@dataclass(frozen=True)
class Setup:
    model: str
    speculate: str
    workloads: Sequence[str]
    dataset: str | None
    streams: Sequence[int]
    pairs: int
    conversations: int
    length_scale: float
    serve_flags: Sequence[str]


@dataclass(frozen=True)
class Answer:
    request: Request  # with its history
    text: str
    record: Record


@dataclass(frozen=True)
class Trial:
    workload: str
    streams: int
    pair: int
    server: str
    requests: int
    tokens_per_s: float  # Its time includes the prompts.
    proposed: float
    accepted: float
    changed_answers: int


def compare(setup: Setup, say: Callable[[str], None], keep: Keep) -> None:
    folder = str(fetch_model(setup.model, weights=True))
    counter = load_tokenizer(folder)
    planned = {name: _conversations(setup, name, counter) for name in setup.workloads}
    kept: dict[str, list[Answer]] = {}
    loops: dict[str, int] = {}
    trials: list[Trial] = []
    with ServersUnderTest(say) as servers:
        for name, speculate in ((OFF, "off"), (ON, setup.speculate)):
            # Both see a prompt more than once, which only the prefix cache would gain from.
            servers.start_baton(
                name, [folder, *setup.serve_flags, "--no-prefix-cache", "--speculate", speculate]
            )
        with servers.turn(ON) as url:
            warm_up(url, counter)
        for name, conversations in planned.items():
            with servers.turn(OFF) as url:
                answers = asyncio.run(_converse(url, conversations, SCREENING_STREAMS))
            kept[name] = [answer for answer in answers if not workloads.is_loop(answer.text)]
            loops[name] = len(answers) - len(kept[name])
            say(f"{name}: {loops[name]} of {len(answers)} answers fell into a loop, and are left out")
            if not kept[name]:
                raise LoadError(f"every answer of the workload {name} is a loop: choose another --workload")
        for streams, name, pair in product(setup.streams, kept, range(setup.pairs)):
            for server in in_turn([OFF, ON], pair):
                with servers.turn(server) as url:
                    figures = _measure(url, _share(kept[name], streams, pair, setup.pairs), streams)
                trials.append(trial := Trial(name, streams, pair, server, *figures))
                say(f"{name}, {streams} at a time, {server}: {number(trial.tokens_per_s)} tokens/s")
            keep(_outcome(setup, trials, loops))


def _conversations(setup: Setup, name: str, counter: TokenCounter) -> list[Turns]:
    sizes = counter, setup.conversations, setup.length_scale
    if name != "dataset":
        return {"edit": workloads.editing, "sampled": workloads.sampled}[name](*sizes)
    if not setup.dataset:
        raise LoadError("--workload dataset needs a file of prompts in --dataset")
    return workloads.from_file(Path(setup.dataset), *sizes)


def _share(answers: list[Answer], streams: int, pair: int, pairs: int) -> list[Answer]:
    """A pair takes every n-th request, and goes round again if it has too few to fill its streams."""
    turns = [answers[(start + pair) % pairs :: pairs] for start in range(pairs)]
    order = [answer for turn in turns for answer in turn]
    return [order[n % len(order)] for n in range(max(len(turns[0]), streams))]


def _measure(url: str, expected: list[Answer], streams: int) -> tuple[int, float, float, float, int]:
    before, began = metric_totals(url), time.perf_counter()
    answers = asyncio.run(_converse(url, [(each.request,) for each in expected], streams))
    seconds, after = time.perf_counter() - began, metric_totals(url)
    proposed, accepted = (
        after[name] - before[name]
        for name in ("baton_speculative_proposed_tokens_total", "baton_speculative_accepted_tokens_total")
    )
    changed = sum(new.text != old.text for new, old in zip(answers, expected, strict=True))
    return (
        len(answers),
        sum(each.record.output_tokens for each in answers) / seconds,
        proposed,
        accepted,
        changed,
    )


async def _converse(url: str, conversations: list[Turns], streams: int) -> list[Answer]:
    """Returns the answers in the order of the conversations."""
    answers: list[list[Answer]] = [[] for _ in conversations]

    async def user(client: Client, queue: Iterator[tuple[Turns, list[Answer]]]) -> None:
        for turns, own in queue:
            for request in turns:
                if own:
                    history = (*own[-1].request.prompt, Message("assistant", own[-1].text), *request.prompt)
                    request = replace(request, prompt=history)
                record = Record(scheduled=time.perf_counter())
                own.append(Answer(request, await client.send(request, record), record))
                if record.error:
                    raise LoadError(f"a request failed, so the run is no measurement: {record.detail}")

    async with connect(url) as client:
        queue = zip(conversations, answers, strict=True)
        await asyncio.gather(*(user(client, queue) for _ in range(streams)))
    return [answer for own in answers for answer in own]


def _outcome(setup: Setup, trials: list[Trial], loops: Mapping[str, int]) -> Outcome:
    comparisons, rows = [], []
    for name, streams in dict.fromkeys((trial.workload, trial.streams) for trial in trials):
        own = [trial for trial in trials if (trial.workload, trial.streams) == (name, streams)]
        off, on = ([trial.tokens_per_s for trial in own if trial.server == side] for side in (OFF, ON))
        ratio, proposed = Ratio.of(on, off), sum(trial.proposed for trial in own)
        acceptance = sum(trial.accepted for trial in own) / proposed if proposed else None
        comparisons.append(
            {"workload": name, "streams": streams, "ratio": ratio and asdict(ratio), "acceptance": acceptance}
        )
        accepted = "–" if acceptance is None else f"{acceptance:.0%} of {proposed:,.0f}"
        rows.append([name, str(streams), number(median(off)), number(median(on)), shown(ratio), accepted])
    changed = sum(trial.changed_answers for trial in trials)
    notes = [f"{count} answers of the workload {name} were loops." for name, count in loops.items() if count]
    notes.append(
        f"{changed:,} of {sum(trial.requests for trial in trials):,} answers differed from the first."
    )
    table = Table(["Workload", "Streams", "Off, tokens/s", "On, tokens/s", "Ratio (range)", "Accepted"], rows)
    subtitle = f"{setup.model}, {' '.join(setup.serve_flags)}. Medians of {setup.pairs} pairs."
    return Outcome(
        {
            "setup": asdict(setup),
            "loops": loops,
            "comparisons": comparisons,
            "trials": list(map(asdict, trials)),
        },
        Page(
            "Speculation", subtitle, [], [], notes, [Section(f"--speculate {setup.speculate}", table=table)]
        ),
    )
