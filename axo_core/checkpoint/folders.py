"""The checkpoints of an output folder: finding, staging, publishing and rotating them.

Only renames change what is called `checkpoint-N`, so a kill at any moment leaves such a folder whole or absent.
The working folders start with an underscore, which the Trainer's Hub uploads leave out.
"""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator, Set
from pathlib import Path

from axo_core.checkpoint.manifest import MANIFEST, check_sizes, identity, superseded_by, sync, verify
from axo_core.checkpoint.records import DamagedCheckpointError
from axo_core.checkpoint.writes import SCRATCH_PREFIX

logger = logging.getLogger(__name__)

STAGING = "_staging"
_REPLACED = "_replaced"
_NAME = re.compile(r"checkpoint-[0-9]+")

Stamp = tuple[str, str, int]  # a checkpoint's name, the name of an entry in it, and when that was last written


def checkpoint_of(run_dir: Path, step: int) -> Path:
    return run_dir / f"checkpoint-{step}"


def checkpoints_in(run_dir: Path) -> dict[int, Path]:
    """Every checkpoint folder in `run_dir`, whole or not, by its step."""
    folders = [path for path in run_dir.glob("checkpoint-*") if _NAME.fullmatch(path.name) and path.is_dir()]
    return {int(folder.name.removeprefix("checkpoint-")): folder for folder in folders}


def file_of_run(folder: Path, name: str) -> Path:
    """The file `name` of a run's folder or a checkpoint. A checkpoint without one has that of its run."""
    resolved = folder.resolve()
    if resolved.name.startswith("checkpoint-") and not (folder / name).exists():
        return resolved.parent / name
    return folder / name


def newest_checkpoint(output_dir: str | os.PathLike[str]) -> str | None:
    """The newest whole checkpoint in `output_dir`, or None. Warns of each one of a higher step that it passes."""
    return next((str(folder) for _, folder in whole_checkpoints(Path(output_dir), check=verify)), None)


def whole_checkpoints(
    run_dir: Path, below: float = float("inf"), warn: bool = True, check: Callable[[Path], None] = check_sizes
) -> Iterator[tuple[int, Path]]:
    """Step and folder of each checkpoint under step `below` that passes `check`, newest first."""
    folders = _with_replaced(run_dir)
    superseded = {name for folder in folders.values() for name in superseded_by(folder)}
    for step, folder in sorted(folders.items(), reverse=True):
        if step >= below:
            continue
        if superseded and identity(folder) in superseded:
            if warn:
                logger.warning("Skipping %s: a later run in its folder has not come that far.", folder.name)
            continue
        try:
            check(folder)
        except DamagedCheckpointError as damage:
            if warn:
                logger.warning("Skipping the damaged %s: %s.", folder.name, damage)
        else:
            yield step, folder


def tidy(run_dir: Path) -> None:
    """Remove what an unfinished save left, after putting back a checkpoint that it had moved aside."""
    for folder in checkpoints_in(run_dir / _REPLACED).values():
        if not (run_dir / folder.name).exists():
            folder.rename(run_dir / folder.name)
    for folder in (run_dir / STAGING, run_dir / _REPLACED, *run_dir.glob(f"{SCRATCH_PREFIX}*")):
        shutil.rmtree(folder, ignore_errors=True)


def existing_files(run_dir: Path) -> set[Stamp]:
    """What the checkpoints in `run_dir` hold now."""
    return {_stamp(path) for folder in _with_replaced(run_dir).values() for path in folder.iterdir()}


def _with_replaced(run_dir: Path) -> dict[int, Path]:
    """Includes a checkpoint that a killed save had moved aside."""
    return checkpoints_in(run_dir / _REPLACED) | checkpoints_in(run_dir)


def adopt_early_files(staged: Path, target: Path, earlier: Set[Stamp]) -> None:
    """Stage the files that a subclass wrote to the checkpoint's final place before it called `super()`.

    An earlier run may have left a checkpoint there, whose files are among `earlier` and go with it.
    """
    for path in list(target.glob("*")):
        if path.name != MANIFEST and not (staged / path.name).exists() and _stamp(path) not in earlier:
            path.rename(staged / path.name)


def _stamp(path: Path) -> Stamp:
    return path.parent.name, path.name, max(entry.lstat().st_mtime_ns for entry in (path, *path.rglob("*")))


def publish(staged: Path, target: Path) -> None:
    """Rename a sealed folder into place. One of the same step waits aside, where a restart would still find it."""
    if target.exists():
        aside = target.parent / _REPLACED
        aside.mkdir(exist_ok=True)
        target.rename(aside / target.name)
    staged.rename(target)
    sync(target.parent)


def rotate(newest: Path, limit: int | None, best: str | None) -> None:
    """Keep `limit` checkpoints beside and including `newest`. It and the best one always stay.

    Those that are not whole go first, but only to make room: a user may have thinned or edited them on purpose.
    """
    if limit is None or limit <= 0:
        return
    run_dir = newest.parent
    folders = checkpoints_in(run_dir)
    now = next(step for step, folder in folders.items() if folder == newest)
    keep = {step for step, folder in folders.items() if step == now or (best and folder.name == Path(best).name)}
    whole = {step for step, folder in folders.items() if _has_all_files(folder)}
    # Higher steps than this one come from a run that was since taken up at an earlier point, so they rank lower.
    others = sorted(folders.keys() - keep, key=lambda step: (step not in whole, step > now, -step))
    keep.update(others[: max(0, limit - len(keep))])
    for step in folders.keys() - keep:
        (run_dir / STAGING).mkdir(exist_ok=True)
        folders[step].rename(run_dir / STAGING / f"old-{step}")  # `tidy` deletes it


def _has_all_files(folder: Path) -> bool:
    try:
        check_sizes(folder)
    except DamagedCheckpointError:
        return False
    return True
