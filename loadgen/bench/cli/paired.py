"""The benchmarks that report ratios between servers that take turns."""

from pathlib import Path
from typing import Annotated

import typer

from cluster.config.settings import DEFAULT_MODEL
from loadgen.bench.cli.options import LengthScale, Model, Out, Pairs, ServeFlags, chosen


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
        typer.Option(
            help="colocated, default, or with one stream single or default-single. May be repeated.",
            show_default="all",
        ),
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
    from loadgen.bench.cli.recording import recording
    from loadgen.bench.paired.peers import ROWS, Setup, compare, name_peers
    from loadgen.clients.local_cluster import split_flags
    from loadgen.report.terminal import say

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
    restart: Annotated[
        bool, typer.Option("--restart", help="Restart the cluster within each pair, with a new --kv-disk.")
    ] = False,
    out: Out = None,
) -> None:
    """Measure TTFT behind a long prefix, when the prefix is new and when it is cached."""
    from loadgen.bench.cli.recording import recording
    from loadgen.bench.paired.prefix import Setup, compare
    from loadgen.clients.local_cluster import split_flags
    from loadgen.report.terminal import say

    setup = Setup(model, prefix_tokens, suffix_tokens, pairs, split_flags(serve_flags), restart)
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
    ttft_ms: Annotated[float, typer.Option(min=1, help="The limit on TTFT.")] = 2000,
    tpot_ms: Annotated[
        float, typer.Option("--tpot-ms", "--mean-gap-ms", min=1, help="The limit on TPOT.")
    ] = 100,
    max_itl_ms: Annotated[
        float,
        typer.Option("--max-itl-ms", "--longest-gap-ms", min=1, help="The limit on an answer's longest ITL."),
    ] = 250,
    length_scale: LengthScale = 1,
    serve_flags: ServeFlags = "",
    out: Out = None,
) -> None:
    """Compare the goodput of disaggregated and colocated serving on the same cores."""
    from loadgen.bench.cli.recording import recording
    from loadgen.bench.paired.goodput import WORKLOADS, Setup, compare
    from loadgen.clients.local_cluster import split_flags
    from loadgen.report.terminal import say

    setup = Setup(
        model=model,
        workloads=chosen("--workload", workload, WORKLOADS),
        loads=load or [0.4, 0.65, 0.9],
        duration_s=duration,
        rounds=rounds,
        ttft_ms=ttft_ms,
        tpot_ms=tpot_ms,
        max_itl_ms=max_itl_ms,
        length_scale=length_scale,
        serve_flags=split_flags(serve_flags),
    )
    with recording("goodput", out) as (_, keep):
        compare(setup, say, keep)


def speculation(
    model: Model = DEFAULT_MODEL,
    speculate: Annotated[str, typer.Option(help="ngram, a draft model or an EAGLE-3 head.")] = "ngram",
    dataset: Annotated[Path | None, typer.Option(help="A file of prompts, such as Spec-Bench's.")] = None,
    workload: Annotated[
        list[str] | None, typer.Option(help="edit, sampled or dataset. May be repeated.", show_default="all")
    ] = None,
    streams: Annotated[
        list[int] | None, typer.Option(min=1, max=1024, help="May be repeated.", show_default="1, 16, 64")
    ] = None,
    pairs: Pairs = 5,
    conversations: Annotated[
        int, typer.Option(min=1, max=100_000, help="In each workload. The pairs share them out.")
    ] = 80,
    length_scale: LengthScale = 1,
    serve_flags: Annotated[str, typer.Option(help="The flags for `baton serve`.")] = "--colocated 1",
    out: Out = None,
) -> None:
    """Compare a cluster that speculates with one that does not."""
    from loadgen.bench.cli.recording import recording
    from loadgen.bench.paired.speculation import WORKLOADS, Setup, compare
    from loadgen.clients.local_cluster import split_flags
    from loadgen.report.terminal import say

    names = chosen("--workload", workload, WORKLOADS)
    setup = Setup(
        model=model,
        speculate=speculate,
        workloads=[name for name in names if workload or dataset or name != "dataset"],
        dataset=str(dataset) if dataset else None,
        streams=list(dict.fromkeys(streams or (1, 16, 64))),
        pairs=pairs,
        conversations=conversations,
        length_scale=length_scale,
        serve_flags=split_flags(serve_flags),
    )
    with recording("speculation", out) as (_, keep):
        compare(setup, say, keep)


def embeddings(
    python: Annotated[Path, typer.Option(help="A Python that has sentence-transformers.")],
    model: Model = "sentence-transformers/all-MiniLM-L6-v2",
    texts: Annotated[int, typer.Option(min=1, max=1_000_000, help="In the corpus.")] = 5000,
    single_texts: Annotated[int, typer.Option(min=1, max=1_000_000, help="Sent one at a time.")] = 1500,
    clients: Annotated[int, typer.Option(min=1, max=1024, help="That send those.")] = 32,
    text_tokens: Annotated[
        str, typer.Option(help="N, uniform:LOW,HIGH or lognormal:MEDIAN,SIGMA,CAP.")
    ] = "lognormal:32,0.9,256",
    pairs: Pairs = 3,
    serve_flags: ServeFlags = "",
    out: Out = None,
) -> None:
    """Compare the texts that Baton and sentence-transformers embed in a second."""
    from loadgen.bench.cli.recording import recording
    from loadgen.bench.paired.embeddings import Setup, compare
    from loadgen.clients.local_cluster import split_flags
    from loadgen.report.terminal import say

    setup = Setup(model, texts, single_texts, clients, text_tokens, pairs, split_flags(serve_flags))
    with recording("embeddings", out) as (_, keep):
        compare(setup, python, say, keep)
