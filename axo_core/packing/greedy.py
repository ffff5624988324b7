"""Fills each bin exactly: the longest sample left, completed with the most plentiful lengths.

Sparing the scarce lengths keeps exact completions available to the end. Where lengths are dense this is often
optimal in milliseconds, whatever the number of samples.
"""

import numpy as np

from axo_core.packing.compiled import Ints, compiled, helper, int64
from axo_core.packing.plan import Plan, Problem

_MOST_SLOTS = 1 << 21


def exact_fill(problem: Problem, work: int, mixed: bool) -> Plan:
    """A plan for as many of the samples as `work` allows. `mixed` starts each bin with a cross-section of them."""
    repeats, starts, slots = np.zeros((3, min(problem.samples, _MOST_SLOTS) + 1), np.int64)
    counts, uses = problem.counts.copy(), np.zeros_like(problem.counts)
    patterns = _fill(
        problem.sizes, counts, uses, problem.capacity, problem.max_items, mixed, repeats, starts, slots, work
    )
    return Plan(repeats[:patterns].copy(), starts[: patterns + 1].copy(), problem.sizes[slots[: starts[patterns]]])


@helper
def _next_kind(sizes: Ints, counts: Ints, shortest: int, top: int, room: int) -> int:
    """What to add to a bin with `room` left, where `top` is the longest kind that fits."""
    if sizes[top] == room or room < 2 * sizes[shortest]:
        return top
    chosen, plenty = -1, 0
    low, high = shortest, top
    while low <= high:
        total = sizes[low] + sizes[high]
        if total == room:
            pairs = counts[low] // 2 if low == high else min(counts[low], counts[high])
            if pairs > plenty:
                chosen, plenty = high, pairs
        low, high = low + (total <= room), high - (total >= room)
    if chosen >= 0:
        return chosen
    for kind in range(shortest, top + 1):
        if counts[kind] >= max(plenty, 1) and sizes[kind] + 2 * sizes[shortest] <= room:
            chosen, plenty = kind, counts[kind]
    return chosen if chosen >= 0 else top


@helper
def _cross_section(sizes: Ints, counts: Ints, longest: int, room: int, turn: int, slots: Ints) -> int:
    """Write evenly spaced samples of those left, leaving room for about three more. Returns how many."""
    samples = tokens = 0
    for kind in range(longest + 1):
        samples += counts[kind]
        tokens += counts[kind] * sizes[kind]
    mean = tokens // max(samples, 1)
    stride, room = max(tokens / max(room - 3 * mean, 1), 1.0), room - 2 * mean
    due, width = stride * (turn * 0.6180339887 - int(turn * 0.6180339887)), 0
    for kind in range(longest, -1, -1):
        due += counts[kind]
        for _ in range(min(int(due / stride), counts[kind]) if due >= stride else 0):
            due -= stride
            if sizes[kind] <= room and width < len(slots):
                slots[width] = kind
                width, room = width + 1, room - sizes[kind]
    return width


@compiled
def _fill(
    sizes: Ints,
    counts: Ints,
    uses: Ints,
    capacity: int,
    max_items: int,
    mixed: bool,
    repeats: Ints,
    starts: Ints,
    slots: Ints,
    work: int,
) -> int:
    patterns = end = shortest = int64(0)
    longest = len(sizes) - 1
    while work > 0:
        while longest >= 0 and counts[longest] == 0:
            longest -= 1
        if longest < 0:
            break
        first, room, top = end, capacity, longest
        given = _cross_section(sizes, counts, longest, room, patterns, slots[end : end + max_items]) if mixed else 0
        work -= 4 * longest if mixed else longest
        while top >= 0 and end - first < max_items:
            if end == len(slots):
                return int(patterns)
            while counts[shortest] == 0:
                shortest += 1
            if end - first < given:
                kind = slots[end]
            elif end == first or end - first == max_items - 1:
                kind = top
            else:
                kind = _next_kind(sizes, counts, shortest, top, room)
                work -= 3 * (top - shortest)
            slots[end] = kind
            end += 1
            room -= sizes[kind]
            counts[kind] -= 1
            uses[kind] += 1
            while top >= 0 and (sizes[top] > room or counts[top] == 0):
                top -= 1
        # Half of the repeats that are possible, so that no length runs out long before the others.
        more = counts[slots[first]]
        for slot in range(first, end):
            kind = slots[slot]
            more = min(more, counts[kind] // (uses[kind] if kind == longest else 2 * uses[kind]))
        for slot in range(first, end):
            counts[slots[slot]] -= more
            uses[slots[slot]] = 0
        repeats[patterns] = more + 1
        patterns += 1
        starts[patterns] = end
    return int(patterns)
