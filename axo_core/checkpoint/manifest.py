"""Tells a whole checkpoint from a damaged one: by its manifest or, for the stock Trainer's, by its files' structure."""

import os
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from axo_core.checkpoint.records import DamagedCheckpointError, read_json, read_record, write_record

MANIFEST = "manifest.json"
TRAINER_STATE = "trainer_state.json"
_WEIGHTS = ("*.safetensors", "*/adapter_model.*", "adapter_model.bin", "pytorch_model*", "global_step*")
_OPTIMIZER = ("optimizer*", "*-optimizer.pt", "global_step*/*optim_states.pt")


def seal(folder: Path) -> None:
    """Flush everything in `folder` to the disk, then add the manifest."""
    entries = sorted(path for path in folder.rglob("*") if path != folder / MANIFEST)
    for path in entries:
        sync(path)
    sizes = {path.relative_to(folder).as_posix(): path.stat().st_size for path in entries if path.is_file()}
    write_record(folder / MANIFEST, {"files": sizes})
    sync(folder / MANIFEST)
    sync(folder)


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


def verify(folder: Path) -> None:
    """Raise a DamagedCheckpointError that names the file, unless `folder` is a whole checkpoint."""
    if not (folder / MANIFEST).exists():
        _verify_stock(folder)
        return
    for name, size in read_record(folder / MANIFEST, files=dict)["files"].items():
        path = folder / name
        if not path.is_file():
            raise DamagedCheckpointError(f"{path} is missing")
        if path.stat().st_size != size:
            raise DamagedCheckpointError(f"{path} has {path.stat().st_size} bytes, but {size} were written")


def has_weights(folder: Path) -> bool:
    return _has(folder, *_WEIGHTS)


def has_optimizer(folder: Path) -> bool:
    return _has(folder, *_OPTIMIZER)


def _has(folder: Path, *patterns: str) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def _verify_stock(folder: Path) -> None:
    if (marker := folder / "checkpoint-is-incomplete.txt").exists():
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
    if any(present.values()):  # `save_only_model` writes none of the three.
        for name in (name for name, found in present.items() if not found):
            raise DamagedCheckpointError(f"{folder / name} is missing")
    for path in folder.rglob("*"):
        if path.is_file() and _is_cut_short(path):
            raise DamagedCheckpointError(f"{path} is cut short or corrupt")


def _is_cut_short(path: Path) -> bool:
    if path.suffix == ".safetensors":
        try:
            with safe_open(path, framework="numpy"):
                return False
        except SafetensorError:
            return True
    if path.name.startswith(("optimizer", "scheduler", "scaler", "rng_state")) or path.name.endswith("_states.pt"):
        return not zipfile.is_zipfile(path)  # torch.save writes a zip archive, whose directory comes last
    return False
