"""Draws curves: as a one-line trend, as a chart of Braille dots, and as a PNG."""

import math
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean

from rich.text import Text

from axo_core.extras import require_extra
from axo_core.monitoring.text import number
from axo_core.names import printable

Points = Sequence[tuple[int, float]]

_LEVELS = "▁▂▃▄▅▆▇█"
_ASCII = str.maketrans("┌┐└┘┬─│┤", "+++++-||")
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
    import plotext

    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.theme("simple").plot_size(max(width, 20), height + 3)
    steps = [step for points in finite.values() for step, _ in points]
    ticks = sorted({min(steps) + (max(steps) - min(steps)) * quarter // 4 for quarter in range(5)})
    figure.ruler("x").ticks(ticks, [number(step) for step in ticks])
    for points, colour, mark in zip(finite.values(), cycle(_COLOURS), cycle(_MARKS)):
        size = math.ceil(len(points) / (2 * width))  # the points that share a dot, of which a character has two across
        means = [map(fmean, zip(*points[start : start + size], strict=True)) for start in range(0, len(points), size)]
        marker = plotext.marker(mark if marks else "braille", plotext.pixel(colour))
        figure.draw(figure.signal(*map(list, zip(*means, strict=True)), marker=marker).lines())
    drawn = figure.build().string().rstrip("\n")
    text = Text.from_ansi(drawn.translate(_ASCII) if marks else drawn, no_wrap=True, overflow="crop")
    for name, colour, mark in zip(finite, cycle(_COLOURS), cycle(_MARKS)):
        lost = len(curves[name]) - len(finite[name])
        note = f" ({lost:,} not finite)" if lost else ""
        text.append(f"\n  {mark if marks else '●'} {printable(name)}{note}", colour)
    return text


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
