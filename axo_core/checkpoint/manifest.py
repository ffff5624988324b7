"""Tells a whole checkpoint from a damaged one: by its manifest or, for the stock Trainer's, by its files' structure."""

import os
import re
import time
import zipfile
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from hashlib import file_digest
from pathlib import Path
from uuid import uuid4

import xxhash
from safetensors import SafetensorError, safe_open

from axo_core.checkpoint.records import DamagedCheckpointError, read_json, read_record, write_record

MANIFEST = "manifest.json"
TRAINER_STATE = "trainer_state.json"
_WEIGHTS = ("*.safetensors", "[!_]*/adapter_model.*", "adapter_model.bin", "pytorch_model*", "global_step*")
_NOT_WEIGHTS = ("reference_scores", "data_position")
_OPTIMIZER = ("optimizer*", "*-optimizer.pt", "global_step*/*optim_states.pt")
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "rng_state")
_CLOCK_TICK_NS = 20_000_000
# The files that name the rank which wrote them: FSDP's shards, DeepSpeed's, and the random states.
_OF_A_RANK = re.compile(r"__(\d+)_\d+\.distcp|\w*zero_pp_rank_(\d+)_mp_rank_\w+\.pt|rng_state_(\d+)\.pth")

Version = tuple[str, int, int]  # a file's name in its checkpoint, its size, and when it was written


def hash_own_files(folder: Path, rank: int) -> dict[Version, str]:
    """Flush the shards that this rank has written, and return their checksums for `seal`."""
    matches = {path: _OF_A_RANK.fullmatch(path.name) for path in folder.rglob("*") if path.is_file()}
    own = [path for path, match in matches.items() if match and str(rank) in match.groups()]
    checksums = _flush_and_hash(own)
    return {_version(folder, path): checksum for path, checksum in checksums.items()}


def seal(folder: Path, supersedes: Iterable[Path] = (), hashed: Mapping[Version, str] | None = None) -> None:
    """Flush everything in `folder` to the disk, then add the manifest.

    Args:
        supersedes: checkpoints of higher steps that were written before this one.
        hashed: what the ranks have flushed and hashed themselves, which is not read again.
    """
    entries = sorted(path for path in folder.rglob("*") if path != folder / MANIFEST)
    files = {_version(folder, path): path for path in entries if path.is_file()}
    known = {path: hashed[version] for version, path in files.items() if hashed and version in hashed}
    known |= _flush_and_hash([path for path in files.values() if path not in known])
    for path in filter(Path.is_dir, entries):
        sync(path)
    sizes = {name: size for name, size, _ in files}
    checksums = {name: known[path] for (name, _, _), path in files.items()}
    superseded = sorted(filter(None, map(identity, supersedes)))
    write_record(
        folder / MANIFEST, {"files": sizes, "xxh3_128": checksums, "id": uuid4().hex, "supersedes": superseded}
    )
    sync(folder / MANIFEST)
    sync(folder)


def _flush_and_hash(files: list[Path]) -> dict[Path, str]:
    """They are hashed while the disk works."""
    with ThreadPoolExecutor() as pool:
        checksums = pool.map(_checksum, files)
        for path in files:
            sync(path)
        return dict(zip(files, checksums, strict=True))


def _version(folder: Path, path: Path) -> Version:
    status = path.stat()
    return path.relative_to(folder).as_posix(), status.st_size, status.st_mtime_ns


def identity(folder: Path) -> str | None:
    """Tells a checkpoint from any other of its step, also after it has been copied."""
    present = [folder / name for name in (MANIFEST, TRAINER_STATE) if (folder / name).is_file()]
    return _checksum(present[0]) if present else None


def superseded_by(folder: Path) -> list[str]:
    """The `identity` of each checkpoint that this one supersedes."""
    try:
        return list(read_json(folder / MANIFEST).get("supersedes", ()))
    except DamagedCheckpointError:
        return []


