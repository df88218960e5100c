"""`baton batch`."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from cluster.config.settings import DEFAULT_MODEL
from loadgen.errors import LoadError
from loadgen.load.config import DEFAULT_URL

if TYPE_CHECKING:
    from loadgen.batch.job import Options, Progress
    from loadgen.batch.journal import OutputJournal
    from loadgen.batch.source import Source

RESUME = "The same command resumes."


def batch(
    requests: Annotated[Path, typer.Argument(metavar="IN.jsonl", help="Requests in OpenAI's batch format.")],
    answers: Annotated[Path, typer.Argument(metavar="OUT.jsonl", help="Gets a row for each of them.")],
    url: Annotated[
        str | None,
        typer.Option(
            help="http://HOST:PORT of a cluster.", show_default="the local one, or else one for this job"
        ),
    ] = None,
    model: Annotated[str | None, typer.Option(help="Replaces the model that the rows name.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="BATON_API_KEY", help="The cluster's key.")] = None,
    serve_flags: Annotated[
        str | None, typer.Option(help="Start a cluster for this job, with these flags of `baton serve`.")
    ] = None,
    concurrency: Annotated[
        int | None,
        typer.Option(min=1, max=65536, help="Open requests.", show_default="twice what the cluster runs"),
    ] = None,
    patience: Annotated[
        float, typer.Option(min=0, help="Seconds to wait for a cluster that has gone out of service.")
    ] = 300,
) -> None:
    """Run a file of requests at low priority. After an interruption, the same command resumes."""
    import asyncio

    from loadgen.batch.job import Options
    from loadgen.batch.journal import open_journal
    from loadgen.batch.source import open_source
    from loadgen.clients.local_cluster import split_flags
    from loadgen.report.terminal import say
    from loadgen.signals import INTERRUPTED

    if url and serve_flags is not None:
        raise LoadError("--serve-flags starts a cluster, so it cannot go with --url")
    if url and not url.startswith(("http://", "https://")):
        raise LoadError(f"--url must be http://HOST:PORT or https://HOST:PORT, not {url!r}")
    flags = split_flags(serve_flags or "")
    with (
        open_source(requests) as source,
        open_journal(answers, source, model) as journal,
    ):
        if journal.count < source.count:
            if journal.count:
                say(f"Resuming after {journal.count:,} of {source.count:,} rows")
            with ExitStack() as stack:
                if not url and (serve_flags is not None or not _is_listening(DEFAULT_URL)):
                    served = model or source.usual_model or DEFAULT_MODEL
                    if served == DEFAULT_MODEL and source.tasks and "generate" not in source.tasks:
                        raise LoadError(f"the rows name no model to {min(source.tasks)} with: give --model")
                    say(f"Starting a cluster of {served:.200} for this job")
                    url = stack.enter_context(_own_cluster([*flags, "--", served]))
                options = Options(model, concurrency, patience)
                asyncio.run(_run(source, journal, url or DEFAULT_URL, api_key, options))
        if journal.count < source.count:
            say(f"Interrupted after {journal.count:,} of {source.count:,} rows. {RESUME}")
            raise typer.Exit(INTERRUPTED)
        say(f"Done: {answers} has {journal.count:,} rows, {journal.failed:,} with an error")


async def _run(
    source: "Source", journal: "OutputJournal", url: str, key: str | None, options: "Options"
) -> None:
    from loadgen.batch.job import Job
    from loadgen.clients import OpenAIClient, connect
    from loadgen.report.terminal import progress_bar
    from loadgen.signals import stop_on_signal, until

    async with connect(url, model=options.model, api_key=key) as client:
        assert isinstance(client, OpenAIClient)
        job = Job(source, journal, client, options)
        try:
            with progress_bar() as update:
                await until(stop_on_signal(), job.run(lambda now: update(now.share, _describe(now))))
        except LoadError as error:
            raise LoadError(
                f"{error}. {journal.count:,} of {source.count:,} rows are done. {RESUME}"
            ) from None


def _describe(progress: "Progress") -> str:
    words = f"{progress.rows:,}/{progress.total:,} rows, {progress.failed:,} errors"
    if progress.trouble:
        return f"{words}, waiting for the server"
    if progress.seconds_left is None:
        return words
    left = timedelta(seconds=round(progress.seconds_left))
    return f"{words}, {progress.tokens_per_s:,.0f} tokens/s, about {left} left"


def _is_listening(url: str) -> bool:
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex((urlsplit(url).hostname, urlsplit(url).port)) == 0


@contextmanager
def _own_cluster(arguments: list[str]) -> Iterator[str]:
    from loadgen.clients.local_cluster import READY_LINE, LocalCluster
    from loadgen.clients.process_tree import ProcessTree

    cluster = LocalCluster(arguments)
    tree = ProcessTree(cluster.process.pid)  # This stops the cluster even if our process is killed outright.
    try:
        cluster.wait_for_line(READY_LINE)
        yield cluster.http_url
    finally:
        tree.end()
        cluster.wait()
