"""The benchmarks against the baselines: transformers, and static and dynamic batching."""

from dataclasses import asdict
from typing import Annotated

import typer

from cluster.config.settings import DEFAULT_MODEL
from deploy.cli.load import one_line_errors
from loadgen.bench.cli.paired import LengthScale, Model, Out, Pairs, ServeFlags, split_flags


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
    from loadgen.bench.chat import compare
    from loadgen.load.results import make_folder, write_json
    from loadgen.report.terminal import say

    with one_line_errors():
        path = make_folder(out, "chat") / "chat.json"
        write_json(path, compare(model, dtype, split_flags(serve_flags), pairs, requests, concurrency, say))
    say(f"Results: {path}")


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
    from loadgen.bench.batching import FORMAT_VERSION, Setup, run_trials
    from loadgen.bench.batching_report import batching_page
    from loadgen.load.results import make_folder, write_json
    from loadgen.report.terminal import say, show_page

    setup = Setup(model, slots, requests, rate, rounds, length_scale)
    with one_line_errors():
        folder = make_folder(out, "batching")
        trials = run_trials(setup, say)
    results = {"format_version": FORMAT_VERSION, "setup": asdict(setup), "trials": list(map(asdict, trials))}
    write_json(folder / "batching.json", results)
    page = batching_page(setup, trials)
    (folder / "report.html").write_text(page.html(), encoding="utf-8")
    show_page(page)
    say(f"Report: {folder / 'report.html'}")
