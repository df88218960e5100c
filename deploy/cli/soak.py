"""`baton soak`."""

import re
from typing import Annotated

import typer

from deploy.cli import load
from deploy.cli.load import SERVER, WHEN, option
from loadgen.config import DEFAULT_URL, SoakConfig, check_positive
from loadgen.errors import LoadError

DEFAULT = SoakConfig()
LIMITS = "What counts as a fault"
PROGRESS_INTERVAL_S = 0.5


def soak(
    url: load.Url = DEFAULT_URL,
    model: load.Model = None,
    api_key: load.ApiKey = None,
    tokenizer: load.Tokenizer = None,
    max_model_len: load.Context = None,
    timeout: load.Timeout = 300,
    metrics_url: Annotated[
        str | None, option(SERVER, "Prometheus text. Default: /metrics of an http:// URL.")
    ] = None,
    duration: Annotated[str, option(WHEN, "Such as 90, 90s, 15m or 8h.")] = "15m",
    concurrency: Annotated[int, option(WHEN, "Streams.")] = DEFAULT.concurrency,
    prompt_tokens: load.PromptTokens = DEFAULT.prompt_tokens,
    output_tokens: load.OutputTokens = DEFAULT.output_tokens,
    seed: load.Seed = DEFAULT.seed,
    max_memory_growth_mb: Annotated[
        float, option(LIMITS, "For each process.")
    ] = DEFAULT.max_memory_growth_mb,
    max_file_growth: Annotated[int, option(LIMITS, "For each process.")] = DEFAULT.max_file_growth,
    max_drift: Annotated[float, option(LIMITS, "Late median latency over early.")] = DEFAULT.max_drift,
    settle: Annotated[
        float, option(LIMITS, "Seconds for an idle cluster to free its pages.")
    ] = DEFAULT.settle,
    keep_going: Annotated[bool, option(LIMITS, "Run on after a fault.")] = DEFAULT.keep_going,
    out: load.Out = None,
) -> None:
    """Run mixed load for a long time, and fail on a lost request, corruption, a leak or drifting latency."""
    import asyncio

    from loadgen.clients import connect
    from loadgen.report.terminal import progress_bar, say, show_page, stop_on_signal
    from loadgen.results import make_folder
    from loadgen.soak.runner import Soak
    from loadgen.soak.verdict import write_report
    from loadgen.workload.tokens import choose_tokenizer

    async def show_progress(test: Soak) -> None:
        with progress_bar() as update:
            while True:
                requests, faults = test.counts.total(), test.faults.total()
                words = f"Round {test.rounds_done + 1}: {requests:,} requests, {faults:,} faults"
                update(test.elapsed_s / test.config.duration, words)
                await asyncio.sleep(PROGRESS_INTERVAL_S)

    async def run(config: SoakConfig) -> None:
        async with connect(
            url, model=model, api_key=api_key, metrics_url=metrics_url, timeout_s=timeout
        ) as client:
            if metrics_url and not await client.process_gauges():
                raise LoadError(f"{metrics_url} gives no gauge of a process's memory or open files")
            counter, notes = choose_tokenizer(tokenizer, client.model)
            test, folder, stop = Soak(config, client, counter), make_folder(out, "soak"), stop_on_signal()
            progress = asyncio.create_task(show_progress(test))
            try:
                await test.run(stop, after_round=lambda: write_report(test, folder, notes, finished=False))
            finally:
                progress.cancel()
                await asyncio.wait([progress])
        page = write_report(
            test, folder, notes, finished=test.elapsed_s >= config.duration and not stop.is_set()
        )
        show_page(page)
        say(f"Report: {folder / 'report.html'}")
        if reasons := [reason for good, reason in page.verdicts if not good]:
            raise LoadError(f"the soak failed. {'. '.join(reasons)}")
        if stop.is_set():
            raise typer.Exit(load.INTERRUPTED)

    with load.one_line_errors():
        check_positive("timeout", timeout)
        config = SoakConfig(
            duration=_seconds(duration),
            concurrency=concurrency,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            max_model_len=max_model_len,
            seed=seed,
            max_memory_growth_mb=max_memory_growth_mb,
            max_file_growth=max_file_growth,
            max_drift=max_drift,
            settle=settle,
            keep_going=keep_going,
        )
        asyncio.run(run(config))


def _seconds(duration: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", duration.strip().lower())):
        raise LoadError(f"--duration is {duration!r}: write it as 90, 90s, 15m, 8h or 2d")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
