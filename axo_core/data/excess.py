"""What happens to a sample that is longer than the limit."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow.compute as pc
from datasets import Dataset
from numpy.typing import NDArray

from axo_core.data.cache import cached_dataset
from axo_core.data.rows import has_length
from axo_core.data.sources import dataset_digest
from axo_core.data.summary import Summary
from axo_core.data.tokenised import Row, first_label
from axo_core.labels import IGNORE

STRATEGIES = ("drop", "truncate", "split", "raise")
_SIDES = ("input_ids", "rejected_input_ids")
_MASKS = ("attention_mask", "rejected_attention_mask")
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
    padded = any(0 in row.get(mask, ()) for row in _masks(dataset, too_long) for mask in _MASKS)
    if strategy == "raise" and not padded:
        first = too_long[0]
        raise ValueError(f"sample {first} {_refusal(lengths[:, first].max(), max_seq_length, len(too_long))}")
    summary = Summary(read=len(dataset))
    if strategy == "drop" and not padded:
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
    if any(len(row.get(side, ())) > max_seq_length for side in _SIDES):
        row = without_padding(row)
    sizes = [len(row[side]) for side in _SIDES if side in row]
    if max(sizes) <= max_seq_length:
        return [row]
    reason = _reason(max_seq_length)
    if strategy == "raise":
        raise ValueError(f"{where} {_refusal(max(sizes), max_seq_length)}")
    if strategy == "drop":
        summary.drop(reason, where, sum(sizes))
        return []
    if strategy == "split" and len(sizes) == 2:
        raise ValueError(f'{where} is a preference pair, which cannot be split. Choose "truncate" or "drop" instead.')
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
    piece = {**row, **{name: row[name][start:stop] for name in per_token_columns(row)}}
    if "prompt_attention_mask" in row:
        piece["prompt_attention_mask"] = row["prompt_attention_mask"][start:stop]
    if start and "position_ids" in piece:  # the sample that the cut runs through starts again at 0
        positions = np.array(piece["position_ids"], dtype=np.int32)
        restarts = np.flatnonzero(positions == 0)
        positions[: restarts[0] if len(restarts) else None] -= positions[0]
        piece["position_ids"] = positions if isinstance(row["position_ids"], np.ndarray) else positions.tolist()
    if "length" in piece:
        piece["length"] = row_length(piece)
    return piece


def without_padding(row: Row) -> Row:
    """Padding does not count towards the limit."""
    bare = dict(row)
    for name in per_token_columns(row):
        mask = row.get(_MASKS[name.startswith("rejected_")])
        if mask is not None and name != "prompt_attention_mask":
            bare[name] = [value for value, real in zip(row[name], mask, strict=True) if real]
    if "length" in bare:
        bare["length"] = row_length(bare)
    return bare


def per_token_columns(row: Row) -> list[str]:
    """The columns that have one value for each token of their side."""
    sizes = [len(row.get(side, ())) for side in _SIDES]
    return [name for name, value in row.items() if has_length(value, sizes[name.startswith("rejected_")])]


def _masks(dataset: Dataset, indices: NDArray[np.intp]) -> Iterable[Row]:
    rows: Iterable[Row] = ()
    if dataset.format["type"] == "custom":
        rows = dataset.select(indices, keep_in_memory=True)
    elif masks := [mask for mask in _MASKS if mask in dataset.column_names]:
        rows = dataset.with_format(None, columns=masks).select(indices, keep_in_memory=True)
    return rows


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
