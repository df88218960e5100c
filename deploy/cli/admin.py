"""`baton status` and `baton drain`: looking at a running cluster's workers, and replacing one."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from cluster.errors import BatonError
from deploy.cli.client import DEFAULT_URL, ApiKey, Url, printable

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

    from deploy.cli.connection import Endpoint

WATCH_INTERVAL_S = 1.0
_STATE_STYLES = {"ready": "green", "starting": "yellow", "draining": "magenta"}


def status(
    as_json: Annotated[bool, typer.Option("--json", help="Print what GET /v1/cluster returns.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    url: Annotated[str, typer.Option(help="grpc://HOST:PORT or http://HOST:PORT.")] = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Show pools, workers, queues and KV use."""
    from deploy.cli.connection import Endpoint, fetch_status

    endpoint = Endpoint(url, api_key, ("grpc", "http", "https"))
    cluster = fetch_status(endpoint)
    if watch:
        with suppress(KeyboardInterrupt):
            _show_each(_watch(endpoint, cluster), as_json)
    elif as_json:
        print(json.dumps(cluster, indent=2))
    else:
        _console().print(_picture(cluster))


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


def _watch(endpoint: "Endpoint", first: dict) -> Iterator[dict | BatonError]:
    """Goes on through failures, since a restart is one of the things that people watch."""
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

    console = _console()
    if console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            for update in updates:
                view = printable(str(update)) if isinstance(update, BatonError) else _picture(update)
                live.update(view, refresh=True)
        return
    for update in updates:
        if isinstance(update, BatonError):
            typer.echo(f"baton: {printable(str(update))}", err=True)
        elif as_json:
            print(json.dumps(update), flush=True)
        else:
            console.print(_picture(update), "")


def _console() -> "Console":
    from rich.console import Console

    return Console(markup=False, emoji=False, highlight=False)


def _picture(cluster: dict) -> "RenderableType":
    from rich.console import Group
    from rich.table import Column, Table
    from rich.text import Text

    workers = sorted(cluster["workers"], key=lambda worker: (worker["role"] != "prefill", worker["id"]))
    table = Table(
        *(Column(name, overflow="fold") for name in ("worker", "state", "node", "device")),
        *(
            Column(name, justify="right", overflow="fold")
            for name in ("tp", "waiting", "running", "KV pages")
        ),
        box=None,
        pad_edge=False,
        padding=(0, 1, 0, 0),
    )
    for worker in workers:
        table.add_row(
            printable(worker["id"]),
            Text(printable(worker["state"]), _STATE_STYLES.get(worker["state"], "")),
            *(printable(str(worker[key])) for key in ("node", "device", "tp", "waiting", "running")),
            f"{worker['kv_pages_held']}/{worker['kv_pages_total']}",
        )
    pools = [_pool_line(role, workers) for role in dict.fromkeys(worker["role"] for worker in workers)]
    held = [f"{count} waiting for a worker"] if (count := cluster["waiting_for_worker"]) else []
    lines = [cluster["model"], *(pools or ["no workers"]), *held]
    summary = printable("\n".join(lines))
    return Group(summary, "", table) if workers else summary


def _pool_line(role: str, workers: list[dict]) -> str:
    pool = [worker for worker in workers if worker["role"] == role]
    ready = sum(worker["state"] == "ready" for worker in pool)
    waiting, running, held, pages = (
        sum(worker[key] for worker in pool)
        for key in ("waiting", "running", "kv_pages_held", "kv_pages_total")
    )
    use = held / pages if pages else 0
    return f"{role}: {ready} of {len(pool)} ready, {waiting} waiting, {running} running, {use:.0%} of KV held"
