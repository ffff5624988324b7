"""Saves a model into a folder that holds other things too, so that it cannot be renamed into place as a checkpoint is.

The files are written to a folder inside it, whose name says how far the save has come:

    _saving-N   being written. After a kill it is discarded, and the earlier model is untouched.
    _saved-N    whole. What it outdates is being removed, the config first, so that the folder no longer loads.
    _moving-N   its files are being moved out, the config last.

From the second name on, `finish_saves` completes what a kill left. N keeps apart nodes that share a disk.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import mkdtemp

from axo_core.checkpoint.manifest import sync
from axo_core.checkpoint.model_files import CONFIGS, outdated_files
from axo_core.checkpoint.writes import explaining_failed_write

logger = logging.getLogger(__name__)

_STAGES = ("_saving", "_saved", "_moving")
_CARD = "README.md"
_ADVICE = "What the folder held is intact. Make room, then save again or resume from the newest checkpoint."


@contextmanager
def staged_model(folder: Path, writes: bool, node: int = 0) -> Iterator[Path]:
    """Yields the place to save a model for `folder`. Only a rank that `writes` touches the disk, and none waits."""
    staged = folder / f"{_STAGES[0]}-{node}"
    if not writes:
        yield staged
        return
    try:
        with explaining_failed_write(folder, _ADVICE):
            _finish(folder, str(node))
            staged.mkdir(parents=True)
            if (folder / _CARD).exists():  # peft adds to the card that it finds, and otherwise writes a new one
                shutil.copyfile(folder / _CARD, staged / _CARD)
            yield staged
            for path in (*staged.rglob("*"), staged):
                sync(path)
    except BaseException:
        shutil.rmtree(staged, ignore_errors=True)
        raise
    staged.rename(folder / f"{_STAGES[1]}-{node}")
    _finish(folder, str(node))


def finish_saves(folder: Path) -> None:
    """Complete or discard the saves that were killed in `folder`. No other process may be saving there."""
    nodes = {path.name.rpartition("-")[2] for stage in _STAGES for path in folder.glob(f"{stage}-[0-9]*")}
    for node in sorted(nodes):
        _finish(folder, node)


def _finish(folder: Path, node: str) -> None:
    saving, saved, moving = (folder / f"{stage}-{node}" for stage in _STAGES)
    shutil.rmtree(saving, ignore_errors=True)
    if saved.is_dir():
        _clear_way(folder, saved)
        saved.rename(moving)
    if moving.is_dir():
        _move_contents(moving, folder)
        sync(folder)


def _clear_way(folder: Path, saved: Path) -> None:
    replaced, orphaned = outdated_files(folder, saved)
    if orphaned:
        aside = Path(mkdtemp(prefix="_earlier-", dir=folder))
        for path in orphaned:
            with suppress(FileNotFoundError):  # another node was first
                path.rename(aside / path.name)
        names = ", ".join(path.name for path in orphaned)
        logger.warning("These files of an earlier model would be read as the new one's: %s. See %s.", names, aside)
    configs = [folder / name for name in CONFIGS if (saved / name).exists()]
    for path in (*configs, *replaced):
        path.unlink(missing_ok=True)


def _move_contents(source: Path, target: Path) -> None:
    for path in sorted(source.iterdir(), key=lambda path: path.name in CONFIGS):
        if path.is_dir() and (target / path.name).is_dir():
            _move_contents(path, target / path.name)
        else:
            path.replace(target / path.name)
    source.rmdir()
