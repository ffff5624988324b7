"""Reads masks and sample boundaries as `prepare_dataset` does, in tokenised rows that have not been through it."""

from collections.abc import Collection
from typing import Any

import numpy as np

from axo_core.data.example import Row
from axo_core.labels import IGNORE

MASK_COLUMNS = ("completion_mask", "assistant_masks", "seq_lengths")


def with_masks_applied(row: Row, columns: Collection[str], boundaries: bool) -> Row:
    """`labels` under the masks among `columns`. With `boundaries`, `position_ids` that restart in each sample."""
    if row.get("input_ids") is None:
        return row
    size = len(row["input_ids"])
    changes: dict[str, Any] = {}
    for name in (name for name in MASK_COLUMNS[:2] if name in columns and row.get(name) is not None):
        labels: Any = changes.get("labels", row["input_ids"] if row.get("labels") is None else row["labels"])
        if len(row[name]) != size:
            raise ValueError(f"A sample has {size:,} tokens, but its `{name}` has {len(row[name]):,} values.")
        is_padding = np.asarray(row.get("attention_mask", 1)) == 0
        changes["labels"] = np.where((np.asarray(row[name]) != 0) & ~is_padding, labels, IGNORE).tolist()
    numbers = np.asarray(() if row.get("attention_mask") is None else row["attention_mask"])
    if boundaries and numbers.max(initial=0) > 1:
        changes["attention_mask"] = (numbers != 0).astype(int).tolist()
    elif boundaries and "seq_lengths" in columns and row.get("seq_lengths") is not None:
        numbers = np.repeat(np.arange(len(row["seq_lengths"])), row["seq_lengths"])
        if len(numbers) != size:
            raise ValueError(f"A sample has {size:,} tokens, but its `seq_lengths` add up to {len(numbers):,}.")
    else:
        return {**row, **changes} if changes else row
    places = np.arange(size)
    starts = np.maximum.accumulate(np.where(np.diff(numbers, prepend=-1) != 0, places, 0))
    return {"position_ids": (places - starts).tolist(), **row, **changes}
