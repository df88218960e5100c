"""Baton against other OpenAI-compatible servers, on the chat workload."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median

from cluster.model.hub import fetch_model
from cluster.model.spec import read_model_spec
from loadgen.bench.measure import measure, warm_up
from loadgen.bench.outcome import Keep, Outcome, Ratio, cache_notes, shown
from loadgen.bench.paired.floors import Allowed, Machine, allowed, measure_machine
from loadgen.bench.servers import PORT, ServersUnderTest, in_turn, speculation_note
from loadgen.errors import LoadError
from loadgen.load.summary import Summary, summarise
from loadgen.report.page import Page, Section, Table
from loadgen.report.svg import number
from loadgen.workload.plan import Workload, chat_workload
from loadgen.workload.tokens import TokenCounter, load_tokenizer

COLOCATED, DEFAULT = "Baton --colocated 1", "Baton 1 prefill + 1 decode"
FLAGS = {COLOCATED: ["--colocated", "1"], DEFAULT: []}
# Each row's cluster, and whether it has one stream rather than many.
ROWS = {
    "colocated": (COLOCATED, False),
    "single": (COLOCATED, True),
    "default": (DEFAULT, False),
    "default-single": (DEFAULT, True),
}
# peers.json records each measure by its key here. People see its label.
LABELS = {"tokens/s": "tokens/s", "gap p99, ms": "ITL p99, ms", "first token p50, ms": "TTFT p50, ms"}
MEASURES: dict[str, Callable[[Summary], float]] = {
    "tokens/s": lambda summary: summary["output_tokens_per_s"],
    "gap p99, ms": lambda summary: summary["itl_ms"]["p99"] or 0,
    "first token p50, ms": lambda summary: summary["ttft_ms"]["p50"] or 0,
}


@dataclass(frozen=True)
class Setup:
    model: str
    peers: Mapping[str, str]  # name: command
    rows: Sequence[str]
    pairs: int
    streams: int
    requests: int
    single_requests: int
    length_scale: float
    dtype: str
    serve_flags: Sequence[str]

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def contests(self) -> list[tuple[str, int]]:
        """Each row's cluster and streams."""
        rows = [ROWS[row] for row in self.rows]
        return list(dict.fromkeys((server, 1 if single else self.streams) for server, single in rows))


@dataclass(frozen=True)
class Trial:
    pair: int
    server: str
    streams: int
    summary: Summary


@dataclass(frozen=True)
class Comparison:
    baton: str
    peer: str
    streams: int
    measure: str
    baton_median: float
    peer_median: float
    ratio: Ratio | None


def name_peers(given: Sequence[str]) -> dict[str, str]:
    """Returns the commands by name. Each peer is given as `COMMAND` or `NAME: COMMAND`."""
    peers = {}
    for text in given:
        named = re.fullmatch(r"(\w[\w.-]*): +(.*)", text, re.DOTALL)
        name, command = named.groups() if named else ("peer", text)
        if PORT not in command:
            raise LoadError(f"--peer {text!r} must hold {PORT}, where the port to listen on goes")
        if name in peers:
            raise LoadError(f"two peers are named {name}: write each as 'NAME: COMMAND'")
        peers[name] = command
    return peers


def compare(setup: Setup, logs: Path, say: Callable[[str], None], keep: Keep) -> None:
    folder = fetch_model(setup.model, weights=True)
    spec, counter = read_model_spec(folder), load_tokenizer(str(folder))
    clusters = list(dict.fromkeys(server for server, _ in setup.contests))
    widths = list(dict.fromkeys(streams for _, streams in setup.contests))
    loads = {name: [streams for server, streams in setup.contests if server == name] for name in clusters}
    loads |= dict.fromkeys(setup.peers, widths)
    order = [clusters[0], *setup.peers, *clusters[1:]]  # A peer's turn is next to both of Baton's.
    trials: list[Trial] = []
    floors: dict[int, list[Allowed]] = {streams: [] for streams in widths}
    with ServersUnderTest(say) as servers:
        with servers.starting_peers(setup.peers, logs):
            for name in clusters:
                common = [str(folder), "--device", "cpu", "--dtype", setup.dtype, *setup.serve_flags]
                servers.start_baton(name, common + FLAGS[name])
        machine = measure_machine()
        for pair in range(setup.pairs):
            workloads = {streams: _workload(setup, counter, pair, streams) for streams in widths}
            for name in in_turn(order, pair):
                with servers.turn(name) as url:
                    if not pair:
                        warm_up(url, counter)
                    for streams in loads[name]:
                        summary = summarise(measure(url, workloads[streams], streams))
                        trials.append(Trial(pair, name, streams, summary))
                        figures = "; ".join(
                            f"{LABELS[what]} {number(of(summary))}" for what, of in MEASURES.items()
                        )
                        say(f"pair {pair + 1}, {name}, {streams} at a time: {figures}")
            for streams, workload in workloads.items():
                floors[streams].append(allowed(machine, spec, setup.itemsize, workload.turns, streams))
            keep(_outcome(setup, trials, machine, floors))


