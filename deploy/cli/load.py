"""`baton load` and `baton report`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from loadgen.errors import LoadError
from loadgen.load.config import LoadConfig
from loadgen.load.flags import ApiKey, Out, config_flags


@config_flags(file=True)
def load(
    config: LoadConfig,
    api_key: ApiKey = None,
    out: Out = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Describe the workload and send nothing.")
    ] = False,
) -> None:
    """Measure a server's latency, throughput and goodput."""
    import asyncio

    if dry_run:
        _describe(config)
    else:
        asyncio.run(_measure(config, api_key, out))


def _describe(config: LoadConfig) -> None:
    from loadgen.load.experiment import outline, plan, workload_notes
    from loadgen.report.load import outline_rows
    from loadgen.report.page import Table
    from loadgen.report.terminal import say, show_table
    from loadgen.workload.tokens import choose_tokenizer

    counter, notes = choose_tokenizer(
        config.tokenizer or (None if config.model else "none"), config.model or ""
    )
    workload = plan(config, counter, config.max_model_len)
    show_table(Table([], outline_rows(outline(config, workload, config.max_model_len)), numeric=False))
    for note in (notes if config.prompts else []) + workload_notes(config, workload, config.max_model_len):
        say(f"Note: {note}", "yellow")


async def _measure(config: LoadConfig, api_key: str | None, out: Path | None) -> None:
    from loadgen.clients import connect
    from loadgen.clients.base import task_of
    from loadgen.load import results
    from loadgen.load.driver import Run
    from loadgen.load.experiment import plan, run_experiment
    from loadgen.load.server import describe_server
    from loadgen.report.load import load_page
    from loadgen.report.terminal import progress_bar, say, show_page
    from loadgen.signals import INTERRUPTED, stop_on_signal
    from loadgen.workload.tokens import TokenCounter, choose_tokenizer

    def show(title: str, run: Run) -> None:
        done, unit = (
            (run.output_tokens, "tokens") if config.task == "generate" else (len(run.records), "requests")
        )
        update(
            len(run.records) / run.planned,
            f"{title}: {len(run.records):,}/{run.planned:,} done, {run.failed:,} failed, "
            f"{run.in_flight:,} in flight, {done / run.duration_s:,.0f} {unit}/s",
        )

    plan(config, TokenCounter(), None)  # This reports a bad trace or prompt file before connecting.
    async with connect(config.url, model=config.model, api_key=api_key, timeout_s=config.timeout) as client:
        counter, notes = choose_tokenizer(config.tokenizer, client.model)
        status = await client.status()
        if config.task == "auto":
            config = replace(config, task=task_of(status))
        folder = results.make_folder(out, "load")
        stop = stop_on_signal()
        with progress_bar() as update:
            steps = await run_experiment(config, client, counter, stop, show)
    label = config.label or folder.resolve().name
    result, charts = results.gather(config, steps, client.model, counter.name, notes, label)
    if status:
        result["server"] = describe_server(status)
    results.save(folder, result, charts, steps)
    page = load_page([(result, charts)])
    (folder / "report.html").write_text(page.html(), encoding="utf-8")
    show_page(page)
    say(f"Report: {folder / 'report.html'}")
    if stop.is_set():
        raise typer.Exit(INTERRUPTED)
    if result["failed"] == result["requests"]:
        kind, tally = next(iter(result["errors"].items()))
        raise LoadError(f"every request failed; most with {kind}: {tally['example']}")


def report(
    folders: Annotated[list[Path], typer.Argument(help="Folders that `baton load` wrote.")],
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("comparison.html"),
) -> None:
    """Put load tests side by side in one HTML page."""
    from loadgen.load import results
    from loadgen.report.load import load_page
    from loadgen.report.terminal import say, show_page

    runs = [results.read(folder) for folder in folders]
    labels = [result["label"] for result, _ in runs]
    for position, (result, _) in enumerate(runs, 1):
        if labels.count(result["label"]) > 1:
            result["label"] += f" ({position})"
    page = load_page(runs)
    try:
        out.write_text(page.html(), encoding="utf-8")
    except OSError as error:
        raise LoadError(f"cannot write {out}: {error.strerror}") from None
    show_page(page)
    say(f"Report: {out}")
