"""`axo runs`: reads the run store. It imports no torch."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

from axo_core.monitoring import report
from axo_core.monitoring.charts import save_png
from axo_core.monitoring.logfile import strict_json
from axo_core.monitoring.logs import evaluation_losses
from axo_core.monitoring.store import Curve, Run, RunStore, default_store_path, open_store
from axo_core.names import printable

_ONLY_IN_RL = "frac_reward_zero_std"


def run(argv: Sequence[str]) -> None:
    words = list(argv)
    if not (set(words) & {"list", "show", "compare", "delete", "-h", "--help"}) and (not words or words[0][:1] == "-"):
        words.insert(0, "list")
    options = _parser().parse_args(words, argparse.Namespace(store=None, json=False))
    path = Path(os.path.expanduser(options.store or default_store_path()))
    if not path.exists() and (options.store or options.verb != "list"):
        raise FileNotFoundError(f"There is no run store at {path}. `axo train` makes one; --store names another.")
    {"list": _list, "show": _show, "compare": _compare, "delete": _delete}[options.verb](path, options)


def _parser() -> argparse.ArgumentParser:
    about = "List, show, compare or delete recorded runs. Any unique start of an id will do for it."
    parser = argparse.ArgumentParser("axo runs", description=about)
    verbs = parser.add_subparsers(dest="verb", required=True)
    listing = verbs.add_parser("list", help="the latest runs")
    listing.add_argument("--limit", type=int, help="how many runs (default: 20, or all with --json)")
    show = verbs.add_parser("show", help="one run's status, metrics and curve of loss or reward")
    show.add_argument("ids", metavar="ID", nargs=1, help="the run")
    show.add_argument("--settings", action="store_true", help="list every setting, not only the main ones")
    compare = verbs.add_parser("compare", help="several runs' curves, and the settings in which they differ")
    compare.add_argument("ids", metavar="ID", nargs="+", help="the runs")
    delete = verbs.add_parser("delete", help="remove runs from the store; their output folders stay")
    delete.add_argument("ids", metavar="ID", nargs="+", help="the runs")
    delete.add_argument("--force", action="store_true", help="also delete a run that is still running")
    for verb in (show, compare):
        verb.add_argument("--metric", help="draw this metric instead of the losses or rewards")
        verb.add_argument("--plot", metavar="FILE.png", nargs="?", const="runs.png", help="also write a picture")
    for command in (parser, listing, show, compare, delete):
        about = f"the run store (default: {default_store_path()})".replace("%", "%%")
        command.add_argument("--store", "--run_store", metavar="FILE", default=argparse.SUPPRESS, help=about)
        command.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print JSON")
    return parser


def _list(path: Path, options: argparse.Namespace) -> None:
    if options.limit is not None and options.limit < 1:
        raise ValueError(f"--limit {options.limit} would list nothing. Give a number of at least 1.")
    rows, total = [], 0
    if path.exists():
        with open_store(path) as store:
            total = store.count()
            runs = store.runs(min(options.limit or (total if options.json else 20), total))
            rows = [(run, _latest(store, run, _listed(store.keys(run.id)))) for run in runs]
    if options.json:
        _print_json([_described(run, latest, settings=False) for run, latest in rows])
    elif not rows:
        print(f"No runs are recorded in {printable(path)}. `axo train` records its runs there.")
    else:
        report.print_list(rows, total)


def _show(path: Path, options: argparse.Namespace) -> None:
    with open_store(path) as store:
        found = store.find(options.ids[0])
        keys = store.keys(found.id)
        latest = _latest(store, found, keys)
        drawn = _drawn(keys, options.metric)
        curves = {key: store.curve(found.id, key) for key in (keys if options.json else drawn)}
    _plot({key: curves[key] for key in drawn}, drawn, options)
    if options.json:
        _print_json(_described(found, latest) | {"metrics": curves})
    else:
        report.print_run(found, latest, curves, options.settings)


def _compare(path: Path, options: argparse.Namespace) -> None:
    with open_store(path) as store:
        runs = _distinct(store, options.ids)
        if len(runs) < 2:
            raise ValueError("`axo runs compare` needs two or more different runs. For one, use `axo runs show`.")
        latest = [_latest(store, run, store.keys(run.id)) for run in runs]
        drawn = _drawn(sorted({key for values in latest for key in values}), options.metric)
        metrics = [
            {key: store.curve(run.id, key) for key in drawn if key in recorded}
            for run, recorded in zip(runs, latest, strict=True)
        ]
    names = dict.fromkeys(name for run in runs for name in run.settings)
    values = {name: [run.settings.get(name) for run in runs] for name in names}
    differing = {name: found for name, found in values.items() if any(value != found[0] for value in found)}
    curves = {
        f"{run.id[:8]} {key} ({run.name})": curve
        for run, run_curves in zip(runs, metrics, strict=True)
        for key, curve in run_curves.items()
    }
    _plot(curves, drawn, options)
    if options.json:
        described = [
            _described(run, values, settings=False) | {"metrics": run_curves}
            for run, values, run_curves in zip(runs, latest, metrics, strict=True)
        ]
        _print_json({"runs": described, "differences": differing})
    else:
        report.print_comparison(runs, latest, differing, curves)


def _delete(path: Path, options: argparse.Namespace) -> None:
    with open_store(path, write=True) as store:  # one transaction: a mistake in any id deletes nothing
        runs = _distinct(store, options.ids)
        for found in runs:
            if found.status == "running" and not options.force:
                raise ValueError(f"Run {found.id[:8]} is still running. Stop it first, or add --force.")
            store.delete(found.id)
    if options.json:
        _print_json({"deleted": [found.id for found in runs]})
    else:
        print("\n".join(f"Deleted {found.id[:8]} ({printable(found.name)})" for found in runs))


def _distinct(store: RunStore, prefixes: list[str]) -> list[Run]:
    return list({found.id: found for found in map(store.find, prefixes)}.values())


def _latest(store: RunStore, run: Run, keys: list[str]) -> report.Latest:
    return {key: store.latest(run.id, key) for key in keys}


def _losses(keys: list[str]) -> list[str]:
    """The keys of the training loss and of each evaluation set's."""
    return [key for key in keys if key == "loss"] + list(evaluation_losses({key: key for key in keys}).values())


def _rewards(keys: list[str]) -> list[str]:
    return [key for key in report.REWARDS if key in keys]


def _listed(keys: list[str]) -> list[str]:
    return _losses(keys) + _rewards(keys)


def _drawn(keys: list[str], metric: str | None) -> list[str]:
    if metric is not None and metric not in keys:
        raise ValueError(f"No metric is called {metric!r}. The recorded ones are: {', '.join(keys) or 'none'}.")
    if metric is not None:
        return [metric]
    return _rewards(keys) if _ONLY_IN_RL in keys else _losses(keys)  # a policy's loss says little


def _plot(curves: dict[str, Curve], metrics: list[str], options: argparse.Namespace) -> None:
    if options.plot is None:
        return
    if not curves:
        raise ValueError("There is no loss to plot: nothing has been logged yet.")
    path = Path(os.path.expanduser(options.plot))
    if path.suffix.lower() != ".png":
        raise ValueError(f"--plot writes a PNG, and {options.plot!r} does not end in .png.")
    save_png(curves, path, metrics[0])
    if not options.json:
        print(f"Wrote {printable(path)}")


def _described(run: Run, latest: report.Latest, settings: bool = True) -> dict[str, object]:
    return {key: value for key, value in vars(run).items() if settings or key != "settings"} | {"latest": latest}


def _print_json(value: object) -> None:
    print(json.dumps(strict_json(value)))
