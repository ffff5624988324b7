"""Gilmore and Gomory's linear program over patterns, by column generation on a dense revised simplex.

It uses only IEEE addition, multiplication and division in a fixed order, so every machine gets the same bits,
which no BLAS or outside solver promises. Nothing relies on its accuracy: bounds are proved again in integers.

A column is a pattern (cost 1), or lets a slot of one length hold the next shorter (cost 0). The second kind keeps
prices rising with length, which saves most of the pivots.
"""

import numpy as np
from numpy.typing import NDArray

from axo_core.packing.compiled import Floats, Indices, Ints, compiled, helper, int64

_TOLERANCE = 1e-9


@compiled
def price(sizes: Ints, values: Indices, table: NDArray[np.int32]) -> int:
    """Fill `table[k, c]` with the most value that k samples bring in c tokens; one row stands for any number.

    Returns the work done.
    """
    width, work = table.shape[1], 0
    for layer in range(len(table)):
        row = table[layer]
        for room in range(width):
            row[room] = table[layer - 1, room] if layer else 0
        if layer == 0 and len(table) > 1:
            continue
        source = table[max(layer - 1, 0)]
        for kind in range(len(sizes)):
            size, value = sizes[kind], values[kind]
            if (row[size] >= value) if len(table) == 1 else (kind > 0 and values[kind - 1] >= value):
                continue  # shorter samples are worth as much
            work += width - size
            # Within a block no cell depends on another, so the compiler can use vector instructions.
            for first in range(size, width, size):
                target, origin = row[first : first + size], source[first - size : first]
                for cell in range(len(target)):
                    target[cell] = max(target[cell], np.int32(origin[cell] + value))
                work += 40
    return work // 8 + table.size


@compiled
def best_patterns(
    sizes: Ints, values: Indices, table: NDArray[np.int32], leaders: Ints, patterns: Ints, widths: Ints
) -> int:
    """For each kind in `leaders`, the most valuable pattern that holds it, as kinds. Returns the work done."""
    work = 0
    for number in range(len(leaders)):
        kind = leaders[number]
        room, layer, width = table.shape[1] - 1, len(table) - 1, 0
        while kind >= 0 and width < patterns.shape[1]:
            patterns[number, width] = kind
            width += 1
            room -= sizes[kind]
            goal, below = table[layer, room], max(layer - 1, 0)
            kind = len(sizes) - 1 if goal > 0 else -1
            while kind >= 0 and (sizes[kind] > room or table[below, room - sizes[kind]] + values[kind] != goal):
                kind -= 1
            layer = below
            work += len(sizes) - kind
        widths[number] = width
    return work


@helper
def _direction(inverse: Floats, patterns: Ints, widths: Ints, column: int, out: Floats) -> float:
    """Write a candidate column in terms of the basis, and return its squared length plus one."""
    rows = len(out)
    first = inverse[patterns[column, 0]]
    if widths[column] == 0:
        shorter = inverse[patterns[column, 0] - 1]  # the last row of `inverse` is zero
        for row in range(rows):
            out[row] = shorter[row] - first[row]
    else:
        for row in range(rows):
            out[row] = first[row]
    for slot in range(1, widths[column]):
        other = inverse[patterns[column, slot]]
        for row in range(rows):
            out[row] += other[row]
    even = odd = 0.5
    for row in range(rows // 2):
        even += out[2 * row] * out[2 * row]
        odd += out[2 * row + 1] * out[2 * row + 1]
    return even + odd


@compiled
def pivot(
    inverse: Floats, amounts: Floats, prices: Floats, basis: Ints, basis_widths: Ints, patterns: Ints, widths: Ints
) -> int:
    """Bring the candidate columns into the basis, steepest edge first, while they help. Returns the work done.

    `inverse[kind]` is that kind's column of the basis inverse. A width of 0 marks a column that passes a slot down.
    """
    rows, work = len(amounts), 0
    direction, lengths = np.empty(rows, np.float64), np.empty(len(widths), np.float64)
    for column in range(len(widths)):
        lengths[column] = _direction(inverse, patterns, widths, column, direction)
        work += rows * (widths[column] + 4) // 4
    floor = 0.0
    for _ in range(len(widths)):
        entering, steepest, gain = int64(-1), floor, 0.0
        for column in range(len(widths)):
            kind = patterns[column, 0]
            value = -1.0 if widths[column] else prices[kind - 1] - prices[kind]
            for slot in range(widths[column]):
                value += prices[patterns[column, slot]]
            if value > _TOLERANCE and value * value > steepest * lengths[column]:
                entering, steepest, gain = column, value * value / lengths[column], value
        if entering < 0:
            break
        floor = max(floor, steepest / 16)
        _direction(inverse, patterns, widths, entering, direction)
        leaving, step = -1, 1e300
        for row in range(rows):
            if direction[row] > 1e-7 and amounts[row] + _TOLERANCE < step * direction[row]:
                leaving, step = row, (amounts[row] + _TOLERANCE) / direction[row]
        if leaving < 0:
            break
        step = amounts[leaving] / direction[leaving]
        for row in range(rows):
            amounts[row] = max(amounts[row] - step * direction[row], 0.0)
        amounts[leaving] = step
        for kind in range(rows):
            line = inverse[kind]
            factor = line[leaving] / direction[leaving]
            if abs(factor) > 1e-13:
                for row in range(rows):
                    line[row] -= factor * direction[row]
                prices[kind] -= factor * gain
                work += rows // 4
            line[leaving] = factor if abs(factor) > 1e-13 else 0.0
        for slot in range(max(widths[entering], 1)):
            basis[leaving, slot] = patterns[entering, slot]
        basis_widths[leaving] = widths[entering]
        work += 8 * (rows + len(widths))
    return work
