"""The entry point: gathers the commands, and turns an expected failure into one message."""

import sys

import typer

from cluster.errors import BatonError
from deploy.cli import admin, batch, client, fit, load, serve, soak
from loadgen.bench.cli import engine, paired, scale, serving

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
bench.command()(paired.peers)
bench.command()(paired.prefix)
bench.command()(paired.goodput)
bench.command()(scale.scale)
bench.command()(serving.chat)
bench.command()(serving.batching)
bench.command()(engine.engine)


def main() -> None:
    try:
        app()
    except BatonError as error:
        sys.exit(f"baton: {error}")


if __name__ == "__main__":
    main()
