"""Gives a row that Arrow has stored the values that it had before."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
from datasets import ClassLabel, Dataset, IterableDataset, Json

from axo_core.data.readers.jsonfile import parse_json

_IMAGE_ROWS = 16  # that are read at a time


class ClassIndex(int):
    """A class label: its name as text, and its number in a kept column."""

    spelling: str
    names: list[str]  # of all classes

    def __new__(cls, index: int, labels: ClassLabel) -> Self:
        number = super().__new__(cls, index)
        number.spelling = labels.int2str(index) if index >= 0 else ""  # -1 stands for no label
        number.names = labels.names
        return number

    def __str__(self) -> str:
        return self.spelling

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def restored_row(
    row: Mapping[str, object], features: Mapping[str, object], json_is_text: bool = False
) -> dict[str, Any]:
    """`datasets` decodes values of Arrow's JSON type; pyarrow does not."""

    def restored(value: object, feature: object) -> object:
        if isinstance(value, dict) and isinstance(feature, dict):
            # Arrow gives every object the keys of all the others, as nulls. A tool call must not be trained with them.
            return {key: restored(item, feature.get(key)) for key, item in value.items() if item is not None}
        inner = getattr(feature, "feature", None)
        if isinstance(value, list) and inner is not None and type(inner).__name__ != "Value":
            return [restored(item, inner) for item in value]
        if isinstance(feature, ClassLabel) and isinstance(value, int):
            return ClassIndex(value, feature)
        return parse_json(value) if json_is_text and isinstance(feature, Json) and isinstance(value, str) else value

    return {key: restored(value, features.get(key)) for key, value in row.items()}


def stored_rows(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """Images stay the bytes or the paths that they are stored as, which `datasets` would decode or download."""
    if "Image(" not in repr(dataset.features):
        return (restored_row(row, dataset.features) for row in dataset.with_format(None))
    rows = (row for table in dataset.with_format("arrow").iter(_IMAGE_ROWS) for row in table.to_pylist())
    return (restored_row(row, dataset.features, json_is_text=True) for row in rows)


def undecoded(stream: IterableDataset) -> IterableDataset:
    """As `stored_rows`, for a stream."""
    return stream.decode(False) if "Image(" in repr(stream.features) else stream


def frame_records(frame: Any) -> list[dict[str, object]]:
    """Inside an object, pandas makes a float of a whole number if another row lacks that key."""
    lacking: set[str] = set()
    fractional: set[str] = set()

    def plain(value: object, key: str = "") -> object:
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.tolist()
        if isinstance(value, dict):
            lacking.update(name for name, item in value.items() if item is None)
            fractional.update(name for name, x in value.items() if isinstance(x, float) and not x.is_integer())
            return {name: plain(item, name) for name, item in value.items()}
        if isinstance(value, list) and not (value and isinstance(value[0], int)):
            return [plain(item) for item in value]
        return int(value) if key in whole and isinstance(value, float) else value

    records = frame.to_dict("records")
    whole: set[str] = set()
    for _ in range(2):  # the first pass finds the keys
        records = [{name: plain(value) for name, value in record.items()} for record in records]
        whole = lacking - fractional
        if not whole:
            break
    return list(records)
