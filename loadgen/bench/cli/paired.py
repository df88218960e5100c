"""The benchmarks that report ratios between servers that take turns."""

import shlex
import signal
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.config.settings import DEFAULT_MODEL
from cluster.errors import BatonError
from deploy.cli.load import INTERRUPTED, one_line_errors
from deploy.local.signals import on_stop_signals

if TYPE_CHECKING:
    from loadgen.bench.paired.outcome import Keep, Outcome

Model = Annotated[str, typer.Argument(help="A Hugging Face id or a folder.")]
Out = Annotated[Path | None, typer.Option(help="The folder for the results.", show_default="under results/")]
Pairs = Annotated[int, typer.Option(min=1, help="Turns that each side takes.")]
ServeFlags = Annotated[str, typer.Option(help="More flags for `baton serve`.")]
LengthScale = Annotated[float, typer.Option(min=0.01, help="Multiplies all lengths.")]


def peers(
    peer: Annotated[
        list[str],
        typer.Option(
            metavar="'[NAME: ]COMMAND'",
            help="Starts a server of the same model on 127.0.0.1 at {port}. May be repeated.",
        ),
    ],
    model: Model = DEFAULT_MODEL,
    row: Annotated[
        list[str] | None,
        typer.Option(help="colocated, single (one stream) or default. May be repeated.", show_default="all"),
    ] = None,
    pairs: Pairs = 5,
    concurrency: Annotated[int, typer.Option(min=1, help="Streams in the colocated and default rows.")] = 16,
    requests: Annotated[int, typer.Option(min=1, help="Requests in a turn of those rows.")] = 48,
    single_requests: Annotated[int, typer.Option(min=1, help="Requests in a turn of one stream.")] = 6,
    length_scale: LengthScale = 1,
    dtype: Annotated[str, typer.Option(help="Baton's, as in `baton serve`.")] = "bfloat16",
    serve_flags: ServeFlags = "",
    out: Out = None,
) -> None:
    """Compare Baton with other OpenAI-compatible servers on this machine's CPU."""
    from loadgen.bench.paired.peers import ROWS, Setup, compare, name_peers
    from loadgen.report.terminal import say

    with one_line_errors():
        setup = Setup(
            model=model,
            peers=name_peers(peer),
            rows=chosen("--row", row, ROWS),
            pairs=pairs,
            streams=concurrency,
            requests=requests,
            single_requests=single_requests,
            length_scale=length_scale,
            dtype=dtype,
            serve_flags=split_flags(serve_flags),
        )
    with recording("peers", out) as (folder, keep):
        compare(setup, folder, say, keep)


def prefix(
    model: Model = DEFAULT_MODEL,
    prefix_tokens: Annotated[int, typer.Option(min=1, help="Tokens that a pair shares.")] = 1500,
    suffix_tokens: Annotated[int, typer.Option(min=1, help="New tokens behind them.")] = 32,
    pairs: Pairs = 5,
    serve_flags: Annotated[str, typer.Option(help="The flags for `baton serve`.")] = "--prefill 2",
    out: Out = None,
) -> None:
    """Time the first token behind a long prefix, when it is new and when it is repeated."""
    from loadgen.bench.paired.prefix import Setup, compare
    from loadgen.report.terminal import say

    setup = Setup(model, prefix_tokens, suffix_tokens, pairs, split_flags(serve_flags))
    with recording("prefix", out) as (_, keep):
        compare(setup, say, keep)


def goodput(
    model: Model = DEFAULT_MODEL,
    workload: Annotated[
        list[str] | None, typer.Option(help="prompt-heavy or answer-heavy.", show_default="both")
    ] = None,
    load: Annotated[
        list[float] | None,
        typer.Option(
            min=0.01,
            max=100,
            help="The rate to offer, as a share of the colocated worker's capacity. May be repeated.",
            show_default="0.4, 0.65, 0.9",
        ),
    ] = None,
    duration: Annotated[float, typer.Option(min=0.01, max=86400, help="Seconds of arrivals in a turn.")] = 15,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each server takes at each load.")] = 1,
    ttft_ms: Annotated[float, typer.Option(min=1, help="The limit on the first token.")] = 2000,
    mean_gap_ms: Annotated[float, typer.Option(min=1, help="The limit on an answer's mean gap.")] = 100,
    longest_gap_ms: Annotated[float, typer.Option(min=1, help="The limit on its longest gap.")] = 250,
    length_scale: LengthScale = 1,
    serve_flags: ServeFlags = "",
    out: Out = None,
) -> None:
    """Compare the goodput of disaggregated and colocated serving on the same cores."""
    from loadgen.bench.paired.goodput import WORKLOADS, Setup, compare
    from loadgen.report.terminal import say

    setup = Setup(
        model=model,
        workloads=chosen("--workload", workload, WORKLOADS),
        loads=load or [0.4, 0.65, 0.9],
        duration_s=duration,
        rounds=rounds,
        ttft_ms=ttft_ms,
        mean_gap_ms=mean_gap_ms,
        longest_gap_ms=longest_gap_ms,
        length_scale=length_scale,
        serve_flags=split_flags(serve_flags),
    )
    with recording("goodput", out) as (_, keep):
        compare(setup, say, keep)


def chosen(flag: str, given: list[str] | None, known: Collection[str]) -> list[str]:
    if unknown := [name for name in given or () if name not in known]:
        raise BatonError(f"{flag} is {unknown[0]!r}: choose from {', '.join(known)}")
    return list(dict.fromkeys(given or known))


def split_flags(flags: str) -> list[str]:
    try:
        return shlex.split(flags)
    except ValueError as error:
        raise BatonError(f"cannot read --serve-flags: {error}") from None


@contextmanager
def recording(kind: str, out: Path | None) -> Iterator[tuple[Path, "Keep"]]:
    """Yields the folder, and a function that saves an outcome. The last is shown however the block ends."""
    from loadgen.load.results import make_folder, write_json
    from loadgen.report.terminal import say, show_page

    latest = None

    def keep(outcome: "Outcome") -> None:
        nonlocal latest
        latest = outcome
        write_json(folder / f"{kind}.json", outcome.figures)
        (folder / "report.html").write_text(outcome.page.html(), encoding="utf-8")

    on_stop_signals(signal.default_int_handler)
    with one_line_errors():
        folder = make_folder(out, kind)
        try:
            yield folder, keep
        except KeyboardInterrupt:
            raise typer.Exit(INTERRUPTED) from None
        finally:
            if latest:
                show_page(latest.page)
                say(f"Results: {folder}")
