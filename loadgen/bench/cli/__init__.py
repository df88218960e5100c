"""`baton bench`. Each command imports its benchmark only when it runs, so this package is cheap to import."""

import typer

from loadgen.bench.cli import baselines, engine, paired, quality, scale

app = typer.Typer(name="bench", help="Run a benchmark.", no_args_is_help=True, add_completion=False)
app.command()(paired.peers)
app.command()(paired.prefix)
app.command()(paired.goodput)
app.command()(paired.speculation)
app.command()(paired.embeddings)
app.command()(quality.quality)
app.command()(scale.scale)
app.command()(baselines.chat)
app.command()(baselines.batching)
app.command()(engine.engine)
