"""One live run to an output folder. The operating system holds the lock, so a killed run leaves none."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from accelerate import PartialState
from filelock import FileLock, Timeout

from axo_core.parallel.groups import failing_together

LOCK = "_lock"


@contextmanager
def owning(run_dir: Path, saves_here: bool) -> Iterator[None]:
    """Hold `run_dir` on the ranks that save, or raise on all. filelock keeps forked loader workers from holding it."""
    first = PartialState().is_main_process
    with ExitStack() as held:
        with failing_together():
            if first:
                held.callback(_acquire(run_dir).release)
        if saves_here and not first:
            with suppress(ValueError):  # this node shares its disk with the one that has the lock
                held.callback(_acquire(run_dir).release)
        yield


def check_free(run_dir: Path) -> None:
    """Raise now what `owning` would raise later."""
    with failing_together():
        if PartialState().is_main_process and (run_dir / LOCK).exists():
            _acquire(run_dir).release()


def _acquire(run_dir: Path) -> FileLock:
    lock = FileLock(run_dir / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise ValueError(
            f"Another run is training in {run_dir}. Wait for it to end, or choose another output_dir."
        ) from None
    return lock
