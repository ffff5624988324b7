"""Recorded runs as tables and charts in the terminal."""

import json
import sys
import time
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from axo_core.monitoring.charts import chart
from axo_core.monitoring.store import Curve, Run
from axo_core.monitoring.text import duration, number
from axo_core.names import printable

Latest = Mapping[str, float | None]  # the last value of each of a run's metrics

REWARDS = ("reward", "eval_reward")
_COLOURS = {"running": "cyan", "completed": "green", "failed": "red", "killed": "yellow"}
_MAIN_SETTINGS = (
    "model/name_or_path dataset learning_rate lr_scheduler_type warmup_steps optim weight_decay num_train_epochs "
    "per_device_train_batch_size gradient_accumulation_steps max_seq_length sample_packing objective orpo_alpha "
    "peft/r seed"
)


def print_list(rows: Sequence[tuple[Run, Latest]], total: int) -> None:
    console = _console()
    rewards = [key for key in REWARDS if any(key in latest for _, latest in rows)]
    metrics = ["loss", "eval loss", *(key.replace("_", " ") for key in rewards)]
    table = _table("id", "name", "status", "steps", *metrics, "started", "time")
    for run, latest in rows:
        evaluated = next((value for key, value in latest.items() if key.endswith("_loss")), None)
        values = (latest.get("loss"), evaluated, *map(latest.get, rewards))
        cells = (_steps(run), *map(number, values), _date(run.started), duration(run.seconds))
        table.add_row(_text(run.id[:8]), _text(run.name), _status(run), *map(_text, cells))
    # The id is what the next command needs, so the name gives way first and then the last columns.
    for column in table.columns:
        column.no_wrap = column.header != "name"
    table.columns[1].max_width = 60
    if console.width < 100 + 12 * len(rewards):
        del table.columns[7 if console.width >= 80 else 5 :]
    older = total - len(rows)
    _print(console, table, Text(f"{older:,} older; --limit shows more", "dim") if older > 0 else None)


def print_run(run: Run, latest: Latest, curves: Mapping[str, Curve], every_setting: bool) -> None:
    console = _console()
    facts = _table("run", run.id)
    facts.add_row("name", _text(run.name))
    facts.add_row("status", _status(run) + _text(f" ({run.error})" if run.error else ""))
    for label, value in (("steps", _steps(run)), ("started", _date(run.started)), ("time", duration(run.seconds))):
        facts.add_row(label, _text(value))
    facts.add_row("output_dir", _text(run.output_dir))
    metrics = _rows(("metric", "latest"), ((key, number(value)) for key, value in latest.items()))
    names = run.settings if every_setting else [n for n in _MAIN_SETTINGS.split() if run.settings.get(n) is not None]
    heading = ("setting", "value" if every_setting else "value (--settings lists all)")
    settings = _rows(heading, ((name, _setting(run.settings[name])) for name in names))
    _print(console, facts, _chart(console, curves), metrics, settings)


def print_comparison(
    runs: Sequence[Run], latest: Sequence[Latest], differing: Mapping[str, list[object]], curves: Mapping[str, Curve]
) -> None:
    console = _console()
    table = _table("run", *(run.id[:8] for run in runs))
    table.add_row("name", *(_text(run.name) for run in runs))
    table.add_row("status", *map(_status, runs))
    table.add_row("steps", *(_text(_steps(run)) for run in runs))
    table.add_row("time", *(_text(duration(run.seconds)) for run in runs), end_section=True)
    table.add_row()
    table.add_row(Text("settings that differ" if differing else "no setting differs", "bold"))
    for name, values in differing.items():
        table.add_row(_text(name), *(_text(_setting(value)) for value in values))
    table.add_row()
    table.add_row(Text("latest metrics", "bold"))
    for key in dict.fromkeys(key for values in latest for key in values):
        table.add_row(_text(key), *(_text(number(values.get(key))) for values in latest))
    _print(console, table, _chart(console, curves))


def _console() -> Console:
    # In a pipe nothing should be folded, so that `grep` finds a whole line.
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 400)


def _print(console: Console, *parts: RenderableType | None) -> None:
    blocks = []
    for part in filter(None, parts):
        with console.capture() as captured:
            console.print(part)
        blocks.append("\n".join(line.rstrip() for line in captured.get().splitlines()))
    print("\n\n".join(blocks).encode(console.encoding, "replace").decode(console.encoding))


def _chart(console: Console, curves: Mapping[str, Curve]) -> Text | None:
    marks = console.options.ascii_only or (len(curves) > 1 and (console.color_system is None or console.no_color))
    return chart(curves, min(console.width, 100), marks=marks)


def _table(*headers: str) -> Table:
    return Table(*(Column(printable(header), overflow="fold") for header in headers), box=None, pad_edge=False)


def _rows(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table | None:
    table = _table(*headers)
    for row in rows:
        table.add_row(*map(_text, row))
    return table if table.row_count else None


def _text(value: str) -> Text:
    return Text(printable(value))


def _setting(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _status(run: Run) -> Text:
    return Text.assemble((printable(run.status), _COLOURS.get(run.status, "")))


def _steps(run: Run) -> str:
    return f"{run.step:,}/{run.max_steps:,}"


def _date(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