def sync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names."""
    try:
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Windows and some network file systems cannot sync a folder.
            raise


def check_sizes(folder: Path, needed: Callable[[str], bool] = bool) -> None:
    """The quick half of `verify`, for the files whose names are `needed`."""
    if not (folder / MANIFEST).exists():
        _verify_stock(folder, needed)
        return
    for name, size in read_record(folder / MANIFEST, files=dict)["files"].items():
        path = folder / name
        if needed(name) and not path.is_file():
            raise DamagedCheckpointError(f"{path} is missing")
        if needed(name) and path.stat().st_size != size:
            raise DamagedCheckpointError(f"{path} has {path.stat().st_size} bytes, but {size} were written")


def verify(folder: Path, needed: Callable[[str], bool] = bool, reader: int = 0, readers: int = 1) -> None:
    """Raise a DamagedCheckpointError that names the file, unless the `needed` files of a checkpoint are whole.

    Of their contents, only this `reader`'s share is checked.
    """
    check_sizes(folder, needed)
    if not (folder / MANIFEST).exists():
        return
    record = read_record(folder / MANIFEST, files=dict)
    sizes, checksums = record["files"], record.get("xxh3_128")
    largest_first = sorted(filter(needed, sizes), key=lambda name: (-sizes[name], name))
    names = largest_first[reader::readers]
    if not isinstance(checksums, dict):  # the first release wrote sizes alone
        for name in {"model.safetensors", "adapter_model.safetensors", "optimizer.pt"}.intersection(names):
            _check_structure(folder / name)
        return
    with ThreadPoolExecutor() as pool:
        for name, found in zip(names, pool.map(_current_checksum, (folder / name for name in names)), strict=True):
            if found != checksums.get(name):
                raise DamagedCheckpointError(f"{folder / name} has changed since it was written: its checksum differs")


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file, xxhash.xxh3_128).hexdigest()


def _current_checksum(path: Path) -> str:
    """A file that is chosen in one place and checked again in another is read once, unless it has changed."""
    status = path.stat()
    if time.time_ns() - status.st_ctime_ns < _CLOCK_TICK_NS:  # a further write might leave the same time
        return _checksum(path)
    return _remembered_checksum(path.resolve(), (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=4096)
def _remembered_checksum(path: Path, version: tuple[int, ...]) -> str:
    return _checksum(path)


def is_training_state(name: str) -> bool:
    """Whether a file is needed to go on training, and not to load the model."""
    return name.startswith(_TRAINING_STATE)


def has_weights(folder: Path) -> bool:
    names = (path.name for pattern in _WEIGHTS for path in folder.glob(pattern))
    return any(not name.startswith((".", "_", *_NOT_WEIGHTS)) for name in names)


def has_optimizer(folder: Path) -> bool:
    return _has(folder, *_OPTIMIZER)


def _has(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _verify_stock(folder: Path, needed: Callable[[str], bool]) -> None:
    marker = folder / "checkpoint-is-incomplete.txt"
    if marker.exists():
        raise DamagedCheckpointError(f"{marker} says that the save did not finish")
    read_json(folder / TRAINER_STATE)  # The stock Trainer writes it last.
    if not has_weights(folder):
        raise DamagedCheckpointError(f"{folder / 'model.safetensors'} is missing")
    for index in folder.glob("*.index.json"):
        for shard in set(read_json(index).get("weight_map", {}).values()):
            if not (folder / shard).is_file():
                raise DamagedCheckpointError(f"{folder / shard} is missing")
    present = {
        "optimizer.pt": has_optimizer(folder),
        "scheduler.pt": _has(folder, "scheduler.pt", "global_step*/*optim_states.pt"),
        "rng_state.pth": _has(folder, "rng_state*.pth"),
    }
    missing = [name for name, found in present.items() if not found and needed(name)]
    if missing and any(present.values()):  # `save_only_model` writes none of the three.
        raise DamagedCheckpointError(f"{folder / missing[0]} is missing")
    for path in folder.rglob("*"):
        if path.is_file() and needed(path.name):
            _check_structure(path)


def _check_structure(path: Path) -> None:
    """Catches a file that was cut short, where there is no checksum to compare."""
    damage = DamagedCheckpointError(f"{path} is cut short or corrupt")
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, framework="numpy"):
                return
        except SafetensorError:
            raise damage from None
    # torch.save writes a zip archive, whose directory comes last.
    if (is_training_state(path.name) or path.name.endswith("_states.pt")) and not zipfile.is_zipfile(path):
        raise damage
