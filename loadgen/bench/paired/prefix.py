"""TTFT behind a long prefix, when the prefix is new and when it is cached."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from statistics import median
from tempfile import TemporaryDirectory

from cluster.model.hub import fetch_model
from loadgen.bench.measure import measure, warm_up
from loadgen.bench.outcome import Keep, Outcome, Ratio, shown
from loadgen.bench.servers import ServersUnderTest
from loadgen.records import Record
from loadgen.report.page import Page, Section, Table
from loadgen.report.svg import number
from loadgen.workload.plan import Workload, chat_workload
from loadgen.workload.tokens import TokenCounter, load_tokenizer

OUTPUT_TOKENS = 4  # An answer of one token would need no KV transfer.


@dataclass(frozen=True)
class Setup:
    model: str
    prefix_tokens: int
    suffix_tokens: int
    pairs: int
    serve_flags: Sequence[str]
    restart: bool = False


@dataclass(frozen=True)
class Pair:
    cold_ms: float
    warm_ms: float
    cold_cached_tokens: int
    warm_cached_tokens: int


def compare(setup: Setup, say: Callable[[str], None], keep: Keep) -> None:
    folder = str(fetch_model(setup.model, weights=True))
    if setup.restart:
        with TemporaryDirectory() as disk:
            _across_restarts(setup, [folder, "--kv-disk", disk], load_tokenizer(folder), say, keep)
        return
    with ServersUnderTest(say) as servers:
        servers.start_baton("Baton", [folder, *setup.serve_flags])
        with servers.turn("Baton") as url:
            take_pairs(setup, url, load_tokenizer(folder), say, keep)


def take_pairs(setup: Setup, url: str, counter: TokenCounter, say: Callable[[str], None], keep: Keep) -> None:
    """A pair is two requests, one after the other, with a prefix of their own and different endings."""
    warm_up(url, counter)
    pairs: list[Pair] = []
    for seed in range(setup.pairs):
        cold, warm = measure(url, _workload(setup, counter, seed), streams=1).records
        pairs.append(_pair(cold, warm, seed, say))
        keep(_outcome(setup, pairs))


def _across_restarts(
    setup: Setup, arguments: list[str], counter: TokenCounter, say: Callable[[str], None], keep: Keep
) -> None:
    """Each cluster gets the second request of one pair, and then the first of the next."""
    pairs: list[Pair] = []
    cold: Record | None = None

    def send(url: str, seed: int, which: int) -> Record:
        workload = _workload(setup, counter, seed)
        return measure(
            url, replace(workload, conversations=[workload.conversations[which]]), streams=1
        ).records[0]

    for seed in range(setup.pairs + 1):
        with ServersUnderTest(say) as servers:
            servers.start_baton("Baton", [*arguments, *setup.serve_flags])
            with servers.turn("Baton") as url:
                warm_up(url, counter)
                if cold:
                    pairs.append(_pair(cold, send(url, seed - 1, 1), seed - 1, say))
                    keep(_outcome(setup, pairs))
                cold = send(url, seed, 0) if seed < setup.pairs else None


def _workload(setup: Setup, counter: TokenCounter, seed: int) -> Workload:
    return chat_workload(
        counter,
        seed,
        requests=2,
        prompt_tokens=str(setup.suffix_tokens),
        output_tokens=str(OUTPUT_TOKENS),
        prefix_tokens=setup.prefix_tokens,
    )


def _pair(cold: Record, warm: Record, seed: int, say: Callable[[str], None]) -> Pair:
    pair = Pair(1000 * cold.ttft, 1000 * warm.ttft, cold.cached_tokens, warm.cached_tokens)
    say(f"pair {seed + 1}: cold {pair.cold_ms:,.0f} ms, warm {pair.warm_ms:,.0f} ms")
    return pair


def _outcome(setup: Setup, pairs: list[Pair]) -> Outcome:
    cold, warm = [pair.cold_ms for pair in pairs], [pair.warm_ms for pair in pairs]
    ratio = Ratio.of(warm, cold)
    cached = median(p.cold_cached_tokens for p in pairs), median(p.warm_cached_tokens for p in pairs)
    rows = [
        ["TTFT, ms", number(median(cold)), number(median(warm)), shown(ratio)],
        ["Cached tokens", *(f"{tokens:,.0f}" for tokens in cached), ""],
    ]
    title = f"{setup.prefix_tokens:,} shared tokens, then {setup.suffix_tokens:,} new ones"
    section = Section(title, table=Table(["", "Cold", "Warm", "Ratio (range)"], rows))
    subtitle = f"{' '.join([setup.model, *setup.serve_flags])}. Medians of {len(pairs)} pairs."
    subtitle += " The cluster restarted within each pair, and kept only its disk tier." * setup.restart
    return Outcome(
        {
            "setup": asdict(setup),
            "ratio": ratio and asdict(ratio),
            "pairs": list(map(asdict, pairs)),
        },
        Page("A repeated prefix", subtitle, verdicts=[], tiles=[], notes=[], sections=[section]),
    )
