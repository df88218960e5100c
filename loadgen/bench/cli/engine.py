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
    model: Annotated[
        str | None,
        typer.Option(
            help="Time only this model's shape, for --calibrate. No weights are fetched.",
            show_default="the default model on a CPU, 8b on a GPU",
        ),
    ] = None,
    threads: Annotated[
        list[int] | None,
        typer.Option(
            help="CPU threads in the model's rank. May be repeated.", show_default="half and all of the cores"
        ),
    ] = None,
    dtype: Annotated[
        str, typer.Option(help="The model's type: auto, float32, bfloat16 or float16.")
    ] = "auto",
    tp: Annotated[int, typer.Option(help="Time one of this many ranks of the model.")] = 1,
) -> None:
    """Time decode and prefill beside the GPU's rates and transformers, and for baton simulate --calibrate."""
    from loadgen.bench.engine.plan import calibration_part, timing_parts
    from loadgen.bench.engine.suite import run_suite
    from loadgen.signals import interrupt_on_signal

    interrupt_on_signal()
    # Flags choose what is timed. With none, everything is.
    calibrates = bool(model or threads or dtype != "auto" or tp != 1)
    parts = timing_parts(shape) if shape else [] if calibrates else timing_parts()
    if calibrates or not shape:
        parts.append(calibration_part(model, dtype, tp, threads or ()))
    if not run_suite(parts, out).passed:
        raise typer.Exit(1)
