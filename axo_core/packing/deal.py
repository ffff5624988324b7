"""The passes over every sample: counting lengths, shuffling, and dealing samples into a plan's slots.

The random numbers are the package's own (SplitMix64), so no library version changes an epoch.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import Signature
from numba.extending import intrinsic

from axo_core.packing.compiled import Indices, Integers, Ints, Lengths, compiled
from axo_core.packing.plan import Plan, Problem, running_total

_GOLDEN, _MIX_1, _MIX_2 = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
# The passes jump about in arrays far larger than a cache, so they ask for memory before they need it.
_SWAPS_AHEAD = 64
_NEXT_LINE = np.uint64(16)  # indices


def derive_seed(*parts: int | str) -> int:
    """One seed from several values, such that (seed 1, epoch 0) and (seed 0, epoch 1) are unrelated."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "little")


def histogram(lengths: Lengths, capacity: int, max_items: int | None) -> Problem:
    longest = int(lengths.max(initial=0))
    sizes: Integers
    if _is_sparse(longest, len(lengths)):
        sizes, counts = np.unique(lengths, return_counts=True)
    else:
        table = np.zeros(longest + 1, np.int64)
        _count(lengths, table)
        sizes = np.flatnonzero(table)
        counts = table[sizes]
    return Problem(sizes.astype(np.int64), counts.astype(np.int64), capacity, min(max_items or capacity, capacity))


def deal(lengths: Lengths, problem: Problem, plan: Plan, seed: int) -> tuple[Indices, Indices]:
    """Indices and offsets of the plan's bins in random order, each slot holding a random sample of its length."""
    edges = running_total(problem.counts)
    longest = int(problem.sizes.max(initial=0))
    if _is_sparse(longest, len(lengths)):
        pool = np.argsort(lengths, kind="stable").astype(np.int32)
        cursors, keys = edges[:-1].copy(), np.searchsorted(problem.sizes, plan.slots)
    else:
        pool = np.empty(len(lengths), np.int32)
        cursors, keys = np.zeros(longest + 1, np.int64), plan.slots
        cursors[problem.sizes] = edges[:-1]
        _sort_by_length(lengths, cursors.copy(), pool)
    _shuffle_runs(pool, edges, derive_seed(seed, "samples"))
    # `offsets` first holds each bin's pattern, which saves an array as long as the epoch.
    offsets = np.repeat(np.arange(-1, len(plan.repeats), dtype=np.int32), np.concatenate([[1], plan.repeats]))
    _shuffle_runs(offsets, np.array([1, len(offsets)]), derive_seed(seed, "bins"))
    indices = np.empty(len(lengths), np.int32)
    _fill(plan.starts, keys, cursors, pool, offsets, indices)
    return indices, offsets


def permutation(samples: int, seed: int) -> Indices:
    order = np.arange(samples, dtype=np.int32)
    _shuffle_runs(order, np.array([0, samples]), seed)
    return order


def next_fit(lengths: Lengths, capacity: int, max_items: int | None) -> Indices:
    """The offsets of bins that keep the order: each ends where the next sample does not fit."""
    offsets = np.empty(len(lengths) + 1, np.int32)
    bins = _next_fit(lengths, capacity, min(max_items or capacity, capacity), offsets)
    return offsets[: bins + 1].copy()


def _is_sparse(longest: int, samples: int) -> bool:
    """Whether sorting is cheaper than a table with an entry for every length."""
    return longest > 4 * samples + 4096 or (longest > 1 << 22 and longest > samples // 4)


def _type_prefetch(
    typing_context: object, array: types.Array, index: types.Integer
) -> tuple[Signature, Callable[..., ir.Value]]:
    """Start loading `array[index]` into the cache. An index past the end is harmless."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]) -> ir.Value:
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        for_reading_soon = [cgutils.int32_t(flag) for flag in (0, 3, 1)]
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), [address, *for_reading_soon]
        )
        return context.get_dummy_value()

    return types.void(array, index), emit


_prefetch: Any = intrinsic(_type_prefetch)


@compiled
def _count(lengths: Lengths, table: Ints) -> None:
    for index in range(len(lengths)):
        table[lengths[index]] += 1


@compiled
def _sort_by_length(lengths: Lengths, cursors: Ints, pool: Indices) -> None:
    for index in range(len(lengths)):
        length = lengths[index]
        place = cursors[length]
        cursors[length] = place + 1
        pool[np.uint64(place)] = index
        _prefetch(pool, np.uint64(place) + _NEXT_LINE)


@compiled
def _shuffle_runs(values: Integers, edges: Ints, seed: int) -> None:
    """Fisher-Yates on each `values[edges[i]:edges[i + 1]]`."""
    state = np.uint64(seed)
    partners = np.empty(_SWAPS_AHEAD, np.uint64)
    for run in range(len(edges) - 1):
        first, length = np.uint64(edges[run]), edges[run + 1] - edges[run]
        for done in range(1, length, _SWAPS_AHEAD):
            swaps = min(_SWAPS_AHEAD, length - done)
            for swap in range(swaps):
                state += _GOLDEN
                bits = (state ^ (state >> np.uint64(30))) * _MIX_1
                bits = (bits ^ (bits >> np.uint64(27))) * _MIX_2
                partners[swap] = first + (((bits >> np.uint64(32)) * np.uint64(done + swap + 1)) >> np.uint64(32))
                _prefetch(values, partners[swap])
            for swap in range(swaps):
                here, there = first + np.uint64(done + swap), partners[swap]
                values[here], values[there] = values[there], values[here]


@compiled
def _fill(starts: Ints, keys: Ints, cursors: Ints, pool: Indices, offsets: Indices, indices: Indices) -> None:
    filled = offsets[0] = 0
    for number in range(1, len(offsets)):
        pattern = np.uint32(offsets[number])
        for slot in range(starts[pattern], starts[pattern + 1]):
            key = np.uint64(keys[np.uint64(slot)])
            place = cursors[key]
            cursors[key] = place + 1
            indices[np.uint64(filled)] = pool[np.uint64(place)]
            _prefetch(pool, np.uint64(place) + _NEXT_LINE)
            filled += 1
        offsets[number] = filled


@compiled
def _next_fit(lengths: Lengths, capacity: int, max_items: int, offsets: Indices) -> int:
    bins = room = items = 0
    for index in range(len(lengths)):
        length = int(np.int64(lengths[index]))
        if length > room or items == max_items:
            offsets[bins] = index
            bins, room, items = bins + 1, capacity, 0
        room -= length
        items += 1
    offsets[bins] = len(lengths)
    return bins
