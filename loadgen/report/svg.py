"""Small charts, each a complete SVG document that can be saved as it is or put in a page. Text is escaped."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

Point = tuple[float, float]
Span = tuple[str, float, float]  # kind, start, end

# Okabe and Ito's colours, which stay distinct for colour-blind readers.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b7280", "#111827")
MUTED, GRID = "#5b6472", "#e8eaee"
LETTER_WIDTH = 6.6
LEGEND_ROW = 18


@dataclass(frozen=True)
class Line:
    name: str
    points: Sequence[Point]
    color: str | None = None
    dashed: bool = False
    dots: bool = False
    steps: bool = False


def number(value: float | None) -> str:
    """About three significant figures, and never an exponent above 0.001."""
    if value is None:
        return "–"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def line_chart(
    lines: Sequence[Line],
    x_label: str,
    y_label: str,
    *,
    log_x: bool = False,
    log_y: bool = False,
    x_mark: tuple[str, float] | None = None,
    y_mark: tuple[str, float] | None = None,
    width: int = 520,
    height: int = 230,
) -> str:
    """A mark is a labelled rule, such as a target. An axis is logarithmic only if its data span a decade."""
    colors = [line.color or PALETTE[index % len(PALETTE)] for index, line in enumerate(lines)]
    canvas = _Canvas(width, height, {line.name: color for line, color in zip(lines, colors, strict=True)})
    xs, ys = ([point[axis] for line in lines for point in line.points] for axis in (0, 1))
    x = _Axis(xs, canvas.left, canvas.right, log_x)
    y = _Axis(ys + ([y_mark[1]] if y_mark else []), canvas.bottom, canvas.top, log_y, headroom=1.06)
    canvas.x_axis(x, x_label)
    canvas.y_axis(y, y_label)
    rule = f'stroke="{MUTED}" stroke-dasharray="2 3"'
    if x_mark and x.low <= x_mark[1] <= x.high:
        canvas.add(f'<path d="M{x(x_mark[1])} {canvas.top}V{canvas.bottom}" {rule}/>')
        canvas.text(x(x_mark[1]) - 4, canvas.bottom - 6, x_mark[0], "end")
    if y_mark:
        canvas.add(f'<path d="M{canvas.left} {y(y_mark[1])}H{canvas.right}" {rule}/>')
        canvas.text(canvas.left + 6, y(y_mark[1]) + 13, y_mark[0])
    for line, color in zip(lines, colors, strict=True):
        moves = [
            f"M{x(a)} {y(b)}" if not index else f"H{x(a)}V{y(b)}" if line.steps else f"L{x(a)} {y(b)}"
            for index, (a, b) in enumerate(line.points)
        ]
        dash = ' stroke-dasharray="5 4"' * line.dashed
        canvas.add(f'<path d="{"".join(moves)}" fill="none" stroke="{color}" stroke-width="1.8"{dash}/>')
        for a, b in line.points if line.dots or len(line.points) == 1 else ():
            tip = escape(f"{line.name}: {number(b)} at {number(a)}")
            canvas.add(f'<circle cx="{x(a)}" cy="{y(b)}" r="3" fill="{color}"><title>{tip}</title></circle>')
    return canvas.finish(f"{y_label} against {x_label}")


def span_chart(
    rows: Sequence[Sequence[Span]],
    colors: Mapping[str, str],
    x_label: str,
    *,
    x_max: float = 0,
    width: int = 1080,
    row_height: float = 7,
) -> str:
    """Rows of coloured spans, such as requests by stage or slots by use. `x_max` aligns several charts."""
    used = {kind for row in rows for kind, _, _ in row}
    legend = {kind: color for kind, color in colors.items() if kind in used}
    canvas = _Canvas(width, round(len(rows) * row_height) + 48, legend, left=16)
    x = _Axis([x_max, *(end for row in rows for _, _, end in row)], canvas.left, canvas.right)
    canvas.x_axis(x, x_label)
    for index, row in enumerate(rows):
        for kind, start, end in row:
            if end > start:
                canvas.add(
                    f'<rect x="{x(start)}" y="{canvas.top + index * row_height:.1f}" fill="{colors[kind]}" '
                    f'width="{max(0.3, x(end) - x(start)):.1f}" height="{row_height * 0.8:.1f}">'
                    f"<title>{escape(kind)}: {number(end - start)}</title></rect>"
                )
    return canvas.finish(f"{', '.join(legend)} over {x_label}")


def bar_chart(bars: Mapping[str, float], x_label: str, *, color: str = PALETTE[0], width: int = 520) -> str:
    left = min(width // 2, round(max(map(len, bars), default=0) * LETTER_WIDTH) + 16)
    canvas = _Canvas(width, len(bars) * 26 + 48, {}, left=left)
    x = _Axis(bars.values(), canvas.left, canvas.right - 40)
    canvas.x_axis(x, x_label)
    for index, (name, value) in enumerate(bars.items()):
        top = canvas.top + index * 26 + 4
        canvas.add(f'<rect x="{left}" y="{top}" width="{x(value) - left:.1f}" height="18" fill="{color}"/>')
        canvas.text(left - 6, top + 13, name, "end")
        canvas.text(x(value) + 5, top + 13, number(value))
    return canvas.finish(x_label)


class _Axis:
    """Maps values to pixels."""

    def __init__(
        self, values: Iterable[float], start: float, end: float, log: bool = False, headroom: float = 1
    ) -> None:
        values = list(values)
        high = max(values, default=0) or 1
        low = max(min((value for value in values if value > 0), default=high), high / 1e5)
        self._start, self._end, self._log = start, end, log and high / low >= 10
        if self._log:
            leads = (1, 2, 5) if high / low < 500 else (1,)
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            ticks = [lead * 10.0**power for power in powers for lead in leads]
            first = max((tick for tick in ticks if tick <= low), default=low)
            last = min((tick for tick in ticks if tick >= high), default=high)
            self.ticks = [tick for tick in ticks if first <= tick <= last]
            self.low, self.high = first, last
        else:
            unit = 10.0 ** math.floor(math.log10(high / 6))
            step = next(unit * lead for lead in (1, 2, 5, 10) if unit * lead * 6 >= high * 0.999)
            if all(value == int(value) for value in values):
                step = max(1, step)
            self.low, self.high = 0, high * headroom
            self.ticks = [index * step for index in range(math.floor(self.high / step + 1e-9) + 1)]

    def __call__(self, value: float) -> float:
        if self._log:
            share = math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        else:
            share = value / self.high
        return round(self._start + share * (self._end - self._start), 1)


class _Canvas:
    """A plot area under a legend, which adds to the height."""

    def __init__(self, width: int, height: int, legend: Mapping[str, str], left: int = 62) -> None:
        self._parts: list[str] = []
        x, y = float(left), 0
        for name, color in legend.items():
            if not name:
                continue
            name = name if len(name) <= 40 else name[:39] + "…"
            needed = len(name) * LETTER_WIDTH + 28
            if not y or x + needed > width:
                x, y = left, y + LEGEND_ROW
            self.add(f'<rect x="{x:.0f}" y="{y - 13}" width="10" height="10" rx="2" fill="{color}"/>')
            self.text(x + 14, y - 4, name)
            x += needed
        y = max(y, LEGEND_ROW)  # so that charts with and without a legend line up
        self._width, self._height = width, height + y
        self.left, self.right, self.top, self.bottom = left, width - 22, y + 8, self._height - 40

    def add(self, element: str) -> None:
        self._parts.append(element)

    def text(self, x: float, y: float, words: str, anchor: str = "start", extra: str = "") -> None:
        self.add(f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{extra}>{escape(words)}</text>')

    def x_axis(self, axis: _Axis, label: str) -> None:
        for tick in axis.ticks:
            self.add(f'<path d="M{axis(tick)} {self.top}V{self.bottom}" stroke="{GRID}"/>')
            self.text(axis(tick), self.bottom + 16, number(tick), "middle")
        self.text((self.left + self.right) / 2, self.bottom + 34, label, "middle")

    def y_axis(self, axis: _Axis, label: str) -> None:
        for tick in axis.ticks:
            self.add(f'<path d="M{self.left} {axis(tick)}H{self.right}" stroke="{GRID}"/>')
            self.text(self.left - 6, axis(tick) + 4, number(tick), "end")
        self.text(-(self.top + self.bottom) / 2, 12, label, "middle", ' transform="rotate(-90)"')

    def finish(self, description: str) -> str:
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {self._width} {self._height}" '
            f'width="{self._width}" height="{self._height}" role="img" aria-label="{escape(description)}" '
            f'font-family="system-ui, sans-serif" font-size="11.5" fill="{MUTED}">'
            f'<rect width="100%" height="100%" fill="#fff"/>{"".join(self._parts)}</svg>'
        )
