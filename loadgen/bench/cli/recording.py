"""Saving a benchmark's results while it runs, and showing them when it ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import typer

from loadgen.bench.outcome import FORMAT_VERSION, Keep, Outcome
from loadgen.load.results import make_folder, write_json
from loadgen.report.terminal import say, show_page
from loadgen.signals import INTERRUPTED, interrupt_on_signal


@contextmanager
def recording(name: str, out: Path | None) -> Iterator[tuple[Path, Keep]]:
    """Yields the results folder and a function that saves an outcome. Shows the last one, however it ends."""
    latest = None

    def keep(outcome: Outcome) -> None:
        nonlocal latest
        latest = outcome
        write_json(folder / f"{name}.json", {"format_version": FORMAT_VERSION, **outcome.figures})
        if outcome.page:
            (folder / "report.html").write_text(outcome.page.html(), encoding="utf-8")

    interrupt_on_signal()
    folder = make_folder(out, name)
    try:
        yield folder, keep
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None
    finally:
        if latest:
            if latest.page:
                show_page(latest.page)
            say(f"Results: {folder}")
