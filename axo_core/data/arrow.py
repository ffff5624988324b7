"""Reads a dataset's columns as Arrow stores them, without making Python objects of their values."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray

_ROWS_AT_ONCE = 16384


def has_transform(dataset: Dataset) -> bool:
    """Whether a function of the user's makes the rows, so that the stored columns say nothing about them."""
    return bool(dataset.format["type"] == "custom")


def as_table(dataset: Any) -> Dataset:
    """Rows that can be indexed, as a `Dataset`."""
    if isinstance(dataset, Dataset):
        return dataset
    return Dataset.from_list([dict(dataset[index]) for index in range(len(dataset))])


def as_python(value: object) -> object:
    """An array or a tensor as lists, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, as nulls."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple | np.ndarray) else value


def column_names(rows: Iterable[Mapping[str, object]]) -> list[str]:
    """Those that any of the rows has, in the order that they are met."""
    return list(dict.fromkeys(name for row in rows for name in row))


def arrow_parts(dataset: Dataset, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Tables of consecutive rows. After `select` or `shuffle`, the dataset's own `iter` would slice out each row."""
    table = dataset.data.table.select(columns)
    if dataset._indices is None:
        yield from (table.slice(start, _ROWS_AT_ONCE) for start in range(0, len(table), _ROWS_AT_ONCE))
        return
    batches = table.to_batches()
    order = dataset._indices.column(0).to_numpy().astype(np.int64)
    first_rows = np.cumsum([0, *map(len, batches)])
    for start in range(0, len(order), _ROWS_AT_ONCE):
        rows, indices = np.unique(order[start : start + _ROWS_AT_ONCE], return_inverse=True)
        owners, cuts = np.unique(np.searchsorted(first_rows, rows, "right") - 1, return_index=True)
        rows_by_batch = zip(owners, np.split(rows, cuts[1:]), strict=True)
        taken = (batches[owner].take(own - first_rows[owner]) for owner, own in rows_by_batch)
        yield pa.Table.from_batches(taken).take(indices)


def column_values(
    dataset: Dataset, column: str, function: Callable[[pa.ChunkedArray], pa.ChunkedArray] = lambda values: values
) -> NDArray[Any]:
    """One number a row: the column's own, or what an Arrow function makes of it."""
    values: NDArray[Any] = function(dataset.data.column(column)).to_numpy()
    return values if dataset._indices is None else values[dataset._indices.column(0).to_numpy()]


def list_lengths(dataset: Dataset, column: str) -> NDArray[np.int64]:
    """The length of each row's list, from Arrow's offsets."""
    if column not in dataset.column_names:
        raise ValueError(f"The dataset has {dataset.column_names} and no {column}. Tokenise it with prepare_dataset.")
    return column_values(dataset, column, lambda values: pc.list_value_length(values).fill_null(0)).astype(np.int64)
