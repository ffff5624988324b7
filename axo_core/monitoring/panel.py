"""The live panel's look."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Group
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from axo_core.monitoring.charts import sparkline
from axo_core.monitoring.screen import Screen
from axo_core.monitoring.text import as_number, duration, number
from axo_core.names import printable

_WIDEST = 120
_CELL = 27  # the least width that holds a label and its value
_MOST_EXTRAS = 12


class PanelDisplay:
    """The display that `LivePanelCallback` makes for each run, unless it is given another."""

    def __init__(self, title: str = "", shared: bool = False) -> None:
        self._title = title
        self._values: dict[str, Any] = {}
        self._losses: deque[float] = deque(maxlen=_WIDEST)
        self._rewards: deque[float] = deque(maxlen=_WIDEST)
        self._screen = Screen(self.render, shared)

    def start(self, total_steps: int) -> None:
        self._values["total_steps"] = total_steps
        self._screen.start()

    def update(self, *, loss: float | None = None, **values: object) -> None:
        """Take a training log."""
        if loss is not None:
            self._losses.append(loss)
        self.show(loss=loss, **values)

    def show(self, **values: object) -> None:
        """Take what changes between logs, and what only this display shows. None keeps the earlier value."""
        reward = as_number(values.get("reward"))
        if reward is not None:
            self._rewards.append(reward)
        self._values = self._values | {key: value for key, value in values.items() if value is not None}
        self._screen.stale = True

    def stop(self) -> None:
        self._screen.stop()

    def render(self, width: int) -> Panel:
        values, width = self._values, min(width, _WIDEST)
        inner = width - 4
        step, total = values.get("step", 0), max(values.get("total_steps", 1), 1)
        progress = Table.grid(Column(no_wrap=True, width=6), Column(ratio=1), Column(no_wrap=True), expand=True)
        progress.add_row(
            Text("step".ljust(6), "dim"),
            ProgressBar(total, step, complete_style="cyan", finished_style="green"),
            Text(f" {100 * step // total:>3}%  {step:,}/{total:,}", "bold"),
        )
        trends = [self._trend("loss", values.get("loss"), self._losses, inner)]
        if self._rewards:
            trends.append(self._trend("reward ", self._rewards[-1], self._rewards, inner))
        sample = [_completion(values["completion"], inner)] if "completion" in values else []
        title = Text(printable(self._title), "bold")
        title.truncate(max(inner - 4, 1), overflow="ellipsis")
        body = Group(progress, *trends, _cells(_fields(values), inner), *sample)
        return Panel(body, title=title if self._title else None, title_align="left", border_style="blue", width=width)

    def _trend(self, label: str, latest: float | None, history: deque[float], width: int) -> Text:
        label = label.ljust(6)
        line = sparkline(list(history.copy())[-max(width - 16, 1) :]) if self._screen.is_unicode else ""
        shown = number(latest).ljust(16 - len(label))
        return Text.assemble((label, "dim"), (shown, "bold"), (line, "cyan"), no_wrap=True)


def _completion(text: str, width: int) -> Text:
    """On one line, with control characters spelled out. A `Text` reads no markup."""
    line = Text.assemble(("completion ", "dim"), printable(text[:width]), no_wrap=True)
    line.truncate(width, overflow="ellipsis")
    return line


def _fields(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    def shown(key: str, form: Callable[[float], str] = number) -> str:
        return form(values[key]) if key in values else ""

    evaluations = values.get("eval_losses") or {"": None}
    named = [(f"eval {name or 'loss'}", number(loss)) for name, loss in evaluations.items()]
    named += [("eval reward", shown("eval_reward"))] if "eval_reward" in values else []
    extras = [(name, number(value)) for name, value in values.get("metrics", {}).items()]
    return [
        ("epoch", shown("epoch", "{:.2f}".format)),
        named[0],
        ("learning rate", shown("lr", "{:.2e}".format)),
        ("grad norm", shown("grad_norm")),
        ("tokens/s/device", shown("speed")),
        ("packing", shown("packing_efficiency", "{:.1%}".format)),
        ("time left", shown("remaining", duration)),
        ("memory", shown("gpu_mem", str)),
        *(named[1:] + extras)[:_MOST_EXTRAS],
    ]


def _cells(fields: list[tuple[str, str]], width: int) -> Text:
    """Labels and values in as many columns as fit. A long label gives way to its value."""
    columns = 4 if width >= 4 * _CELL else 2 if width >= 2 * _CELL else 1
    room = (width - 3 * (columns - 1)) // columns
    text = Text(no_wrap=True, overflow="crop")
    for index, (label, value) in enumerate(fields):
        cell = Text(printable(label))
        cell.truncate(max(room - len(value) - 1, 1), overflow="ellipsis", pad=True)
        text.append("" if index == 0 else "   " if index % columns else "\n")
        text.append(cell.plain + " ", "dim").append(value, "bold")
    return text
