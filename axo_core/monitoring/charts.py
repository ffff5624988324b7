"""Draws curves: as a one-line trend, as a chart of Braille dots, and as a PNG."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle, pairwise
from pathlib import Path

from rich.text import Text

from axo_core.extras import require_extra
from axo_core.monitoring.text import number
from axo_core.names import printable

Points = Sequence[tuple[int, float]]

_LEVELS = "▁▂▃▄▅▆▇█"
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))  # a Braille cell's bits, by row and column
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")
_MARKS = "*+ox#@%="


def sparkline(values: Sequence[float]) -> str:
    """A character for each value, with `!` for one that is not finite."""
    finite = [value for value in values if math.isfinite(value)]
    low = min(finite, default=0.0)
    span = max(finite, default=0.0) - low
    return "".join(
        "!" if not math.isfinite(value) else _LEVELS[round((value - low) / span * 7) if 0 < span < math.inf else 3]
        for value in values
    )


def chart(curves: Mapping[str, Points], width: int, height: int = 12, marks: bool = False) -> Text | None:
    """The curves with axes and a legend, or None if they have no finite point.

    Colour tells the curves apart. With `marks`, for where there is no colour, each has a character of its own.
    """
    finite = {name: [point for point in points if math.isfinite(point[1])] for name, points in curves.items()}
    finite = {name: points for name, points in finite.items() if points}
    if not finite:
        return None
    first, last = min(points[0][0] for points in finite.values()), max(points[-1][0] for points in finite.values())
    margin = 11
    columns = max(width - margin, 10)
    across, down = (1, 1) if marks else (2, 4)
    binned = {name: _binned(points, first, last, columns * across) for name, points in finite.items()}
    low = min(value for points in binned.values() for _, value in points)
    high = max(value for points in binned.values() for _, value in points)

    cells: dict[tuple[int, int], tuple[int, int]] = {}  # (row, column): (curve, dots)
    for index, points in enumerate(binned.values()):
        scale = (height * down - 1) / (high - low) if 0 < high - low < math.inf else 0
        for x, y in _joined(
            [(x, round((high - value) * scale) if scale else height * down // 2) for x, value in points]
        ):
            cell = y // down, x // across
            cells[cell] = index, cells.get(cell, (0, 0))[1] | _DOTS[y % down][x % across]

    text = Text(no_wrap=True, overflow="crop")
    for row in range(height):
        label = f"{high - (high - low) * row / (height - 1):.4g}" if row in (0, height // 2, height - 1) else ""
        text.append(f"{label:>{margin - 2}} {'|' if marks else '┤' if label else '│'}", "dim")
        for column in range(max((c + 1 for r, c in cells if r == row), default=0)):
            index, dots = cells.get((row, column), (0, 0))
            drawn = " " if not dots else _MARKS[index % len(_MARKS)] if marks else chr(0x2800 + dots)
            text.append(drawn, _COLOURS[index % len(_COLOURS)] if dots else None)
        text.append("\n")
    left = f"step {number(first)}"
    text.append(" " * (margin - 1) + ("+" + "-" * columns if marks else "└" + "─" * columns) + "\n", "dim")
    text.append(" " * margin + left + number(last).rjust(columns - len(left)), "dim")
    for name, colour, mark in zip(finite, cycle(_COLOURS), cycle(_MARKS)):
        lost = len(curves[name]) - len(finite[name])
        note = f" ({lost:,} not finite)" if lost else ""
        text.append(f"\n{' ' * margin}{mark if marks else '●'} {printable(name)}{note}", colour)
    return text


def _binned(points: Points, first: int, last: int, columns: int) -> list[tuple[int, float]]:
    """The mean of the points that fall into each column."""
    groups: dict[int, list[float]] = {}
    scale = (columns - 1) / max(last - first, 1)
    for step, value in points:
        groups.setdefault(round((step - first) * scale), []).append(value)
    return [(column, sum(value / len(values) for value in values)) for column, values in groups.items()]


def _joined(points: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The points, and those of the straight lines between them."""
    line = points[:1]
    for (x0, y0), (x1, y1) in pairwise(points):
        steps = max(abs(x1 - x0), abs(y1 - y0))
        line += [(round(x0 + (x1 - x0) * i / steps), round(y0 + (y1 - y0) * i / steps)) for i in range(1, steps + 1)]
    return line


def save_png(curves: Mapping[str, Points], path: Path, label: str) -> None:
    require_extra("matplotlib", "plot", "--plot")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    lines = [
        axes.plot(*zip(*points, strict=True), marker="o" if len(points) < 30 else "", markersize=4)[0]
        for points in curves.values()
    ]
    for text in axes.legend(lines, map(printable, curves)).get_texts():
        text.set_parse_math(False)  # a name with two dollar signs is not a formula
    axes.set_xlabel("step")
    axes.set_ylabel(printable(label), parse_math=False)
    axes.grid(alpha=0.3)
    figure.savefig(path, format="png")
