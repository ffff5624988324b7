"""Checks the columns in which rows store a teacher's most likely tokens."""

from typing import Any

import datasets
import numpy as np
import pyarrow.compute as pc

from axo_core.data.arrow import arrow_parts, list_lengths
from axo_core.data.example import Row
from axo_core.data.layouts import TEACHER_COLUMNS
from axo_core.data.vocabulary import is_readable


def check_top_k(dataset: Any, name: str) -> None:
    """Both columns are [tokens, k], with one k. Of rows that a transform makes, only the first is looked at."""
    first = dataset[0]
    k = np.size(first[TEACHER_COLUMNS[0]][0]) if np.iterable(first[TEACHER_COLUMNS[0]]) else 0
    suspects: Any = range(len(dataset)) if is_readable(dataset) else [0]
    if isinstance(dataset, datasets.Dataset) and is_readable(dataset) and _fits(first, k) and _are_lists(dataset):
        tokens = list_lengths(dataset, "input_ids")
        suspects = [index for column in TEACHER_COLUMNS for index in _misfits(dataset, column, tokens, k)[:1]]
    for index in map(int, sorted(suspects)):
        if not _fits(row := dataset[index], k):
            raise ValueError(
                f"Sample {index:,} of {name} has {len(row['input_ids']):,} tokens. Its {' and '.join(TEACHER_COLUMNS)} "
                f"must both be [tokens, k], with the k of the first sample, {k}."
            )


def _fits(row: Row, k: int) -> bool:
    try:
        return all(np.shape(row[column]) == (len(row["input_ids"]), k) for column in TEACHER_COLUMNS)
    except ValueError:  # ragged
        return False


def _misfits(dataset: datasets.Dataset, column: str, tokens: Any, k: int) -> Any:
    lengths, start = list_lengths(dataset, column), 0
    wrong = lengths != tokens
    for part in arrow_parts(dataset, [column]):
        entries = pc.list_flatten(part[column])
        owners = np.repeat(np.arange(start, start + len(part)), lengths[start : start + len(part)])
        wrong[owners[pc.list_value_length(entries).fill_null(0).to_numpy() != k]] = True
        start += len(part)
    return np.flatnonzero(wrong)


def _are_lists(dataset: datasets.Dataset) -> bool:
    return all(isinstance(dataset.features[column], datasets.List) for column in TEACHER_COLUMNS)
