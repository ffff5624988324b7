"""Collates the columns that are not the collator's own, such as weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from axo_core.data.example import Example, Row
from axo_core.data.layouts import COLUMNS, GROUP_COLUMNS, has_length

OWN_COLUMNS = frozenset({*COLUMNS, "position_ids", "shift_labels", "sample_ids", "pair_roles", "use_cache"})


def further_columns(examples: Sequence[Example], rows: int, stand_in: Row | None) -> tuple[dict[str, Any], list[str]]:
    """The further columns, and the names of those that are laid out as the tokens.

    With no sample, `stand_in` supplies one value a column, so that indexing by `sample_ids` still works.
    """
    sources = [example.row for example in examples if example.row is not None] or ([stand_in] if stand_in else [])
    columns, per_token = {}, []
    for name in sources[0] if sources else ():
        if name in OWN_COLUMNS or (name in GROUP_COLUMNS and "input_ids" not in sources[0]):
            continue
        if any(name not in row for row in sources):
            raise ValueError(f"Some samples have the column {name!r} and others do not.")
        if all(follows_tokens(row[name], row.get("input_ids", ())) for row in sources):
            like = np.asarray(sources[0][name])
            values = np.concatenate([_token_values(example, name, like) for example in examples])
            columns[name] = _tensor(values, sources[0][name]).unflatten(0, (rows, -1))
            per_token.append(name)
        else:
            columns[name] = stacked([row[name] for row in sources])
    return columns, per_token


def stacked(values: list[Any]) -> Any:
    """One tensor if the values are numbers or arrays of one shape; else the list as it is."""
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        return values
    return _tensor(array, values[0]) if array.dtype.kind in "biuf" else values


def _tensor(array: Any, original: Any) -> torch.Tensor:
    python_floats = array.dtype == np.float64 and not hasattr(original, "dtype")
    return torch.from_numpy(array).to(torch.get_default_dtype() if python_floats else None)


def follows_tokens(values: Any, ids: Any) -> bool:
    return len(ids) > 0 and has_length(values, len(ids)) and not isinstance(values[0], str | dict | None)


def _token_values(example: Example, name: str, like: Any) -> Any:
    """The column follows the first sequence. Other responses, and padding, get zeros."""
    values = [np.zeros((len(sequence.ids), *like.shape[1:]), like.dtype) for sequence in example.sequences]
    if example.row is not None:
        values[0] = np.asarray(example.row[name])[example.sequences[0].kept]
    return example.lay_out(values)
