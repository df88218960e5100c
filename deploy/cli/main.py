"""The entry point: gathers the commands, and turns an expected failure into one message."""

import sys

import typer

from cluster.errors import BatonError
from deploy.cli import (
    admin,
    batch,
    bench_engine,
    bench_paired,
    bench_scale,
    bench_serving,
    client,
    fit,
    load,
    serve,
    soak,
)

app = typer.Typer(
    help="A disaggregated LLM serving cluster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.serve)
app.command()(client.generate)
app.command()(client.chat)
app.command()(admin.status)
app.command()(admin.drain)
app.command()(admin.scale)
app.command()(fit.fit)
app.command()(batch.batch)
app.command()(load.load)
app.command()(load.report)
app.command()(soak.soak)
bench = typer.Typer(help="Run a benchmark.", no_args_is_help=True)
app.add_typer(bench, name="bench")
bench.command()(bench_paired.peers)
bench.command()(bench_paired.prefix)
bench.command()(bench_paired.goodput)
bench.command()(bench_scale.scale)
bench.command()(bench_serving.chat)
bench.command()(bench_serving.batching)
bench.command()(bench_engine.engine)


def main() -> None:
    try:
        app()
    except BatonError as error:
        sys.exit(f"baton: {error}")


if __name__ == "__main__":
    main()
