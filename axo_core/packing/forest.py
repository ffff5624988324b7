"""What samples share: their token sequences in sorted order, with the common prefix of each two neighbours.

That is 16 bytes a sample. The tokens are read once, where they lie, and are not kept.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from numba.core import types
from numba.extending import intrinsic

from axo_core.packing.compiled import Indices, Integers, Ints, compiled, helper
from axo_core.packing.state import digest

_LISTS_AT_ONCE = 4096


class Forest:
    """Without `sequences` nothing is shared, and without `together` each sample is a set of its own.

    Attributes:
        sizes: each sequence's tokens.
        ranks: each sequence's place in sorted order.
        common: at each such place, the tokens in common with the sequence before it.
        sets: each sample's set, numbered from 0.
    """

    def __init__(self, sequences: object, together: object, samples: int | None) -> None:
        self.sets = None if together is None else _numbered(together)
        self.shares = sequences is not None
        if self.shares:
            self.sizes, order, self.common = _sorted(sequences)
        else:
            self.sizes = self.common = np.zeros(samples or 0, np.int32)
            order = np.arange(samples or 0, dtype=np.int32)
        self.ranks = np.empty_like(order)
        self.ranks[order] = np.arange(len(order), dtype=np.int32)
        expected = len(order) if samples is None else samples
        for name, values in (("sequences", self.sizes), ("together", self.sets)):
            if values is not None and len(values) != expected:
                raise ValueError(f"{name} has {len(values):,} entries, but there are {expected:,} samples.")

    def subset(self, samples: Integers, together: object) -> "Forest":
        """The forest of these samples, which may repeat."""
        part, order = Forest(None, together, len(samples)), np.argsort(self.ranks[samples], kind="stable")
        part.shares, part.sizes, part.common = True, self.sizes[samples], self.shared(samples[order]).astype(np.int32)
        part.ranks[order] = np.arange(len(order))
        return part

    @cached_property
    def digest(self) -> str:
        return digest(self.ranks, self.common, self.sets)

    def shared(self, samples: Integers) -> Ints:
        """The tokens that each of `samples` has in common with the one before it; 0 for the first."""
        ranks, found = self.ranks[samples].astype(np.int64), np.zeros(len(samples), np.int64)
        if self.shares and len(samples) > 1:
            low, high = np.minimum(ranks[:-1], ranks[1:]), np.maximum(ranks[:-1], ranks[1:])
            found[1:] = self.sizes[samples[1:]]
            _least_between(self.common, low, high, np.argsort(high, kind="stable"), found[1:])
        return found

    def costs(self, lengths: Integers, samples: Integers, offsets: Integers, power: int = 1) -> Ints:
        """Each run's distinct prefixes, which are its computed tokens. With `power` 2, its attention's work."""
        owners = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets))
        samples = samples[np.lexsort((self.ranks[samples], owners))]
        shared = self.shared(samples)
        shared[offsets[:-1]] = 0
        costs: Ints = np.add.reduceat(lengths[samples].astype(np.int64) ** power - shared**power, offsets[:-1])
        return costs


def _numbered(ids: object) -> Indices:
    if isinstance(ids, str | bytes | Mapping) or not isinstance(ids, Iterable):
        raise ValueError(f"together must have one id for each sample, in a list or array; got {type(ids).__name__}.")
    values = next((getattr(ids, name)() for name in ("to_pylist", "tolist") if hasattr(ids, name)), ids)
    numbers: dict[object, int] = {}
    found = []
    for index, value in enumerate(values):
        value = tuple(value) if isinstance(value, list) else value
        if value is None or value != value or isinstance(value, Mapping):
            raise ValueError(f"together[{index}] is {value!r:.60}, but each sample needs an id: a number or text.")
        found.append(numbers.setdefault(value, len(numbers)))
    return np.array(found, np.int32)


def _sorted(sequences: object) -> tuple[Indices, Indices, Indices]:
    parts = list(_flat_parts(sequences))  # which keeps the memory behind `starts` alive
    if len({tokens.itemsize for tokens, _ in parts}) > 1:
        parts = [(tokens.astype(np.int32), offsets) for tokens, offsets in parts]
    none = np.empty(0, np.int64)
    starts = np.concatenate([none, *(tokens.ctypes.data + at[:-1] * tokens.itemsize for tokens, at in parts)])
    sizes = np.concatenate([none, *(np.diff(offsets) for _, offsets in parts)]).astype(np.int32)
    order, common = np.arange(2 * len(sizes), dtype=np.int32).reshape(2, -1), np.zeros((2, len(sizes)), np.int32)
    side = _merge_sort(starts, sizes, parts[0][0].itemsize if parts else 4, order, common)
    return sizes, order[side].copy(), common[side].copy()


def _flat_parts(sequences: object) -> Iterator[tuple[Integers, Ints]]:
    """Runs of sequences, each as its tokens end to end and their offsets. An Arrow column is not copied."""
    if isinstance(sequences, str | bytes | Mapping) or not isinstance(sequences, Iterable):
        raise ValueError(f"sequences must be lists of token ids, or an Arrow column; got {type(sequences).__name__}.")
    if hasattr(getattr(sequences, "type", None), "value_type"):
        for chunk in getattr(sequences, "chunks", [sequences]):
            sizes = chunk.value_lengths().fill_null(0).to_numpy()
            yield _checked(chunk.flatten().to_numpy(zero_copy_only=False)), np.append(0, sizes.cumsum(dtype=np.int64))
        return
    rows = iter(sequences)
    while run := [_checked(np.asarray(row)) for row in islice(rows, _LISTS_AT_ONCE)]:
        yield np.concatenate(run, dtype=np.int32), np.cumsum([0, *map(len, run)], dtype=np.int64)


def _checked(tokens: Integers) -> Integers:
    if tokens.ndim != 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise ValueError("Each of sequences must be a flat list of token ids, which are whole numbers.")
    return tokens if tokens.dtype in (np.int32, np.int64) and tokens.size else tokens.astype(np.int32)


def _type_token_at(typing_context: object, address: object) -> tuple[object, object]:
    """The int32 at an address. Of an int64 that is the low half, on the little-endian machines that torch runs on."""

    def emit(context: Any, builder: Any, signature: object, arguments: Sequence[object]) -> object:
        return builder.load(builder.inttoptr(arguments[0], context.get_value_type(types.int32).as_pointer()))

    return types.int32(types.int64), emit


_token_at: Any = intrinsic(_type_token_at)


@helper
def _compare(starts: Ints, sizes: Indices, stride: int, a: int, b: int, known: int) -> tuple[int, bool]:
    """Their common prefix, of which `known` tokens are certain, and whether `a` sorts first."""
    for at in range(known, min(sizes[a], sizes[b])):
        ours, theirs = _token_at(starts[a] + at * stride), _token_at(starts[b] + at * stride)
        if ours != theirs:
            return at, ours < theirs
    return min(sizes[a], sizes[b]), sizes[a] <= sizes[b]


@compiled
def _merge_sort(starts: Ints, sizes: Indices, stride: int, order: Indices, common: Indices) -> int:
    """Each head's common prefix with the last one merged decides most comparisons, so no prefix is read twice."""
    count, width, side = len(sizes), 1, 0
    while width < count:
        for first in range(0, count, 2 * width):
            middle, end = min(first + width, count), min(first + 2 * width, count)
            a, b, of_a, of_b = first, middle, 0, 0
            for out in range(first, end):
                takes_a = b == end or (a < middle and of_a >= of_b)
                if a < middle and b < end and of_a == of_b:
                    between, takes_a = _compare(starts, sizes, stride, order[side, a], order[side, b], of_a)
                    of_a, of_b = (of_a, between) if takes_a else (between, of_b)
                order[1 - side, out] = order[side, a if takes_a else b]
                common[1 - side, out] = of_a if takes_a else of_b
                if takes_a:
                    a += 1
                    of_a = common[side, min(a, count - 1)]
                else:
                    b += 1
                    of_b = common[side, min(b, count - 1)]
        width, side = 2 * width, 1 - side
    return side


@compiled
def _least_between(common: Indices, low: Ints, high: Ints, by_high: Ints, found: Ints) -> None:
    """The least of `common[low + 1 : high + 1]` for each pair that differs, in one sweep."""
    stack, depth, place = np.empty(len(common), np.int64), 0, low.min()
    for query in by_high:
        while place < high[query]:
            place += 1
            while depth and common[stack[depth - 1]] >= common[place]:
                depth -= 1
            stack[depth] = place
            depth += 1
        if low[query] < high[query]:
            left, right = 0, depth - 1
            while left < right:
                half = (left + right) // 2
                left, right = (half + 1, right) if stack[half] <= low[query] else (left, half)
            found[query] = common[stack[left]]
