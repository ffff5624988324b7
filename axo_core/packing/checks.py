"""Turns what callers pass into checked arrays and integers."""

import array
import operator
from collections.abc import Iterable, Mapping, Set, Sized
from contextlib import suppress
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from axo_core.packing.compiled import Indices, Lengths

MAX_SAMPLES = 2**31 - 1
MAX_CAPACITY = 2**31 - 1
EFFORTS = ("tight", "fast")
_CHUNK = 1 << 16


def whole_number(name: str, value: Any, least: int | None = 1, most: int | None = None) -> int:
    """`value` as an int, if it is a whole number within the limits."""
    try:
        number = int(value) if isinstance(value, float) and value.is_integer() else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least:,}, not {number:,}.")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most:,}, not {number:,}.")
    return number


def checked_effort(effort: str) -> str:
    if effort not in EFFORTS:
        raise ValueError(f'effort must be "tight" or "fast", not {effort!r}.')
    return effort


def checked_lengths(lengths: object, capacity: int, capacity_name: str) -> Lengths:
    """A private, narrow copy of `lengths`, each a whole number from 1 to `capacity`."""
    if isinstance(lengths, Set):
        raise ValueError("lengths is a set, which has no order. Pass one length for each sample, in a list or array.")
    values = _whole_numbers(lengths, "lengths")
    if not len(values):
        return np.empty(0, np.uint16)
    if values.min() < 1:
        index = int(np.argmax(values < 1))
        raise ValueError(
            f"sample {index} has length {int(values[index]):,}, but a length must be at least 1. "
            "Remove empty samples from the dataset."
        )
    longest = int(values.max())
    if longest > capacity:
        too_long = values > np.int64(capacity)
        index, count = int(np.argmax(too_long)), np.count_nonzero(too_long)
        raise ValueError(
            f"sample {index} has {int(values[index]):,} tokens, more than {capacity_name}={capacity} "
            f"({count:,} {'sample is' if count == 1 else 'samples are'} too long). Raise {capacity_name}, "
            'or shorten them with prepare_dataset(..., excess_length_strategy="truncate").'
        )
    return values.astype(np.uint16 if longest < 2**16 else np.uint32)


def checked_indices(indices: object, samples: int, name: str) -> Indices:
    """A private copy of `indices`, each from 0 to `samples` - 1."""
    values = _whole_numbers(indices, name)
    if len(values) and (values.min() < 0 or int(values.max()) >= samples):
        place = int(np.argmax((values < 0) | (values >= np.int64(samples))))
        raise ValueError(
            f"{name} gave index {int(values[place])} at position {place}, but there are {samples:,} lengths. "
            "Pass the lengths of the whole dataset, and indices into it."
        )
    return values.astype(np.int32)


def _whole_numbers(source: Any, name: str) -> NDArray[Any]:
    """A flat array of the whole numbers in a list, an iterable, or a numpy, torch, pandas or Arrow array."""
    is_array = hasattr(source, "__array__")
    if isinstance(source, str | bytes | Mapping) or not (is_array or isinstance(source, Iterable)):
        raise ValueError(f"{name} must be a list or array of whole numbers, not {type(source).__name__}.")
    if getattr(source, "ndim", 1) != 1:
        raise ValueError(f"{name} must have one dimension, not shape {tuple(source.shape)}.")
    if isinstance(source, Sized):
        _check_size(len(source), name)
    if hasattr(source, "detach"):
        source = source.detach().cpu()
        source = source.double() if source.is_floating_point() else source  # numpy has no bfloat16
    if isinstance(source, np.ma.MaskedArray):
        source = source.tolist()  # a masked entry becomes None, and is refused
    elif is_array:
        return _checked_array(np.asarray(source), name, 0)
    if isinstance(source, list | tuple):
        with suppress(TypeError, OverflowError):  # three times as fast as numpy, and it takes no fraction
            values = np.asarray(array.array("I", source))
            if not any(isinstance(source[place], bool) for place in np.flatnonzero(values <= 1)):
                return values
    # In chunks, so that a lazy source never becomes one list of Python ints.
    items, total = iter(source), 0
    chunks: list[NDArray[Any]] = [np.empty(0, np.int32)]
    while chunk := list(islice(items, _CHUNK)):
        values = _checked_array(_as_array(chunk), name, total)
        chunks.append(values.astype(np.int32) if -(2**31) <= int(values.min()) <= int(values.max()) < 2**31 else values)
        total += len(chunk)
        _check_size(total, name)
    return np.concatenate(chunks)


def _as_array(items: list[object]) -> NDArray[Any]:
    if set(map(type, items)) == {int}:
        return np.array(items)
    return np.fromiter(items, object, len(items))


def _checked_array(values: NDArray[Any], name: str, start: int) -> NDArray[Any]:
    if values.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not shape {values.shape}.")
    if values.dtype.kind in "iu":
        return values
    if values.dtype.kind != "f":
        values = np.array([_number(item, name, start + place) for place, item in enumerate(values)], np.float64)
    for first in range(0, len(values), _CHUNK):
        part = values[first : first + _CHUNK]
        bad = ~np.isfinite(part) | (part != np.floor(part))
        if bad.any():
            place = first + int(np.argmax(bad))
            raise _not_whole(values[place].item(), name, start + place)
    return values


def _number(item: Any, name: str, place: int) -> float:
    if hasattr(item, "as_py"):
        item = item.as_py()
    elif getattr(item, "ndim", None) == 0:
        item = item.item()
    if isinstance(item, bool) or not isinstance(item, Real) or (isinstance(item, int) and abs(item) >= 2**1000):
        raise _not_whole(item, name, place)
    return float(item)


def _not_whole(item: object, name: str, place: int) -> ValueError:
    return ValueError(f"{name}[{place}] is {item!r:.60}, but each entry must be one whole number.")


def _check_size(size: int, name: str) -> None:
    if size > MAX_SAMPLES:
        raise ValueError(f"{name} has {size:,} entries; the limit is {MAX_SAMPLES:,}. Pack the data in shards.")
