"""`baton soak`."""

import re
import shlex
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from deploy.cli import load
from deploy.cli.load import SERVER, WHEN, option
from loadgen.errors import LoadError
from loadgen.load.config import DEFAULT_URL, SoakConfig, check_positive, flag

if TYPE_CHECKING:
    from loadgen.soak.chaos import Chaos

DEFAULT = SoakConfig()
LIMITS = "What counts as a fault"
CHAOS = "Chaos"
CHAOS_CLUSTER = "--prefill 2 --decode 2 --dtype float32 --disaggregate always"
SECONDS_PER_FAULT = 45
PROGRESS_INTERVAL_S = 0.5


def soak(
    context: typer.Context,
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
    chaos: Annotated[
        bool,
        typer.Option(
            "--chaos",
            help="Start a cluster of --model, and kill and freeze its workers.",
            rich_help_panel=CHAOS,
        ),
    ] = False,
    faults: Annotated[
        int | None, option(CHAOS, f"How many. Default: one for every {SECONDS_PER_FAULT} s of --duration.")
    ] = None,
    serve: Annotated[
        str, option(CHAOS, "That cluster's `baton serve` flags, as one string.")
    ] = CHAOS_CLUSTER,
    out: load.Out = None,
) -> None:
    """Run mixed load for a long time, and fail on a lost request, corruption, a leak or drifting latency."""
    import asyncio

    from loadgen.clients import connect
    from loadgen.load.results import make_folder
    from loadgen.report.terminal import progress_bar, say, show_page, stop_on_signal
    from loadgen.soak.runner import Soak
    from loadgen.soak.verdict import write_report
    from loadgen.workload.tokens import choose_tokenizer

    async def show_progress(test: Soak) -> None:
        with progress_bar() as update:
            while True:
                requests, failures = test.counts.total(), test.faults.total()
                words = f"Round {test.rounds_done + 1}: {requests:,} requests, {failures:,} failures"
                if test.chaos:
                    words += f", {len(test.chaos.faults)} of {test.chaos.planned} faults"
                update(min(1, test.elapsed_s / test.config.duration), words)
                await asyncio.sleep(PROGRESS_INTERVAL_S)

    async def run(config: SoakConfig) -> None:
        async with AsyncExitStack() as stack:
            target, name, havoc = url, model, None
            if chaos:
                arguments = _serve_arguments(serve, model)
                say(f"Starting a cluster: baton serve {shlex.join(arguments)}")
                count = faults or max(1, int(config.duration / SECONDS_PER_FAULT))
                target, havoc = await stack.enter_async_context(_own_cluster(arguments, config, count))
                name = None  # A folder is served under another name.
            client = await stack.enter_async_context(
                connect(target, model=name, api_key=api_key, metrics_url=metrics_url, timeout_s=timeout)
            )
            if metrics_url and not await client.process_gauges():
                raise LoadError(f"{metrics_url} gives no gauge of a process's memory or open files")
            counter, notes = choose_tokenizer(tokenizer, model or client.model)
            test, folder = Soak(config, client, counter, havoc), make_folder(out, "soak")
            stop = stop_on_signal()
            progress = asyncio.create_task(show_progress(test))
            try:
                await test.run(stop, after_round=lambda: write_report(test, folder, notes, finished=False))
            finally:
                progress.cancel()
                await asyncio.wait([progress])
        page = write_report(test, folder, notes, finished=test.finished)
        show_page(page)
        say(f"Report: {folder / 'report.html'}")
        if reasons := [reason for good, reason in page.verdicts if not good]:
            raise LoadError(f"the soak failed. {'. '.join(reasons)}")
        if stop.is_set():
            raise typer.Exit(load.INTERRUPTED)

    with load.one_line_errors():
        _check_chaos_flags(context, chaos)
        check_positive("timeout", timeout)
        check_positive("faults", faults)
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


def _check_chaos_flags(context: typer.Context, chaos: bool) -> None:
    for name in ("url", "metrics_url") if chaos else ("faults", "serve"):
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            if chaos:
                raise LoadError(f"--chaos harms only a cluster that it starts, so it takes no {flag(name)}")
            raise LoadError(f"{flag(name)} needs --chaos")


def _serve_arguments(serve: str, model: str | None) -> list[str]:
    try:
        words = shlex.split(serve)
    except ValueError as error:
        raise LoadError(f"--serve cannot be split into flags: {error}") from None
    for word in words:
        if word.partition("=")[0] in ("--ray-address", "--host", "--http-port", "--grpc-port"):
            raise LoadError(f"--serve cannot have {word}: the cluster runs here, on free loopback ports")
    return [model, *words] if model else words


@asynccontextmanager
async def _own_cluster(
    arguments: list[str], config: SoakConfig, faults: int
) -> AsyncIterator[tuple[str, "Chaos"]]:
    """Yields its URL, and what is to befall it."""
    import asyncio

    from loadgen.clients.local_cluster import READY_LINE, LocalCluster
    from loadgen.clients.process_tree import ProcessTree
    from loadgen.soak.chaos import Chaos

    cluster = LocalCluster(arguments)
    tree = ProcessTree(cluster.process.pid)  # It stops the cluster if we are killed outright.
    chaos = Chaos(cluster.process.pid, config.seed, faults, config.duration)
    for number in (signal.SIGINT, signal.SIGTERM):  # Until the soak has begun, and takes them over.
        asyncio.get_running_loop().add_signal_handler(number, cluster.process.terminate)
    try:
        await asyncio.to_thread(cluster.wait_for_line, READY_LINE)
        yield cluster.http_url, chaos
    finally:
        chaos.note_processes()
        try:
            cluster.stop()
        finally:
            await chaos.sweep()
            tree.end()


def _seconds(duration: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", duration.strip().lower())):
        raise LoadError(f"--duration is {duration!r}: write it as 90, 90s, 15m, 8h or 2d")
    return float(match[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[match[2]]
