"""`baton soak`."""

import shlex
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from loadgen.errors import LoadError
from loadgen.load.declaration import flag
from loadgen.load.flags import ApiKey, Out, config_flags, was_given
from loadgen.soak.config import CHAOS, SECONDS_PER_FAULT, ChaosConfig, SoakConfig, SoakServerConfig

if TYPE_CHECKING:
    from loadgen.soak.chaos import Chaos
    from loadgen.soak.runner import Soak

PROGRESS_INTERVAL_S = 0.5


@config_flags()
def soak(
    context: typer.Context,
    server: SoakServerConfig,
    config: SoakConfig,
    chaos_config: ChaosConfig,
    api_key: ApiKey = None,
    chaos: Annotated[
        bool,
        typer.Option(
            "--chaos",
            help="Start a cluster of --model, and kill and freeze its processes.",
            rich_help_panel=CHAOS,
        ),
    ] = False,
    out: Out = None,
) -> None:
    """Run mixed load for a long time, and fail on a lost request, corruption, a leak or drifting latency."""
    import asyncio

    for name in ("url", "metrics_url"):
        if chaos and was_given(context, name):
            raise LoadError(f"--chaos harms only a cluster that it starts, so it takes no {flag(name)}")
    for name in ("faults", "serve", "targets"):
        if not chaos and was_given(context, name):
            raise LoadError(f"{flag(name)} needs --chaos")
    asyncio.run(_run(server, config, chaos_config if chaos else None, api_key, out))


async def _run(
    server: SoakServerConfig,
    config: SoakConfig,
    chaos_config: ChaosConfig | None,
    api_key: str | None,
    out: Path | None,
) -> None:
    import asyncio

    from loadgen.clients import connect
    from loadgen.load.results import make_folder
    from loadgen.report.terminal import say, show_page
    from loadgen.signals import INTERRUPTED, stop_on_signal
    from loadgen.soak.runner import Soak
    from loadgen.soak.verdict import write_report
    from loadgen.workload.tokens import choose_tokenizer

    async with AsyncExitStack() as stack:
        model, chaos = server.model, None
        if chaos_config:
            url, chaos = await stack.enter_async_context(_own_cluster(model, config, chaos_config))
            server = replace(server, url=url, model=None)  # A model's folder is served under another name.
        client = await stack.enter_async_context(
            connect(
                server.url,
                model=server.model,
                api_key=api_key,
                metrics_url=server.metrics_url,
                timeout_s=server.timeout,
            )
        )
        if server.metrics_url and not await client.process_gauges():
            raise LoadError(f"{server.metrics_url} gives no gauge of a process's memory or open files")
        counter, notes = choose_tokenizer(server.tokenizer, model or client.model)
        test, folder = Soak(config, client, counter, chaos), make_folder(out, "soak")
        stop = stop_on_signal()
        progress = asyncio.create_task(_show_progress(test))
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
        raise typer.Exit(INTERRUPTED)


async def _show_progress(test: "Soak") -> None:
    import asyncio

    from loadgen.report.terminal import progress_bar

    with progress_bar() as update:
        while True:
            requests, failures = test.counts.total(), test.faults.total()
            words = f"Round {test.rounds_done + 1}: {requests:,} requests, {failures:,} failures"
            if test.chaos:
                words += f", {len(test.chaos.faults)} of {test.chaos.planned} faults"
            update(min(1, test.elapsed_s / test.config.duration), words)
            await asyncio.sleep(PROGRESS_INTERVAL_S)


@asynccontextmanager
async def _own_cluster(
    model: str | None, config: SoakConfig, chaos_config: ChaosConfig
) -> AsyncIterator[tuple[str, "Chaos"]]:
    """Starts a cluster, and yields its URL and the `Chaos` that will inject faults into it."""
    import asyncio

    from loadgen.clients.local_cluster import READY_LINE, LocalCluster, split_flags
    from loadgen.clients.process_tree import ProcessTree
    from loadgen.report.terminal import say
    from loadgen.signals import call_on_signal
    from loadgen.soak.chaos import Chaos

    flags = split_flags(chaos_config.serve, "--serve")
    for word in flags:
        if word.partition("=")[0] in ("--ray-address", "--host", "--http-port", "--grpc-port"):
            raise LoadError(f"--serve cannot have {word}: the cluster runs here, on free loopback ports")
    arguments = [model, *flags] if model else flags
    say(f"Starting a cluster: baton serve {shlex.join(arguments)}")
    cluster = LocalCluster(arguments)
    tree = ProcessTree(cluster.process.pid)  # This stops the cluster even if our process is killed outright.
    faults = chaos_config.faults or max(1, int(config.duration / SECONDS_PER_FAULT))
    chaos = Chaos(cluster.process.pid, config.seed, faults, config.duration, chaos_config.target_set)
    call_on_signal(cluster.process.terminate)  # The soak replaces this handler once it begins.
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
