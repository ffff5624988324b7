"""Writing a file so that it is whole or absent, and saying so plainly when the disk refuses."""

import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

SCRATCH_PREFIX = "_writing-"
# torch.save and tokenizers report a failed write without an error number, in a RuntimeError and a bare Exception.
_FAILED_WRITE = re.compile(
    r"PytorchStreamWriter|unexpected pos|iostream error|inline_container|No space left|\(os error \d+\)"
)


class FailedWriteError(OSError):
    """The disk is full, or refuses a write."""


@contextmanager
def whole_file(path: Path) -> Iterator[Path]:
    """Yields the place to write to, and then renames that file to `path`.

    The place is in a folder of its own, because safetensors puts a temporary file of a random name beside it. What a
    kill leaves there is cleared by the next write of `path`, or by the next run in its folder.
    """
    scratch = path.with_name(SCRATCH_PREFIX + path.name)
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch / path.name
        (scratch / path.name).replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def explaining_failed_write(target: Path, advice: str | Callable[[], str]) -> Iterator[None]:
    """Turn each library's report of a failed write into one `FailedWriteError`, which ends with `advice`."""
    from torch.distributed.checkpoint.api import CheckpointException  # here, as `axo eval --help` must not load torch

    try:
        yield
    except FailedWriteError:
        raise
    except (Exception, CheckpointException) as error:
        is_about_files = isinstance(error, OSError | SafetensorError | CheckpointException)
        if not is_about_files and not _FAILED_WRITE.search(str(error)):
            raise
        cause = (str(error).strip().splitlines() or [type(error).__name__])[-1]
        room = _room(target if target.is_dir() else target.parent)
        way_out = advice if isinstance(advice, str) else advice()
        raise FailedWriteError(
            f"Could not write {target}: the disk is full or refuses the write ({room}; {cause}). {way_out}"
        ) from error


def _room(folder: Path) -> str:
    if not folder.exists():
        return "the folder is gone"
    return f"{shutil.disk_usage(folder).free / 2**20:,.0f} MiB were free"
