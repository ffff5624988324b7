"""Finds token ids that a model has no embedding for. On a GPU, one fails an assertion that names nothing."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from axo_core.data.arrow import arrow_parts
from axo_core.data.layouts import GROUP, TOKEN_COLUMNS, layout_of
from axo_core.labels import IGNORE

_COLUMNS = (*sorted(TOKEN_COLUMNS, key=lambda name: name.endswith("labels")), "shift_labels", "teacher_token_ids")


@dataclass(frozen=True)
class Vocabulary:
    """Ids from `least` to below `size` are valid, and so are the `placeholders` that the model replaces itself."""

    size: int
    least: float = 0
    placeholders: Collection[int] = ()
    second_model: str | None = None  # the teacher or reference that sets `size`, if it has fewer rows than the model

    def check_dataset(self, dataset: Any, name: str) -> None:
        """For rows that can be read without running the user's code, which may be slow or random."""
        for first, column, ids, ends in chain(_token_columns(dataset), _group_tokens(dataset)):
            if (place := self._first_invalid(ids, column)) is not None:
                sample = first + int(np.searchsorted(ends, place, side="right"))
                raise self._error(f"Sample {sample:,} of {name}", column, ids[place])

    def check_batch(self, batch: Mapping[str, Any], where: str) -> None:
        """For tensors that are still on the host."""
        for column in _COLUMNS:
            if getattr(batch.get(column), "is_cpu", False) and not batch[column].is_floating_point():
                ids = batch[column].numpy().ravel()
                if (place := self._first_invalid(ids, column)) is not None:
                    raise self._error(where, column, ids[place])

    def _first_invalid(self, ids: Any, column: str) -> int | None:
        invalid = (ids >= self.size) | (ids < self.least)
        if column.endswith("labels"):
            invalid &= ids != IGNORE
        places = np.flatnonzero(invalid)
        places = places[~np.isin(ids[places], list(self.placeholders))]
        return int(places[0]) if len(places) else None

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


def is_readable(dataset: Any) -> bool:
    """Whether `check_dataset` sees the rows."""
    if isinstance(dataset, datasets.Dataset):
        return bool(dataset.format["type"] != "custom")
    return isinstance(dataset, list | tuple) and all(isinstance(row, Mapping) for row in dataset[:1])


def _token_columns(dataset: Any) -> Iterator[tuple[int, str, Any, Any]]:
    """The first row's index, a column's name, its ids for some rows end to end, and where each row ends."""
    if not is_readable(dataset):
        return
    if not isinstance(dataset, datasets.Dataset):
        for index, row in enumerate(dataset):
            for column in _COLUMNS:
                if _is_id_list(row.get(column)) and (ids := np.asarray(row[column])).dtype.kind in "iu":
                    yield index, column, ids.ravel(), [ids.size]
        return
    columns = [name for name in _COLUMNS if name in dataset.column_names and _holds_ids(dataset.data.field(name).type)]
    first = 0
    for part in arrow_parts(dataset, columns) if columns else ():
        for column in columns:
            ends = pc.list_value_length(part[column]).fill_null(0).to_numpy().cumsum()
            ids = pc.list_flatten(part[column], recursive=True).fill_null(0).to_numpy()
            yield first, column, ids, ends * (len(ids) // max(1, ends[-1]))  # k ids a token
        first += len(part)


def _holds_ids(kind: Any) -> bool:
    inner = None if isinstance(kind, pa.ExtensionType) else getattr(kind, "value_type", None)
    return inner is not None and (pa.types.is_integer(inner) or _holds_ids(inner))


def _group_tokens(dataset: Any) -> Iterator[tuple[int, str, Any, Any]]:
    if is_readable(dataset) and len(dataset) and layout_of(dataset[0]) is GROUP:
        for index, ids in enumerate(map(GROUP.tokens, dataset)):
            yield index, "prompt_ids` or `response_ids", ids, [ids.size]


def _is_id_list(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and (isinstance(value[0], int | np.integer) or _is_id_list(value[0]))
    return isinstance(value, np.ndarray) or bool(getattr(value, "is_cpu", False) and not value.is_floating_point())
