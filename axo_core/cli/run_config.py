"""The settings that `axo train` leaves in its output folder, for `axo eval` and `axo chat`."""

import glob
import os
from pathlib import Path
from typing import Any

from axo_core.checkpoint.folders import checkpoints_in, file_of_run
from axo_core.checkpoint.records import read_record, write_record
from axo_core.checkpoint.writes import whole_file
from axo_core.options import OptionValues
from axo_core.redaction import is_secret, without_secrets

RunConfig = dict[str, Any]  # the file's JSON record: `settings`, `defaults`, `has_own_loss` and `data`

FILE_NAME = "run_config.json"
_PATHS = ("dataset", "eval_dataset", "chat_template", "adapter_path")


def save_run_config(
    folder: Path, given: OptionValues, defaults: OptionValues, has_own_loss: bool, data: dict[str, object]
) -> None:
    """`data` is the training data's fingerprint."""
    record = {"settings": stored_settings(given), "defaults": defaults, "has_own_loss": has_own_loss, "data": data}
    with whole_file(folder / FILE_NAME) as path:
        write_record(path, record)


def stored_settings(given: OptionValues) -> dict[str, object]:
    """Paths are made absolute, and whatever may be a secret is left out."""
    is_path = {key: key in _PATHS or key.endswith("_name_or_path") for key in given}
    return {key: _plain(value, is_path[key]) for key, value in given.items() if not is_secret(key)}


def read_run_config(folder: Path) -> RunConfig | None:
    """Of a run's folder or a checkpoint. A checkpoint without one has that of its run."""
    path = file_of_run(folder.resolve(), FILE_NAME)
    return read_record(path, settings=dict, has_own_loss=bool) if path.exists() else None


def trained_model(name: str) -> dict[str, str]:
    """The option that loads a run's result, a checkpoint, an adapter or a model."""
    folder = Path(name).expanduser()
    if (folder / "adapter_config.json").exists():
        return {"adapter_path": str(folder)}
    checkpoints = checkpoints_in(folder)
    if checkpoints and not (folder / "config.json").exists():
        last = checkpoints[max(checkpoints)]
        raise FileNotFoundError(f"The run in {name} has not finished. Name a checkpoint, such as {last}.")
    if folder.exists() and not (folder / "config.json").exists():
        raise FileNotFoundError(f"{name} is not the folder of a model or an adapter: it has no config.json.")
    if not folder.exists() and (name.count("/") != 1 or Path(name.partition("/")[0] or "/").is_dir()):
        raise FileNotFoundError(f"There is no folder {name}. Name a run's output_dir, or a Hub model as owner/name.")
    return {"model_name_or_path": name}


def _plain(value: object, is_path: bool) -> object:
    """`value` in JSON's types."""
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if not is_secret(str(key)))
        return {key: _plain(item, is_path and key not in ("columns", "train_on")) for key, item in kept}
    if isinstance(value, list | tuple | set | frozenset):
        return [_plain(item, is_path) for item in value]
    if isinstance(value, bool | int | float | None):
        return value
    text = str(getattr(value, "value", value))
    local = os.path.expanduser(text)
    if not is_path or "{" in text:  # a chat template may be Jinja text
        return without_secrets(text)
    is_local = os.path.exists(local) or os.path.exists(local.rpartition("@")[0]) or glob.glob(local)
    return os.path.abspath(local) if is_local else without_secrets(text)
