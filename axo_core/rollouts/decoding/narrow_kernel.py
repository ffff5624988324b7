"""Float32 attention of one token a sequence over keys that few others see, compiled for a CPU.

torch's kernel takes a rectangle of queries and keys, so episodes with a history each need many calls, or large masks.
Here each sequence has a list of spans, and each key is read once, where it lies.
"""

import math
from collections.abc import Callable
from typing import cast

import numba
import numpy as np

from axo_core.packing.compiled import compiled, int64
from axo_core.rollouts.decoding.thin_kernel import Floats, array_at, next_ticket, pointer

_JOB_FIELDS = 17


def _vectorised(function: Callable[..., None]) -> Callable[..., None]:
    """Its sums may go in any order that suits the CPU's vectors. NaN and infinity keep their meaning."""
    return cast(Callable[..., None], numba.njit(fastmath={"reassoc", "contract"}, error_model="numpy")(function))


@_vectorised
def _score(queries: Floats, keys: Floats, scores: Floats, first: int) -> None:
    """Write `queries` @ `keys`ᵀ into `scores` from column `first` on, and up to three more that mean nothing."""
    last = len(keys) - 1
    for at in range(0, len(keys), 4):
        at_1, at_2, at_3 = min(at + 1, last), min(at + 2, last), min(at + 3, last)
        for row in range(len(queries)):
            sum_0 = sum_1 = sum_2 = sum_3 = np.float32(0)
            for index in range(queries.shape[1]):
                factor = queries[row, index]
                sum_0 += factor * keys[at, index]
                sum_1 += factor * keys[at_1, index]
                sum_2 += factor * keys[at_2, index]
                sum_3 += factor * keys[at_3, index]
            column = first + at
            scores[row, column], scores[row, column + 1] = sum_0, sum_1
            scores[row, column + 2], scores[row, column + 3] = sum_2, sum_3


@_vectorised
def _add_values(weights: Floats, first: int, values: Floats, output: Floats) -> None:
    """Add to `output` the `values`, times the `weights` from column `first` on."""
    whole = len(values) // 4 * 4
    for at in range(0, whole, 4):
        for row in range(len(output)):
            column = first + at
            weight_0, weight_1 = weights[row, column], weights[row, column + 1]
            weight_2, weight_3 = weights[row, column + 2], weights[row, column + 3]
            for index in range(output.shape[1]):
                two = weight_0 * values[at, index] + weight_1 * values[at + 1, index]
                output[row, index] += two + weight_2 * values[at + 2, index] + weight_3 * values[at + 3, index]
    for at in range(whole, len(values)):
        for row in range(len(output)):
            weight = weights[row, first + at]
            for index in range(output.shape[1]):
                output[row, index] += weight * values[at, index]


@_vectorised
def _exponentiate(scores: Floats, count: int, totals: Floats, log_sums: Floats) -> None:
    """Turn the first `count` of each row into weights, which add up to the row's entry in `totals`."""
    for row in range(len(scores)):
        peak, total = scores[row, 0], np.float32(0)
        for at in range(count):
            peak = max(peak, scores[row, at])
        for at in range(count):
            scores[row, at] = math.exp(scores[row, at] - peak)
            total += scores[row, at]
        totals[row], log_sums[row] = total, peak + math.log(total)


@compiled
def work(address: int) -> None:
    """Take one sequence's key head after another, until none is left. Any number of threads give the same result."""
    job = array_at(pointer(address), _JOB_FIELDS, np.int64)
    _, rows, heads, group, size, length, steps, tokens, most_spans = job[:9]
    query = array_at(pointer(job[9]), (rows, heads, group, size), np.float32)
    own_keys = array_at(pointer(job[10]), (rows, heads, steps, size), np.float32)
    own_values = array_at(pointer(job[11]), (rows, heads, steps, size), np.float32)
    tree_keys = array_at(pointer(job[12]), (heads, tokens, size), np.float32)
    tree_values = array_at(pointer(job[13]), (heads, tokens, size), np.float32)
    spans = array_at(pointer(job[14]), (rows, most_spans, 2), np.int64)
    output = array_at(pointer(job[15]), (heads, rows, group, size), np.float32)
    log_sums = array_at(pointer(job[16]), (heads, rows, group), np.float32)
    scores, totals = np.empty((group, length + tokens + 3), np.float32), np.empty(group, np.float32)

    task = next_ticket(address)
    while task < rows * heads:
        head, row = task // rows, task % rows
        _score(query[row, head], own_keys[row, head, :length], scores, int64(0))
        count = length
        for span in range(most_spans):
            start, end = spans[row, span, 0], spans[row, span, 1]
            _score(query[row, head], tree_keys[head, start:end], scores, count)
            count += end - start
        _exponentiate(scores, count, totals, log_sums[head, row])

        result = output[head, row]
        result.fill(0)
        _add_values(scores, int64(0), own_values[row, head, :length], result)
        count = length
        for span in range(most_spans):
            start, end = spans[row, span, 0], spans[row, span, 1]
            _add_values(scores, count, tree_values[head, start:end], result)
            count += end - start
        for member in range(group):
            for index in range(size):
                result[member, index] /= totals[member]
        task = next_ticket(address)
