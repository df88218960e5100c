"""A report as data, which the HTML page and the terminal both show."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.resources import files

import jinja2

from loadgen.load.watch import Sample
from loadgen.report.svg import Line


@dataclass(frozen=True)
class Table:
    head: list[str]
    rows: list[list[str]]
    numeric: bool = True  # right-aligns every column but the first


@dataclass(frozen=True)
class Figure:
    title: str
    svg: str
    wide: bool = False  # the page's whole width, instead of half
    narrow: bool = False  # a third of it


@dataclass(frozen=True)
class Section:
    title: str
    about: str = ""
    table: Table | None = None
    figures: list[Figure] = field(default_factory=list)


@dataclass(frozen=True)
class Page:
    title: str
    subtitle: str
    verdicts: list[tuple[bool, str]]  # good news or bad, and the sentence
    tiles: list[tuple[str, str, str]]  # name, value, small print
    notes: list[str]
    sections: list[Section]

    def html(self) -> str:
        template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
        return jinja2.Template(template, autoescape=True, trim_blocks=True).render(page=self)


def gauge_lines(samples: Sequence[Sample], kind: str, *, unit: float = 1, steps: bool = False) -> list[Line]:
    """A line for each gauge named "kind/which"."""
    names = sorted({name for sample in samples for name in sample if name.partition("/")[0] == kind})
    return [
        Line(
            name.partition("/")[2],
            [(sample["t"], sample[name] / unit) for sample in samples if name in sample],
            dashed=kind == "workers" and index % 2 == 1,  # equal pools would hide each other
            steps=steps,
        )
        for index, name in enumerate(names)
    ]
