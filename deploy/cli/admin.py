"""`baton status`, `baton drain` and `baton scale`: they show and change a cluster's workers."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.errors import BatonError
from deploy.cli.client import DEFAULT_URL, ApiKey, Url, printable

if TYPE_CHECKING:
    from rich.console import Console

    from deploy.cli.connection import Endpoint

WATCH_INTERVAL_S = 1.0


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print what GET /v1/cluster returns.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    url: Annotated[str, typer.Option(help="grpc://HOST:PORT or http://HOST:PORT.")] = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Show pools, workers, queues and KV use."""
    from deploy.cli.connection import Endpoint, fetch_status
    from deploy.cli.status_view import render_status

    endpoint = Endpoint(url, api_key, ("grpc", "http", "https"))
    cluster = fetch_status(endpoint)
    if watch:
        with suppress(KeyboardInterrupt):
            _show_each(_watch(endpoint, cluster), as_json)
    elif as_json:
        print(json.dumps(cluster, indent=2))
    else:
        _console().print(render_status(cluster))


def drain(
    worker_id: Annotated[str, typer.Argument(help="An id from `baton status`.")],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Let a worker finish its work, then replace it."""
    from deploy.cli.connection import Endpoint, GrpcClient

    if not worker_id.isprintable():
        raise BatonError(f"{worker_id!r} is not a worker's id; see `baton status`")
    with GrpcClient(Endpoint(url, api_key, ("grpc",))) as client:
        client.drain(worker_id)
    print(f"{worker_id} is draining; `baton status --watch` follows it.")


def scale(
    pool: Annotated[str, typer.Argument(help="prefill, decode, colocated or workers.")],
    size: Annotated[str, typer.Argument(help="N workers, or MIN:MAX to autoscale.")],
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Change a pool's size or bounds. No stream is cut."""
    from deploy.cli.connection import Endpoint, GrpcClient
    from deploy.cli.status_view import size_of

    if not (pool + size).isprintable():
        raise BatonError("give a pool and its size, such as `baton scale decode 1:4`")
    with GrpcClient(Endpoint(url, api_key, ("grpc",))) as client:
        changed = client.scale(pool, size)
    print(f"{pool}: {size_of(changed)}; `baton status --watch` follows it.")


def _watch(endpoint: "Endpoint", first: dict) -> Iterator[dict | BatonError]:
    """Yields errors instead of raising them, so that a user can watch a cluster restart."""
    from deploy.cli.connection import fetch_status

    yield first
    while True:
        time.sleep(WATCH_INTERVAL_S)
        try:
            yield fetch_status(endpoint)
        except BatonError as error:
            yield error


def _show_each(updates: Iterator[dict | BatonError], as_json: bool) -> None:
    from rich.live import Live

    from deploy.cli.status_view import Trends, render_status

    console = _console()
    trends = Trends()
    if console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for update in updates:
                if isinstance(update, BatonError):
                    live.update(printable(str(update)), refresh=True)
                else:
                    trends.add(update)
                    live.update(render_status(update, trends), refresh=True)
        return
    for update in updates:
        if isinstance(update, BatonError):
            typer.echo(f"baton: {printable(str(update))}", err=True)
        elif as_json:
            print(json.dumps(update), flush=True)
        else:
            console.print(render_status(update), "")


def _console() -> "Console":
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)
