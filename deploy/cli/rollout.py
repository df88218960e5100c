"""`baton rollout`: moves a running cluster to other weights, and follows it until it has."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

from cluster.errors import BatonError
from deploy.cli.client import DEFAULT_URL, ApiKey, Url, printable

POLL_S = 0.5
# The control plane or a router may restart during a rollout, which then goes on.
SILENCE_LIMIT_S = 120.0


def rollout(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, or a folder that every node has.")],
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit of a Hugging Face model.")
    ] = None,
    speculate: Annotated[
        str | None, typer.Option(help="off, ngram, or a draft for the new model.", show_default="unchanged")
    ] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Move a running cluster to other weights, while it serves. Returns when it has."""
    from cluster.config.parsing import parse_settings
    from deploy.cli.connection import Endpoint, GrpcClient
    from deploy.cli.status_view import rollout_line

    if not (model + (revision or "") + (speculate or "")).isprintable():
        raise BatonError("give a Hugging Face id or a folder, such as `baton rollout Qwen/Qwen3-32B`")
    choice = parse_settings({"speculate": speculate})
    speculate = _anywhere(choice.draft) if choice.draft else choice.speculate
    with GrpcClient(Endpoint(url, api_key, ("grpc",))) as client:
        try:
            for stage in follow(
                client.rollout(_anywhere(model), revision or "", speculate or ""), client.status
            ):
                if stage["state"] == "failed":
                    raise BatonError(printable(rollout_line(stage)))
                commit = f", at commit {stage['commit']}" * bool(stage["state"] == "done" and stage["commit"])
                print(printable(rollout_line(stage) + commit), flush=True)
        except KeyboardInterrupt:
            raise BatonError("the rollout goes on; to undo it, roll the old model out") from None


def _anywhere(model: str) -> str:
    """The cluster has another home and working folder."""
    folder = Path(model).expanduser()
    return str(folder.resolve()) if model and folder.is_dir() else model


def follow(begun: dict, status: Callable[[], dict]) -> Iterator[dict]:
    """Yields each change of the rollout, up to its end."""
    yield (last := begun)
    heard_at = time.monotonic()
    while last["state"] not in ("done", "failed"):
        time.sleep(POLL_S)
        try:
            latest, heard_at = status()["rollout"], time.monotonic()
        except BatonError:
            if time.monotonic() - heard_at > SILENCE_LIMIT_S:
                raise
            continue
        if latest["number"] > begun["number"]:
            raise BatonError(f"a later rollout, of {printable(latest['model'])}, has replaced this one")
        if latest["number"] < begun["number"]:
            raise BatonError("the cluster was deployed again, which ended the rollout; see `baton status`")
        if latest != last:
            yield (last := latest)
