"""The arguments and options that several benchmarks take."""

from collections.abc import Collection
from pathlib import Path
from typing import Annotated

import typer

from loadgen.errors import LoadError

Model = Annotated[str, typer.Argument(help="A Hugging Face id or a folder.")]
Out = Annotated[Path | None, typer.Option(help="The folder for the results.", show_default="under results/")]
Pairs = Annotated[int, typer.Option(min=1, help="Turns that each side takes.")]
ServeFlags = Annotated[str, typer.Option(help="More flags for `baton serve`.")]
LengthScale = Annotated[float, typer.Option(min=0.01, help="Multiplies all lengths.")]


def chosen(flag: str, given: list[str] | None, known: Collection[str]) -> list[str]:
    """The values of a repeatable flag, or all the known ones if it was not given."""
    if unknown := [name for name in given or () if name not in known]:
        raise LoadError(f"{flag} is {unknown[0]!r}: choose from {', '.join(known)}")
    return list(dict.fromkeys(given or known))
