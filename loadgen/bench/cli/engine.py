"""`baton bench engine`: one rank's speed on random weights, with no cluster."""

from pathlib import Path
from typing import Annotated

import typer


def engine(
    shape: Annotated[
        list[str] | None,
        typer.Option(help="8b, or 70b-tp2 for one rank of two. May be repeated.", show_default="both"),
    ] = None,
    out: Annotated[Path, typer.Option(help="The JSON to write.")] = Path("results/bench-engine.json"),
) -> None:
    """Time decode and prefill beside the GPU's copy and matmul rates, and beside transformers."""
    from loadgen.bench.engine.plan import timing_parts
    from loadgen.bench.engine.suite import run_suite

    if not run_suite(timing_parts(shape) if shape else timing_parts(), out).passed:
        raise typer.Exit(1)
