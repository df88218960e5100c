"""The benchmarks against the baselines: transformers, and static and dynamic batching."""

from dataclasses import asdict
from typing import Annotated

import typer

from cluster.config.settings import DEFAULT_MODEL
from loadgen.bench.cli.options import LengthScale, Model, Out, Pairs, ServeFlags


def chat(
    model: Model = DEFAULT_MODEL,
    pairs: Pairs = 5,
    requests: Annotated[int, typer.Option(min=1, help="Requests in a turn.")] = 48,
    concurrency: Annotated[int, typer.Option(min=1, help="Baton's streams, and transformers' batch.")] = 16,
    dtype: Annotated[str, typer.Option(help="For both sides, as in `baton serve`.")] = "auto",
    serve_flags: ServeFlags = "",
    out: Out = None,
) -> None:
    """Compare Baton with transformers' static `generate` on this machine's CPU."""
    from loadgen.bench.cli.recording import recording
    from loadgen.bench.paired.chat import compare
    from loadgen.clients.local_cluster import split_flags
    from loadgen.report.terminal import say

    flags = split_flags(serve_flags)
    with recording("chat", out) as (_, keep):
        keep(compare(model, dtype, flags, pairs, requests, concurrency, say))


def batching(
    model: Model = DEFAULT_MODEL,
    slots: Annotated[int, typer.Option(min=1, help="Sequences in a batch.")] = 8,
    requests: Annotated[int, typer.Option(min=1, help="Requests in each workload.")] = 32,
    rate: Annotated[float, typer.Option(min=0.01, help="Arrivals a second in the mixed workload.")] = 2,
    rounds: Annotated[int, typer.Option(min=1, help="Turns that each policy takes.")] = 3,
    length_scale: LengthScale = 1,
    out: Out = None,
) -> None:
    """Compare static, dynamic, length-bucketed, continuous and disaggregated serving."""
    from loadgen.bench.batching.page import batching_page
    from loadgen.bench.batching.trials import Setup, run_trials
    from loadgen.bench.cli.recording import recording
    from loadgen.bench.outcome import Outcome
    from loadgen.report.terminal import say

    setup = Setup(model, slots, requests, rate, rounds, length_scale)
    with recording("batching", out) as (_, keep):
        trials = run_trials(setup, say)
        figures = {"setup": asdict(setup), "trials": list(map(asdict, trials))}
        keep(Outcome(figures, batching_page(setup, trials)))
