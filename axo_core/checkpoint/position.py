"""Where in its data a run stands, as a checkpoint stores it."""

from dataclasses import dataclass, field
from pathlib import Path
from types import UnionType
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from axo_core.checkpoint.records import DamagedCheckpointError, Record, read_record, write_record
from axo_core.data.example import Ints

_RECORD, _SAMPLES = "data_position.json", "data_position.safetensors"
_FIELDS: dict[str, type | UnionType] = {
    "epoch": int,
    "batches": int,
    "data": dict,
    "planned_steps": int,
    "layout": str,
    "share": int | float,
    "stream": dict | None,
}


@dataclass
class Position:
    """docs/reference/checkpoint-format.md describes each field."""

    epoch: int
    batches: int = 0
    data: Record = field(default_factory=dict)
    planned_steps: int = 0
    layout: str = ""
    share: float = 0.0
    stream: Record | None = None
    samples: dict[str, Ints] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        write_record(folder / _RECORD, {name: getattr(self, name) for name in _FIELDS} | {"lists": [*self.samples]})
        if self.samples:
            narrow = all(indices.max(initial=0) < 2**31 for indices in self.samples.values())
            kind = np.int32 if narrow else np.int64
            save_file({name: indices.astype(kind) for name, indices in self.samples.items()}, folder / _SAMPLES)

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """None for a checkpoint that has no position, such as the stock Trainer's."""
        if not (folder / _RECORD).exists():
            return None
        record = read_record(folder / _RECORD, lists=list, **_FIELDS)
        try:
            stored = load_file(folder / _SAMPLES) if record["lists"] else {}
            samples = {name: stored[name].astype(np.int64) for name in record["lists"]}
        except (OSError, SafetensorError, KeyError):
            raise DamagedCheckpointError(f"{folder / _SAMPLES} is missing or corrupt") from None
        return cls(**{name: record[name] for name in _FIELDS if name in record}, samples=samples)
