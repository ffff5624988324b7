"""`logging.jsonl`: one strict JSON object for each log."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path
from typing import BinaryIO

from axo_core.monitoring.logs import Logs, is_evaluation, is_summary
from axo_core.monitoring.text import as_number, logger

FILE_NAME = "logging.jsonl"
FORMAT_VERSION = 1


def open_to_append(path: Path) -> BinaryIO:
    """The file, unbuffered so that each line survives a kill."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+b", buffering=0)
    if file.tell():
        file.seek(-1, os.SEEK_END)
        if file.read(1) != b"\n":  # a kill cut the last line short
            file.write(b"\n")
    return file


def start(path: Path) -> None:
    """Before a new run, move an earlier run's log aside, to `logging.1.jsonl` or the next free number."""
    records, foreign = read(path)
    if foreign or any(record["step"] > 0 for record in records):
        _move_aside(path)


def resume(path: Path, step: int, history: Iterable[Logs], evaluates_again: bool) -> None:
    """Before a resume at `step`, drop what will be logged again. The checkpoint's `history` fills in missing steps."""

    def stays(record: Logs) -> bool:
        if record["step"] == step and evaluates_again and is_evaluation(record):
            return False
        return bool(record["step"] <= step) and not is_summary(record)

    found, foreign = read(path)
    if foreign:
        logger.warning(
            "%s has lines that are not log records, or are from a later axo-core. It is kept as %s.",
            path,
            _move_aside(path).name,
        )
    kept = [record for record in found if stays(record)]
    present = {record["step"] for record in kept}
    missing = [record for record in history if "step" in record and record["step"] not in present and stays(record)]
    records = sorted([*kept, *missing], key=lambda record: record["step"])
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{path.name}.new")
    staged.write_bytes(b"".join(line_for(record, record["step"]) for record in records))
    staged.replace(path)


def read(path: Path) -> tuple[list[Logs], bool]:
    """The file's records, and whether it holds anything else. A last line that a kill cut short does not count."""
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return [], False
    # An editor or a shell may have saved it again, with a byte order mark or as UTF-16.
    text = content.decode(json.detect_encoding(content), errors="replace")
    lines = text.replace("\r", "\n").split("\n")
    *whole, last = map(_record, lines)
    foreign = any(record is None and line.strip() for record, line in zip(whole, lines, strict=False))
    foreign |= last is None and lines[-1][:1] not in ("", "{")
    return [record for record in (*whole, last) if record is not None], foreign


def _record(line: str) -> Logs | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    if not isinstance(record, dict) or record.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        return None
    return record if isinstance(record.get("step"), int | float) else None


def _move_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in count(1))
    return path.rename(next(name for name in names if not name.exists()))


def line_for(logs: Mapping[str, object], step: int) -> bytes:
    record = {"step": step, **logs} | {"step": step}  # it comes first, and a log's own does not replace it
    record.setdefault("format_version", FORMAT_VERSION)
    return json.dumps(strict_json(record)).encode() + b"\n"


def strict_json(value: object) -> object:
    """`value` in JSON's own types. JSON has no NaN or infinity, so they become null."""
    if value is None or isinstance(value, str | bool):
        return value
    number = as_number(value)
    if number is not None:
        return number if isinstance(number, int) or math.isfinite(number) else None
    if isinstance(value, Mapping):
        return {str(key): strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return strict_json(value.tolist()) if hasattr(value, "tolist") else str(value)
