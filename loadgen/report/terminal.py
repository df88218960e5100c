"""Progress and results in the terminal. Text from users and servers is never read as markup or escapes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

import rich.table
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from loadgen.report.page import Page, Table

LOG_INTERVAL_S = 10


def plain(text: str, style: str = "") -> Text:
    printable = "".join(letter if letter.isprintable() else "?" for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable.encode(encoding, "replace").decode(encoding), style)


def show_table(table: Table) -> None:
    shown = rich.table.Table(box=box.SIMPLE, show_header=bool(table.head))
    for index, name in enumerate(table.head or [""] * len(table.rows[0])):
        shown.add_column(plain(name), justify="right" if index and table.numeric else "left", overflow="fold")
    for row in table.rows:
        shown.add_row(*map(plain, row))
    Console().print(shown)


def say(text: str, style: str = "") -> None:
    Console().print(plain(text, style), soft_wrap=True)


def show_page(page: Page) -> None:
    """Prints everything on the page but the charts and the set-up."""
    say(page.title, "bold")
    say(page.subtitle)
    if page.tiles:
        show_table(Table([], [list(tile) for tile in page.tiles], numeric=False))
    for section in page.sections:
        if section.table and section.table.rows and section.title != "Set-up":
            say(section.title, "bold")
            show_table(section.table)
    for note in page.notes:
        say(f"Note: {note}", "yellow")
    for good, sentence in page.verdicts:
        say(sentence, "bold green" if good else "bold red")


@contextmanager
def progress_bar() -> Iterator[Callable[[float, str], None]]:
    """Yields a function of (fraction done, words). Without a terminal it logs a line now and then."""
    console = Console(stderr=True)
    columns = BarColumn(16), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    logged = monotonic()

    def update(fraction: float, words: str) -> None:
        nonlocal logged
        if console.is_terminal:
            bar.update(task, completed=min(fraction, 0.999), description=words, refresh=True)
        elif monotonic() - logged > LOG_INTERVAL_S:
            logged = monotonic()
            console.print(plain(words), soft_wrap=True)

    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Starting", total=1)
        yield update
