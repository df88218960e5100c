"""`baton bench scale`."""

from typing import Annotated

import typer

from cluster.config.settings import DEFAULT_MODEL
from loadgen.bench.cli.options import Out, chosen


def scale(
    model: Annotated[str, typer.Argument(help="Whose tokenizer to use.")] = DEFAULT_MODEL,
    part: Annotated[
        list[str] | None,
        typer.Option(
            help="streams, planning, queues, answers or overload. May be repeated.", show_default="all"
        ),
    ] = None,
    size: Annotated[
        float, typer.Option(min=0.001, max=10, help="Multiplies the counts of streams, requests and tokens.")
    ] = 1,
    out: Out = None,
) -> None:
    """Measure the router and the scheduler under heavy load, with a fake model behind them."""
    from loadgen.bench.cli.recording import recording
    from loadgen.bench.scale.parts import PARTS, Setup, run_parts
    from loadgen.report.terminal import say

    setup = Setup(model, chosen("--part", part, PARTS), size)
    with recording("scale", out) as (_, keep):
        run_parts(setup, say, keep)
