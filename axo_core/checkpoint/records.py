"""The JSON files that this package adds to a checkpoint. All carry one format number."""

import json
from pathlib import Path
from types import UnionType
from typing import Any

FORMAT = 1
Record = dict[str, Any]  # a JSON object


class DamagedCheckpointError(ValueError):
    """A file of a checkpoint is missing, cut short or unreadable."""


def write_record(path: Path, content: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"format": FORMAT, **content}, indent=1) + "\n", encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    """For another library's file, which has no format number."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> Record:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DamagedCheckpointError(f"{path} is missing") from None
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpointError(f"{path} is not valid JSON ({error})") from None
    if not isinstance(content, dict):
        raise DamagedCheckpointError(f"{path} does not hold a JSON object")
    return content


def refuse_later_format(path: Path, found: int) -> None:
    """It is not damage: passing over such a checkpoint would silently throw away good steps."""
    if found > FORMAT:
        raise ValueError(f"{path} has format {found}, and this axo-core reads up to {FORMAT}. Upgrade axo-core.")


def read_record(path: Path, **fields: type | UnionType) -> Record:
    """The record at `path`, which must have these fields of these types."""
    content = read_json(path)
    found = content.pop("format", None)
    if not isinstance(found, int) or found < 1:
        raise DamagedCheckpointError(f"{path} has no format number")
    refuse_later_format(path, found)
    for name, kind in fields.items():
        if not isinstance(content.get(name), kind):
            raise DamagedCheckpointError(f"{path} has no valid {name!r}")
    return content
