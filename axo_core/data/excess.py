"""What happens to a sample that is longer than the limit."""

from collections.abc import Iterator, Mapping
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray

from axo_core.data.cache import cached_dataset
from axo_core.data.sources import dataset_digest
from axo_core.data.summary import Summary
from axo_core.data.tokenised import IGNORE, Row, first_label

STRATEGIES = ("drop", "truncate", "split", "raise")
_SIDES = ("input_ids", "rejected_input_ids")
_TITLE = "the data set"


def check_limit(max_seq_length: int, strategy: str) -> None:
    if isinstance(max_seq_length, bool) or not isinstance(max_seq_length, Integral) or max_seq_length < 2:
        raise ValueError(f"max_seq_length must be a whole number of tokens, 2 or more; got {max_seq_length!r}.")
    if strategy not in STRATEGIES:
        raise ValueError(f"excess_length_strategy must be one of {', '.join(STRATEGIES)}; got {strategy!r}.")


def fit_dataset(dataset: Dataset, max_seq_length: int, strategy: str) -> Dataset:
    """A tokenised data set with no sample, or side of a pair, over the limit. The same object if all of it fits."""
    check_limit(max_seq_length, strategy)
    lengths = _side_lengths(dataset)
    too_long = np.flatnonzero(lengths.max(axis=0, initial=0) > max_seq_length)
    if not len(too_long):
        return dataset
    if strategy == "raise":
        first = too_long[0]
        raise ValueError(f"sample {first} {_refusal(lengths[:, first].max(), max_seq_length, len(too_long))}")
    summary = Summary(read=len(dataset))
    if strategy == "drop":
        for index in too_long:
            summary.drop(_reason(max_seq_length), f"sample {index}", int(lengths[:, index].sum()))
        summary.require_samples(_TITLE)
        fitted = dataset.select(np.delete(np.arange(len(dataset)), too_long), keep_in_memory=True)
    else:
        transformed = dataset.format["type"] == "custom"

        def batches() -> Iterator[list[Row]]:
            rows = enumerate(dataset if transformed else dataset.with_format(None))
            while batch := list(islice(rows, 256)):
                yield [p for i, row in batch for p in fit_row(row, max_seq_length, strategy, summary, f"sample {i}")]
            summary.require_samples(_TITLE)

        fitted, summary, _ = cached_dataset([dataset_digest(dataset), max_seq_length, strategy], batches, summary)
        if not transformed:
            fitted.set_format(**{key: dataset.format[key] for key in ("type", "columns", "output_all_columns")})
    summary.report(f"Fitted {_TITLE} to max_seq_length={max_seq_length}")
    return fitted


def fit_row(row: Row, max_seq_length: int, strategy: str, summary: Summary, where: str) -> list[Row]:
    """What is left of one tokenised row: itself, its start, its pieces or nothing. `summary` counts the loss."""
    sizes = [len(row[side]) for side in _SIDES if side in row]
    if max(sizes) <= max_seq_length:
        return [row]
    reason = _reason(max_seq_length)
    if strategy == "raise":
        raise ValueError(f"the sample {_refusal(max(sizes), max_seq_length)}")
    if strategy == "drop":
        summary.drop(reason, where, sum(sizes))
        return []
    if strategy == "split" and len(sizes) == 2:
        raise ValueError('A preference pair cannot be split. Set excess_length_strategy to "truncate" or "drop".')
    starts = range(0, sizes[0], max_seq_length) if strategy == "split" else [0]
    pieces = [piece for start in starts if _teaches(piece := _slice(row, start, start + max_seq_length))]
    lost = sum(sizes) - sum(len(piece[side]) for piece in pieces for side in _SIDES if side in piece)
    if not pieces:
        left = "no target, or no difference between the responses," if len(sizes) == 2 else "no target"
        summary.drop(f"{reason}, with {left} left within it", where, lost)
    else:
        summary.cut(f"{reason}, so {'split' if strategy == 'split' else 'truncated'}", where, lost)
    return pieces


def row_length(row: Mapping[str, Any]) -> int:
    """The tokens that a row takes in a bin. A pair's prompt counts once, and its last token once more."""
    if "rejected_input_ids" not in row:
        return len(row["input_ids"])
    prompt = max(first_label(row.get("labels", ())), 1)
    return len(row["input_ids"]) + len(row["rejected_input_ids"]) - prompt + 1


def count_targets(row: Mapping[str, Any], side: str = "") -> int:
    """Labelled tokens that have a token before them to be predicted from."""
    targets = np.asarray(row.get(f"{side}labels", row.get(f"{side}input_ids", ())))[1:] != IGNORE
    if f"{side}position_ids" in row:
        targets &= np.asarray(row[f"{side}position_ids"])[1:] != 0
    if f"{side}attention_mask" in row:
        targets &= np.asarray(row[f"{side}attention_mask"])[1:] != 0
    return int(np.count_nonzero(targets))


def _teaches(row: Row) -> bool:
    if "rejected_input_ids" not in row:
        return count_targets(row) > 0
    different = not np.array_equal(row["input_ids"], row["rejected_input_ids"])
    return different and count_targets(row) > 0 and count_targets(row, "rejected_") > 0


def _slice(row: Row, start: int, stop: int) -> Row:
    """These tokens of each side, and of every column that has one value a token."""
    piece = dict(row)
    for name, value in row.items():
        size = len(row.get("rejected_input_ids" if name.startswith("rejected_") else "input_ids", ()))
        listed = isinstance(value, list | tuple) or getattr(value, "ndim", 0)
        if listed and (len(value) == size or name == "prompt_attention_mask"):
            piece[name] = value[start:stop]
    if start and "position_ids" in piece:  # the sample that the cut runs through starts again at 0
        positions = np.array(piece["position_ids"], dtype=np.int32)
        restarts = np.flatnonzero(positions == 0)
        positions[: restarts[0] if len(restarts) else None] -= positions[0]
        piece["position_ids"] = positions if isinstance(row["position_ids"], np.ndarray) else positions.tolist()
    if "length" in piece:
        piece["length"] = row_length(piece)
    return piece


def _side_lengths(dataset: Dataset) -> NDArray[np.int64]:
    """[sides, rows], read from Arrow's offsets without loading the tokens."""
    if dataset.format["type"] == "custom":
        return np.array([[len(row.get(side, ())) for side in _SIDES] for row in dataset], np.int64).reshape(-1, 2).T
    if "input_ids" not in dataset.column_names:
        raise ValueError(f"The data set has {dataset.column_names} and no input_ids. Tokenise it with prepare_dataset.")
    sides = [side for side in _SIDES if side in dataset.column_names]
    parts = [
        [pc.list_value_length(table[side]).fill_null(0).to_numpy() for side in sides]
        for table in dataset.with_format("arrow", columns=sides).iter(4096)
    ]
    return np.concatenate([np.zeros((len(sides), 0), np.int64), *parts], axis=1)


def _reason(max_seq_length: int) -> str:
    return f"longer than max_seq_length={max_seq_length}"


def _refusal(size: int, max_seq_length: int, count: int = 1) -> str:
    others = f" ({count:,} samples are too long)" if count > 1 else ""
    return (
        f"has {size:,} tokens, more than max_seq_length={max_seq_length}{others}. "
        'Raise max_seq_length, or set excess_length_strategy to "truncate", "split" or "drop".'
    )