def comparisons(setup: Setup, trials: Sequence[Trial]) -> list[Comparison]:
    def values(server: str, streams: int, measure: str) -> list[float]:
        return [MEASURES[measure](t.summary) for t in trials if (t.server, t.streams) == (server, streams)]

    found = []
    for peer in setup.peers:
        for server, streams in setup.contests:
            for what in MEASURES:
                ours, theirs = values(server, streams, what), values(peer, streams, what)
                if not theirs:
                    continue
                ratio = Ratio.of(ours, theirs)
                found.append(Comparison(server, peer, streams, what, median(ours), median(theirs), ratio))
    return found


def _workload(setup: Setup, counter: TokenCounter, pair: int, streams: int) -> Workload:
    """The seed and the edition both change the words, so no server sees a prompt twice."""
    requests = setup.single_requests if streams == 1 else setup.requests
    return replace(chat_workload(counter, pair, requests, length_scale=setup.length_scale), edition=streams)


def _outcome(
    setup: Setup, trials: list[Trial], machine: Machine, floors: dict[int, list[Allowed]]
) -> Outcome:
    found = comparisons(setup, trials)
    typical = {
        streams: Allowed(*map(median, zip(*(asdict(each).values() for each in pairs), strict=True)))
        for streams, pairs in floors.items()
    }
    sections = [_against(peer, [each for each in found if each.peer == peer]) for peer in setup.peers]
    sections += _default_against_colocated(setup, trials)
    sections.append(_floors(machine, typical, setup.itemsize))
    notes = cache_notes(trial.summary for trial in trials)
    totals = {(t.pair, t.streams, t.summary["output_tokens"]) for t in trials}
    if len(totals) > len({(t.pair, t.streams) for t in trials}):
        notes.append("The servers' answers differed in length, so one of them does not honour ignore_eos.")
    notes.append(speculation_note(setup.serve_flags))
    subtitle = f"{setup.model}. Medians of {trials[-1].pair + 1} pairs; a ratio is Baton's over the peer's."
    return Outcome(
        {
            "setup": asdict(setup),
            "machine": asdict(machine),
            "allowed_tokens_per_s": [
                {"streams": streams, **asdict(each)} for streams, each in typical.items()
            ],
            "comparisons": list(map(asdict, found)),
            "trials": list(map(asdict, trials)),
        },
        Page("Baton and its peers", subtitle, verdicts=[], tiles=[], notes=notes, sections=sections),
    )


def _against(peer: str, found: list[Comparison]) -> Section:
    rows = [
        [
            f"{each.baton.removeprefix('Baton ')}, {each.streams} at a time: {LABELS[each.measure]}",
            number(each.baton_median),
            number(each.peer_median),
            shown(each.ratio),
        ]
        for each in found
    ]
    return Section(f"Against {peer}", table=Table(["", "Baton", peer, "Ratio (range)"], rows))


def _default_against_colocated(setup: Setup, trials: list[Trial]) -> list[Section]:
    clusters_as_peers = replace(setup, peers={COLOCATED: ""})
    found = [each for each in comparisons(clusters_as_peers, trials) if each.baton == DEFAULT]
    return [_against(COLOCATED, found)] if found else []


def _floors(machine: Machine, typical: dict[int, Allowed], itemsize: int) -> Section:
    title = (
        f"Tokens/s that {machine.read_bytes_per_s / 1e9:.1f} GB/s of memory and "
        f"{machine.operations_per_s / 1e9:.0f} GFLOP/s of matmul allow, with {8 * itemsize}-bit weights"
    )
    rows = [[str(streams), *map(number, asdict(each).values())] for streams, each in typical.items()]
    return Section(title, table=Table(["Streams", "Memory", "Matmul", "Both"], rows))
