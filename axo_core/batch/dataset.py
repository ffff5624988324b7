"""A dataset indexed by bins, and its samples' lengths."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import datasets
import numpy as np
import torch
from numpy.typing import NDArray

from axo_core.data.arrow import column_values, has_transform, list_lengths
from axo_core.data.example import Row
from axo_core.data.layouts import layout_of

# What a user may pass as data: a `datasets` or torch dataset, a list, or a stream. They share no type.
Rows = Any


class Bin(list[Row]):
    """The samples that share a row. An empty one carries an `example`, so that its batch has every column."""

    def __init__(self, rows: Iterable[Row] = (), example: Row | None = None) -> None:
        super().__init__(rows)
        self.example = example


class PackedDataset(torch.utils.data.Dataset[Row | Bin]):
    """Wraps a dataset so that a bin, a list of indices, gives the list of those samples."""

    def __init__(self, dataset: Rows) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int | Sequence[int]) -> Any:
        if not isinstance(index, list | tuple):
            return self.dataset[index]
        if not index:
            return Bin(example=self.dataset[0])
        if fetch := getattr(self.dataset, "__getitems__", None):
            return Bin(fetch(list(index)))
        return Bin(self.dataset[i] for i in index)


def is_stream(dataset: Rows) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__")


def get_dataset_lengths(dataset: Rows) -> NDArray[np.int64]:
    """The tokens that each sample takes in a row: its `length`, else the size of its token columns.

    For a `datasets.Dataset` this reads Arrow's offsets and leaves the tokens on disk.
    """
    if isinstance(dataset, PackedDataset):
        dataset = dataset.dataset
    if not hasattr(dataset, "__len__") or isinstance(dataset, Mapping | str):
        raise ValueError(f"Lengths need a dataset with a size and indexed rows, not a {type(dataset).__name__}.")
    if not isinstance(dataset, datasets.Dataset) or has_transform(dataset):
        return _whole([_row_length(dataset[i]) for i in range(len(dataset))])
    names = dataset.column_names
    if len(dataset) == 0:
        return _whole([])
    if "length" in names:
        return _whole(column_values(dataset, "length"))
    rows = dataset.with_format(None)
    is_group = layout_of(rows[0]).is_group
    return _whole([_row_length(row) for row in rows] if is_group else list_lengths(dataset, _token_column(names)))


def _row_length(row: Row) -> object:
    if "length" in row:
        return row["length"]
    layout = layout_of(row)
    return layout.packed_length(row) if layout.is_group else len(row[_token_column(row)])


def _token_column(names: Iterable[str]) -> str:
    for name in ("input_ids", "position_ids", "labels"):
        if name in names:
            return name
    raise ValueError(
        f"The data has neither `length` nor `input_ids`; its columns are {', '.join(names)}. "
        "Tokenise it first, for example with axo_core.prepare_dataset."
    )


def _whole(values: Any) -> NDArray[np.int64]:
    lengths = np.asarray(values)
    if lengths.ndim != 1 or lengths.dtype.kind not in "iuf":
        raise ValueError(f"`length` must hold one whole number a sample, but the first is {values[0]!r}.")
    bad = np.flatnonzero(~np.isfinite(lengths) | (lengths != np.floor(lengths)) | (lengths <= 0))
    if len(bad):
        raise ValueError(
            f"Sample {bad[0]} has length {lengths[bad[0]]}; a length is a whole number above zero "
            f"({len(bad):,} samples are wrong). Remove those rows, or correct their `length`."
        )
    return lengths.astype(np.int64)
