"""The benchmark of what quantisation costs in accuracy."""

from pathlib import Path
from typing import Annotated

import typer

from cluster.config.settings import DEFAULT_MODEL
from loadgen.bench.cli.options import Model, Out, chosen


def quality(
    text: Annotated[Path, typer.Option(help="A UTF-8 text to predict.", exists=True, dir_okay=False)],
    model: Model = DEFAULT_MODEL,
    mode: Annotated[
        list[str] | None,
        typer.Option(help="bfloat16, fp8, int8, int4 or fp8-kv. May be repeated.", show_default="all"),
    ] = None,
    checkpoint: Annotated[
        list[str] | None, typer.Option(help="A quantised checkpoint of the same model. May be repeated.")
    ] = None,
    window: Annotated[int, typer.Option(min=4, max=8192, help="Tokens in a window of the text.")] = 512,
    windows: Annotated[int, typer.Option(min=1, max=10_000, help="The most windows to score.")] = 20,
    out: Out = None,
) -> None:
    """Measure each number format's perplexity and KL divergence from float32, on this machine's CPU."""
    from loadgen.bench.cli.recording import recording
    from loadgen.bench.paired.quality import MODES, compare
    from loadgen.report.terminal import say

    modes = chosen("--mode", mode, MODES)
    with recording("quality", out) as (_, keep):
        compare(model, text, modes, checkpoint or [], window, windows, say, keep)
