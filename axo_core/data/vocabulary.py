"""Finds token ids that a model has no embedding for. On a GPU, one fails an assertion that names nothing."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from torch import Tensor

from axo_core.data.arrow import arrow_parts, as_python, has_transform
from axo_core.data.example import Ints, Row
from axo_core.data.layouts import GROUP, TOKEN_COLUMNS, layout_of
from axo_core.labels import IGNORE

_COLUMNS = (*sorted(TOKEN_COLUMNS, key=lambda name: name.endswith("labels")), "shift_labels", "teacher_token_ids")


class _IdColumn(NamedTuple):
    """One column's ids for some consecutive rows, end to end."""

    first_row: int
    name: str
    ids: Ints
    row_ends: Ints | list[int]


@dataclass(frozen=True)
class Vocabulary:
    """Ids from `least` to below `size` are valid, and so are the `placeholders` that the model replaces itself."""

    size: int
    least: float = 0
    placeholders: Collection[int] = ()
    second_model: str | None = None  # the teacher or reference that sets `size`, if it has fewer rows than the model

    def check_dataset(self, dataset: datasets.Dataset, name: str) -> None:
        """For rows that can be read without running the user's code, which may be slow or random."""
        for column in _id_columns(dataset) if is_readable(dataset) else ():
            self._check(column, lambda sample: f"Sample {sample:,} of {name}")

    def check_batch(self, batch: Row, where: str) -> None:
        """For tensors that are still on the host."""
        tensors = {name: batch[name] for name in _COLUMNS if _is_host_tensor_of_ids(batch.get(name))}
        for column in _list_columns([tensors]):
            self._check(column, lambda _: where)

    def _check(self, column: _IdColumn, place_of_row: Callable[[int], str]) -> None:
        invalid = (column.ids >= self.size) | (column.ids < self.least)
        if column.name.endswith("labels"):
            invalid &= column.ids != IGNORE
        indices = np.flatnonzero(invalid)
        indices = indices[~np.isin(column.ids[indices], list(self.placeholders))]
        if len(indices):
            row = column.first_row + int(np.searchsorted(column.row_ends, indices[0], side="right"))
            raise self._error(place_of_row(row), column.name, column.ids[indices[0]])

    def _error(self, where: str, column: str, token: int) -> ValueError:
        if self.second_model and token >= self.size:
            return ValueError(
                f"{where}: a token id in `{column}` is {token}, but {self.second_model} has only the ids 0 to "
                f"{self.size - 1}. Train on tokens that both models have."
            )
        limit = "the head has" if column.endswith("labels") else "the embeddings have"
        return ValueError(
            f"{where}: a token id in `{column}` is {token}, but {limit} only the ids 0 to {self.size - 1}. Tokenise "
            "with the model's own tokenizer or, after adding tokens, call "
            "model.resize_token_embeddings(len(tokenizer))."
        )


def is_readable(dataset: object) -> bool:
    """Whether `check_dataset` sees the rows."""
    if isinstance(dataset, datasets.Dataset):
        return not has_transform(dataset)
    return isinstance(dataset, list | tuple) and all(isinstance(row, Mapping) for row in dataset[:1])


def column_of(dataset: Any, name: str) -> list[object]:
    """Each row's value. Empty if no row has one, or reading them would run the user's code."""
    if not is_readable(dataset):
        return []
    if isinstance(dataset, datasets.Dataset):
        parts = arrow_parts(dataset, [name]) if name in dataset.column_names else ()
        return [value for part in parts for value in part[name].to_pylist()]
    return [as_python(row.get(name)) for row in dataset] if any(name in row for row in dataset) else []


def _id_columns(dataset: datasets.Dataset) -> Iterator[_IdColumn]:
    yield from _arrow_columns(dataset) if isinstance(dataset, datasets.Dataset) else _list_columns(dataset)
    if len(dataset) and layout_of(dataset[0]) is GROUP:
        for index, ids in enumerate(map(GROUP.tokens, dataset)):
            yield _IdColumn(index, "prompt_ids` or `response_ids", ids, [ids.size])


def _list_columns(rows: list[Row]) -> Iterator[_IdColumn]:
    for index, row in enumerate(rows):
        for column in _COLUMNS:
            ids = np.asarray(row[column] if _is_id_list(row.get(column)) else ())
            if ids.dtype.kind in "iu":
                yield _IdColumn(index, column, ids.ravel(), [ids.size])


def _arrow_columns(dataset: datasets.Dataset) -> Iterator[_IdColumn]:
    columns = [name for name in _COLUMNS if name in dataset.column_names and _holds_ids(dataset.data.field(name).type)]
    first = 0
    for part in arrow_parts(dataset, columns) if columns else ():
        for column in columns:
            ends = pc.list_value_length(part[column]).fill_null(0).to_numpy().cumsum()
            ids = pc.list_flatten(part[column], recursive=True).fill_null(0).to_numpy()
            yield _IdColumn(first, column, ids, ends * (len(ids) // max(1, ends[-1])))  # k ids a token
        first += len(part)


def _holds_ids(kind: pa.DataType) -> bool:
    inner = None if isinstance(kind, pa.ExtensionType) else getattr(kind, "value_type", None)
    return inner is not None and (pa.types.is_integer(inner) or _holds_ids(inner))


def _is_id_list(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and (isinstance(value[0], int | np.integer) or _is_id_list(value[0]))
    return isinstance(value, np.ndarray) or _is_host_tensor_of_ids(value)


def _is_host_tensor_of_ids(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and not value.is_floating_point()
