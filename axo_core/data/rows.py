"""Reading one tokenised row."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from axo_core.labels import IGNORE

Ints = NDArray[np.int64]


def has_length(values: Any, count: int) -> bool:
    """Whether a column's value is a list or an array of `count` items. Text is one value."""
    return (isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0) and len(values) == count


def unpadded(row: Mapping[str, Any], prefix: str = "") -> tuple[Ints, Ints, Ints]:
    """A row's token ids, its labels (all tokens, if it has none) and the places of both that are not padding."""
    if row.get(prefix + "input_ids") is None:
        raise ValueError(
            f"A sample has no `{prefix}input_ids`; its columns are {', '.join(row)}. "
            "Tokenise the data first, for example with axo_core.prepare_dataset."
        )
    ids = np.asarray(row[prefix + "input_ids"], dtype=np.int64)
    labels, mask = (row.get(prefix + name) for name in ("labels", "attention_mask"))
    if labels is None and not prefix and row.get("shift_labels") is not None:
        labels = np.append(IGNORE, np.asarray(row["shift_labels"])[:-1])
    for name, column in (("input_ids", ids), ("labels", labels), ("attention_mask", mask)):
        if column is not None and np.shape(column) != (ids.size,):
            raise ValueError(
                f"A sample has {ids.size:,} tokens, but its `{prefix}{name}` has the shape {np.shape(column)}. "
                "It needs one value a token; labels are unshifted, with -100 where a token is not trained."
            )
    kept = np.arange(len(ids)) if mask is None else np.flatnonzero(np.asarray(mask))
    if len(kept) == 0:
        raise ValueError(f"A sample's `{prefix}input_ids` has no tokens. Remove empty rows from the data.")
    return ids[kept], (ids if labels is None else np.asarray(labels, dtype=np.int64))[kept], kept


def shifted(labels: Ints) -> Ints:
    """Each position's target: the next label."""
    return np.append(labels[1:], IGNORE)


def has_target(row: Mapping[str, Any]) -> bool:
    return bool((unpadded(row)[1][1:] != IGNORE).any())
