"""Fits tokenised rows to a run's length limit."""

import sys
from collections.abc import Callable, Iterator
from numbers import Integral

import numpy as np
import pyarrow as pa
from datasets import Dataset
from numpy.typing import NDArray

from axo_core.data.arrow import arrow_parts, has_transform
from axo_core.data.derived import derived_dataset, remade
from axo_core.data.example import NewRow
from axo_core.data.layouts import layout_of
from axo_core.data.media.spans import spans_of, within_limit
from axo_core.data.summary import Summary

STRATEGIES = ("drop", "truncate", "split", "raise")
NO_LIMIT = sys.maxsize
USUAL_LENGTH = 2048  # without max_seq_length: a piece of plain text, and what a row holds for each unit of batch size
EARLIER_LIMIT = (
    "If the run began under axo-core 0.1 or 0.2 with max_seq_length unset, its samples had at most 2,048 tokens: pass "
    "max_seq_length=2048 to prepare_dataset and in the training arguments."
)
_MASKS = ("attention_mask", "rejected_attention_mask")
_TITLE = "the dataset"


def sample_limit(max_seq_length: int | None, context: int | None) -> int:
    """The most tokens in a sample. Unset, that is the model's `context` if known, or the usual length if more."""
    if max_seq_length is not None:
        return max_seq_length
    return NO_LIMIT if context is None else max(context, USUAL_LENGTH)


def check_limit(max_seq_length: int | None, strategy: str) -> None:
    is_whole = isinstance(max_seq_length, Integral) and not isinstance(max_seq_length, bool)
    if max_seq_length is not None and not (is_whole and max_seq_length >= 2):
        raise ValueError(f"max_seq_length must be a whole number of tokens, 2 or more; got {max_seq_length!r}.")
    if strategy not in STRATEGIES:
        raise ValueError(f"excess_length_strategy must be one of {', '.join(STRATEGIES)}; got {strategy!r}.")


def fit_dataset(dataset: Dataset, max_seq_length: int, strategy: str) -> Dataset:
    """A tokenised dataset with no sample, or side of a pair, over the limit. The same object if all of it fits."""
    check_limit(max_seq_length, strategy)
    lengths = layout_of(dataset[0] if len(dataset) else {}).dataset_lengths(dataset)
    too_long = np.flatnonzero(lengths.max(axis=0, initial=0) > max_seq_length)
    if not len(too_long):
        return dataset
    padded = _has_padding(dataset, too_long)
    if strategy == "raise" and not padded:
        first = too_long[0]
        raise ValueError(f"sample {first} {_refusal(lengths[:, first].max(), max_seq_length, len(too_long))}")
    summary = Summary(read=len(dataset))

    def pieces(index: int, row: NewRow) -> list[NewRow]:
        return fit_row(row, max_seq_length, strategy, summary, f"sample {index}")

    if strategy == "drop" and not padded:
        for index in too_long:
            summary.drop(drop_reason(max_seq_length), f"sample {index}", int(lengths[:, index].sum()))
        summary.require_samples(_TITLE)
        fitted = dataset.select(np.delete(np.arange(len(dataset)), too_long), keep_in_memory=True)
    else:
        batches = remade(dataset, pieces) if has_transform(dataset) else _with_rows_replaced(dataset, too_long, pieces)
        fitted, summary = derived_dataset(dataset, [max_seq_length, strategy], batches, summary, _TITLE)
        if not has_transform(dataset):
            fitted.set_format(**{key: dataset.format[key] for key in ("type", "columns", "output_all_columns")})
    summary.report(f"Fitted {_TITLE} to max_seq_length={max_seq_length}")
    return fitted


def _with_rows_replaced(
    dataset: Dataset, indices: NDArray[np.intp], pieces: Callable[[int, NewRow], list[NewRow]]
) -> Iterator[pa.Table]:
    """Tables of the dataset, in which only these rows pass through Python."""
    first = 0
    for part in arrow_parts(dataset, dataset.column_names):
        replaced = indices[(indices >= first) & (indices < first + len(part))] - first
        old_rows = zip(replaced.tolist(), part.take(replaced).to_pylist(), strict=True)
        made = [pieces(first + index, row) for index, row in old_rows]
        new = pa.Table.from_pylist([row for rows in made for row in rows], part.schema)
        # The new rows are appended, and then sorted to where the rows that they came from stood.
        origins = np.append(np.arange(len(part)), np.repeat(replaced, [len(rows) for rows in made]))
        order = np.argsort(origins, kind="stable")
        yield pa.concat_tables([part, new]).take(order[~np.isin(order, replaced)])
        first += len(part)


def fit_row(
    row: NewRow, max_seq_length: int, strategy: str, summary: Summary, where: str, keeps_equal_sides: bool = False
) -> list[NewRow]:
    """What is left of one tokenised row: itself, its start, its pieces or nothing. `summary` counts the loss."""
    layout = layout_of(row)
    if max(layout.lengths(row)) <= max_seq_length:
        return [row]
    row = layout.without_padding(row)  # which does not count towards the limit
    sizes = layout.lengths(row)
    if max(sizes) <= max_seq_length:
        return [_measured(row)]
    reason = drop_reason(max_seq_length)
    if strategy == "raise":
        raise ValueError(f"{where} {_refusal(max(sizes), max_seq_length)}")
    if strategy == "drop":
        summary.drop(reason, where, sum(sizes))
        return []
    if strategy == "split" and layout.is_group:
        raise ValueError(
            f'{where} is a preference pair or a scored group, which cannot be split. Choose "truncate" or "drop".'
        )
    if spans_of(row):  # a later piece would be trained without the images before it
        strategy, (row, max_seq_length) = "truncate", within_limit(row, max_seq_length)
    starts = range(0, sizes[0], max_seq_length) if strategy == "split" else [0]
    parts = (layout.cut(row, start, start + max_seq_length) for start in starts)
    pieces = [
        part for part in parts if (all(layout.count_targets(part)) if keeps_equal_sides else layout.teaches(part))
    ]
    lost = sum(sizes) - sum(sum(layout.lengths(piece)) for piece in pieces)
    if not pieces:
        left = "no target, or no difference between the responses," if layout.is_group else "no target"
        summary.drop(f"{reason}, with {left} left within it", where, lost)
    else:
        summary.cut(f"{reason}, so {'split' if strategy == 'split' else 'truncated'}", where, lost)
    return [_measured(piece) for piece in pieces]


def _measured(row: NewRow) -> NewRow:
    return {**row, "length": layout_of(row).packed_length(row)} if "length" in row else row


def _has_padding(dataset: Dataset, indices: NDArray[np.intp]) -> bool:
    if not has_transform(dataset):
        masks = [mask for mask in _MASKS if mask in dataset.column_names]
        if not masks:
            return False
        dataset = dataset.with_format(None, columns=masks)
    return any(0 in row.get(mask, ()) for row in dataset.select(indices, keep_in_memory=True) for mask in _MASKS)


def drop_reason(max_seq_length: int) -> str:
    return f"longer than max_seq_length={max_seq_length}"


def _refusal(size: int, max_seq_length: int, count: int = 1) -> str:
    others = f" ({count:,} samples are too long)" if count > 1 else ""
    return (
        f"has {size:,} tokens, more than max_seq_length={max_seq_length}{others}. "
        'Raise max_seq_length, or set excess_length_strategy to "truncate", "split" or "drop".'
    )
