"""Refuses tokenised rows whose columns ask for something that the built-in losses do not do."""

import logging
from collections.abc import Iterable, Sequence

import datasets

from axo_core.data.example import Row
from axo_core.data.layouts import layout_of
from axo_core.data.marks import changes_loss, has_prompt, is_bad_answer, is_mark, repeats_labels
from axo_core.data.masks import MASK_COLUMNS
from axo_core.data.readers.text import excerpt

logger = logging.getLogger(__name__)


def check_unread_columns(dataset: datasets.Dataset | Sequence[Row], name: str) -> None:
    """For a dataset or a list that can be read without running the user's code."""
    rows: Iterable[Row] = dataset
    if isinstance(dataset, datasets.Dataset):
        if not _marks(dataset.column_names):
            return
        dataset = dataset.with_format(None)
        rows = dataset.with_format(None, columns=_marks(dataset.column_names))  # tokens are slow to read
    has_weights = False
    for index, row in enumerate(rows):
        if any(_is_suspect(column, row[column]) for column in _marks(row)):
            checked_row(dataset[index], f"Sample {index:,} of {name}")
        has_weights = has_weights or changes_loss("weight", row.get("weight"))
    if has_weights:  # no tool applies a column of this name by itself, and a baseline often runs on the same data
        logger.warning(
            "%s has a column `weight`, which the built-in loss does not read: all samples count alike.", name
        )


def checked_row(row: Row, where: str = "A sample") -> Row:
    """`row`, unless it marks a bad answer or asks for another loss."""
    for column in _marks(row):
        value = row[column]
        if not layout_of(row).is_group and is_bad_answer(column, value, has_prompt(row)):
            raise ValueError(
                f"{where} has {column}={value}, which marks its answer as a bad one, and the built-in loss would "
                "learn that answer. Remove such samples, or read the column in a loss of your own. If it means "
                "something else, remove the column, or in `axo train` name it in ignore_keys and not in keep_columns."
            )
        if column != "weight" and changes_loss(column, value) and not repeats_labels(row, value):
            raise ValueError(
                f"{where} has {column}={excerpt(value)}, which the built-in loss would not apply. Set the labels of "
                "untrained tokens to -100 and remove the column, or read it in a loss of your own."
            )
    return row


def _is_suspect(column: str, value: object) -> bool:
    return is_bad_answer(column, value, has_prompt=True) or (column != "weight" and changes_loss(column, value))


def _marks(columns: Iterable[str]) -> list[str]:
    return [column for column in columns if is_mark(column) and column not in MASK_COLUMNS]
