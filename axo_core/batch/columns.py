"""Collates the columns that are not the collator's own, such as weights."""

from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from axo_core.batch.batch import ColumnKind, Columns
from axo_core.data.example import Example, Row
from axo_core.data.layouts import COLUMNS, GROUP_COLUMNS, has_length

OWN_COLUMNS = frozenset({*COLUMNS, "position_ids", "shift_labels", "sample_ids", "pair_roles", "use_cache"})


def further_columns(
    examples: Sequence[Example], rows: int, stand_in: Row | None, declared: Columns
) -> tuple[dict[str, Tensor | list[object]], Columns]:
    """The further columns, and their kinds as collated. Only a column that is not `declared` is known by its length.

    With no sample, `stand_in` supplies one value a column, so that indexing by `sample_ids` still works.
    """
    sources = [example.row for example in examples if example.row is not None] or ([stand_in] if stand_in else [])
    columns: dict[str, Tensor | list[object]] = {}
    kinds = {}
    for name in sources[0] if sources else ():
        if name in OWN_COLUMNS or (name in GROUP_COLUMNS and "input_ids" not in sources[0]):
            continue
        if any(name not in row for row in sources):
            raise ValueError(f"Some samples have the column {name!r} and others do not.")
        may_follow_tokens = declared.get(name, ColumnKind.TOKEN) in (ColumnKind.TOKEN, ColumnKind.TARGET)
        if may_follow_tokens and all(follows_tokens(row[name], row.get("input_ids", ())) for row in sources):
            like = np.asarray(sources[0][name])
            values = np.concatenate([_token_values(example, name, like) for example in examples])
            columns[name] = _tensor(values, sources[0][name]).unflatten(0, (rows, -1))
            kinds[name] = ColumnKind.TOKEN
        else:
            columns[name] = stacked([row[name] for row in sources])
            kinds[name] = ColumnKind.SAMPLE
    return columns, kinds


def stacked(values: list[object]) -> Tensor | list[object]:
    """One tensor if the values are numbers or arrays of one shape; else the list as it is."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        return values
    return _tensor(array, values[0]) if array.dtype.kind in "biuf" else values


def _tensor(array: NDArray[np.generic], original: object) -> Tensor:
    python_floats = array.dtype == np.float64 and not hasattr(original, "dtype")
    return torch.from_numpy(array).to(torch.get_default_dtype() if python_floats else None)


def follows_tokens(values: Any, ids: Sized) -> bool:
    return len(ids) > 0 and has_length(values, len(ids)) and not isinstance(values[0], str | dict | None)


def _token_values(example: Example, name: str, like: NDArray[np.generic]) -> NDArray[np.generic]:
    """The column follows the first sequence. Other responses, and padding, get zeros."""
    values = [np.zeros((len(sequence.ids), *like.shape[1:]), like.dtype) for sequence in example.sequences]
    if example.row is not None:
        values[0] = np.asarray(example.row[name])[example.sequences[0].kept]
    return example.lay_out(values)
