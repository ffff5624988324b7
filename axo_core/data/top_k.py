"""Checks the columns in which rows store a teacher's most likely tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from axo_core.data.arrow import arrow_parts
from axo_core.data.example import Row
from axo_core.data.layouts import TEACHER_COLUMNS, has_length
from axo_core.data.vocabulary import is_readable

_TOKEN_IDS, _LOGPROBS = TEACHER_COLUMNS
_COLUMNS = ["input_ids", *TEACHER_COLUMNS]
_ROUNDING = 1e-2  # of a probability in half precision


def check_top_k(dataset: datasets.Dataset, name: str) -> None:
    """Name the first sample that cannot be trained. Of rows that a transform makes, only the first is looked at."""
    rows = dataset if is_readable(dataset) else [dataset[0]]
    if isinstance(rows, datasets.Dataset):
        are_lists = all(isinstance(rows.features[column], datasets.List) for column in TEACHER_COLUMNS)
        rows = _arrow_rows(rows) if are_lists else rows.with_format("numpy", columns=_COLUMNS)
    k = None
    for index, row in enumerate(rows):
        k = _checked_k(row, f"Sample {index:,} of {name}", k)


def with_whole_top_k(row: Row) -> Row:
    """`row`, checked. The first token is drawn from nothing, so a null there is replaced by zeros, never read."""
    if not row.keys() >= set(TEACHER_COLUMNS):
        return row
    k = _checked_k(row, "A sample", None) or 1
    if all(_is_whole(row[column][0], k) for column in TEACHER_COLUMNS):
        return row
    ids, logprobs = (_after_first(row[column]).reshape(-1, k) for column in TEACHER_COLUMNS)
    first = ((1, 0), (0, 0))
    return {**row, _TOKEN_IDS: np.pad(ids, first).astype(int).tolist(), _LOGPROBS: np.pad(logprobs, first).tolist()}


def _arrow_rows(dataset: datasets.Dataset) -> Iterator[Row]:
    """The rows, without a Python object for each token, of which there may be billions."""
    for part in arrow_parts(dataset, _COLUMNS):
        for tokens, ids, logprobs in zip(*part.columns, strict=True):
            yield {"input_ids": tokens, _TOKEN_IDS: _entries(ids), _LOGPROBS: _entries(logprobs)}


def _entries(cell: pa.Scalar) -> object:
    """An array whose first entry is a stand-in, or Python's lists where the other entries are not alike."""
    rest: pa.Array = cell.values[1:] if cell.is_valid and pa.types.is_nested(cell.type.value_type) else []
    sizes = pc.unique(pc.list_value_length(rest)).to_pylist() if len(rest) else []
    if len(sizes) != 1 or not sizes[0]:
        return cell.as_py()
    values = rest.flatten().to_numpy(zero_copy_only=False).reshape(len(rest), -1)
    return np.concatenate([values[:1], values])


def _checked_k(row: Row, where: str, k: int | None) -> int | None:
    """The row's k, which must be the `k` of earlier rows if that is known."""
    tokens = len(row["input_ids"])
    for column in TEACHER_COLUMNS:
        entries = row.get(column)
        if entries is None or not has_length(entries, tokens):
            raise _misfit(where, tokens, k)
        if tokens < 2:
            continue
        try:
            values = _after_first(entries)
        except (TypeError, ValueError):  # the entries are not alike
            values = np.empty(0)
        if values.ndim != 2 or not values.size or values.shape[1] != (k or values.shape[1]):
            missing = next((at for at in range(1, tokens) if _is_null(entries[at])), None)
            raise _misfit(where, tokens, k) if missing is None else _no_entry(where, column, missing)
        k = values.shape[1]
        # A log-probability of -inf pads a short entry, which still needs one that is finite.
        broken = (np.isnan(values) | (values == np.inf)).any(1) | ~np.isfinite(values).any(1)
        if broken.any():
            raise _no_entry(where, column, 1 + int(broken.argmax()))
        if column == _LOGPROBS and values.min() >= 0 and 0 < values.sum(1).max() <= 1 + _ROUNDING:
            raise ValueError(f"{where} has probabilities, between 0 and 1, in {column}. Store their logarithms.")
    return k


def _after_first(entries: Any) -> NDArray[np.float64]:
    """[tokens - 1, k], with NaN for a null."""
    rest = entries[1:]
    if hasattr(rest, "detach"):  # numpy has no bfloat16
        rest = rest.double()
    return np.asarray(list(rest) if getattr(rest, "dtype", None) == np.dtype(object) else rest, np.float64)


def _is_whole(entry: Sequence[float], k: int) -> bool:
    return np.shape(entry) == (k,) and all(value is not None and np.isfinite(float(value)) for value in entry)


def _is_null(entry: ArrayLike | None) -> bool:
    return entry is None or np.shape(entry) == (0,)


def _misfit(where: str, tokens: int, k: int | None) -> ValueError:
    same = "" if k is None else f", with the k of the first sample, {k}"
    return ValueError(
        f"{where} has {tokens:,} tokens. Its {_TOKEN_IDS} and {_LOGPROBS} must both be [tokens, k]{same}."
    )


def _no_entry(where: str, column: str, position: int) -> ValueError:
    return ValueError(
        f"{where} has a null, or no finite number, in entry {position:,} of {column}. Only entry 0 may be null. "
        "Pad a short entry with any token and a log-probability of -inf."
    )
