"""Evens out attention's work, the sum of squared lengths, among the ranks of one step.

Samples move only within the step. So its loss and gradients are what they would be unbalanced, and the same as on
one process with the same number of bins a step.
"""

import numpy as np

from axo_core.packing.compiled import Floats, Indices, Ints, compiled, helper

_TOLERANCE = 1 / 4096  # of a rank's mean cost
_ROUNDS = 48
_WINDOW = 16  # samples of a bin considered for one trade
_SUBSETS = 1 + _WINDOW * (_WINDOW + 1) // 2
_SPARE = 8  # samples that a bin can hold beyond the step's widest
_WIDTH, _ROOM = range(2)  # what is known of a bin


def balance(
    lengths: Ints, offsets: Ints, owners: Ints, groups: Ints, capacity: int, max_items: int | None
) -> tuple[Indices, Ints]:
    """Trade samples between bins. Returns each bin's places in `lengths`, padded to one width, and their number.

    Rank r has the bins `owners[r]` to `owners[r + 1]`. Bins trade only within their group, and none is left empty.
    """
    widest = int((offsets[1:] - offsets[:-1]).max())
    members = np.empty((len(groups), min(widest + _SPARE, max_items or capacity)), np.int32)
    facts = np.empty((len(groups), 2), np.int64)
    _balance(lengths, offsets, owners, groups, capacity, members, facts)
    return members, facts[:, _WIDTH]


@helper
def _cost(lengths: Ints, members: Indices, facts: Ints, number: int) -> float:
    cost = 0.0
    for slot in range(facts[number, _WIDTH]):
        cost += lengths[members[number, slot]] * lengths[members[number, slot]]
    return cost


@helper
def _list_subsets(lengths: Ints, row: Indices, width: int, salt: int, table: Floats) -> int:
    """Fill in tokens, cost, and two slots (or -1) for each subset of up to two samples in a window of a bin."""
    seen, count = min(width, _WINDOW), 0
    for slot in range(seen if width > seen else 0):
        salt = (salt * 48271 + 11) % 2147483647
        other = slot + salt % (width - slot)
        row[slot], row[other] = row[other], row[slot]
    for high in range(-1, seen):
        for low in range(-1, max(high, 0)):
            a, b = lengths[row[high]] if high >= 0 else 0, lengths[row[low]] if low >= 0 else 0
            table[0, count], table[1, count], table[2, count], table[3, count] = a + b, a * a + b * b, high, low
            count += 1
    return count


@helper
def _trade(
    lengths: Ints, members: Indices, facts: Ints, heavy: int, light: int, gap: float, salt: int, tables: Floats
) -> float:
    """Make the trade between two bins that best closes `gap`, and return the cost that moved."""
    ours, theirs = tables[0], tables[1]
    given = _list_subsets(lengths, members[heavy], facts[heavy, _WIDTH], salt, ours)
    taken = _list_subsets(lengths, members[light], facts[light, _WIDTH], salt + 1, theirs)
    best, best_give, best_take = gap, 0, 0
    middle, reach = (facts[light, _ROOM] - facts[heavy, _ROOM]) / 2, (facts[light, _ROOM] + facts[heavy, _ROOM]) / 2
    for give in range(1, given):
        tokens, rest = ours[0, give] - middle, gap - 2 * ours[1, give]
        for take in range(taken):
            if (abs(tokens - theirs[0, take]) <= reach) & (abs(rest + 2 * theirs[1, take]) < best):
                more = 1 + (ours[3, give] >= 0) - (theirs[2, take] >= 0) - (theirs[3, take] >= 0)
                widths = facts[heavy, _WIDTH] - more, facts[light, _WIDTH] + more
                if 0 < widths[0] <= members.shape[1] and 0 < widths[1] <= members.shape[1]:
                    best, best_give, best_take = abs(rest + 2 * theirs[1, take]), give, take
    for side in range(4):  # take the samples out, the higher slot first, and keep them in the tables
        number, table, subset = (heavy, ours, best_give) if side < 2 else (light, theirs, best_take)
        slot = int(table[2 + side % 2, subset])
        if slot >= 0:
            facts[number, _WIDTH] -= 1
            facts[number, _ROOM] += lengths[members[number, slot]]
            table[2 + side % 2, subset] = members[number, slot]
            members[number, slot] = members[number, facts[number, _WIDTH]]
    for side in range(4):
        number, table, subset = (light, ours, best_give) if side < 2 else (heavy, theirs, best_take)
        sample = int(table[2 + side % 2, subset])
        if sample >= 0:
            members[number, facts[number, _WIDTH]] = sample
            facts[number, _WIDTH] += 1
            facts[number, _ROOM] -= lengths[sample]
    return float(ours[1, best_give] - theirs[1, best_take])


@helper
def _sort(order: Ints, costs: Floats) -> None:
    step = len(order)
    while step > 1:  # Shell's sort: numba's own takes seconds to compile
        step = step // 3 + 1 if step > 2 else 1
        for place in range(step, len(order)):
            rank, hole = order[place], place
            while hole >= step and costs[order[hole - step]] > costs[rank]:
                order[hole] = order[hole - step]
                hole -= step
            order[hole] = rank


@compiled
def _balance(
    lengths: Ints, offsets: Ints, owners: Ints, groups: Ints, capacity: int, members: Indices, facts: Ints
) -> None:
    ranks, mean = len(owners) - 1, 0.0
    costs, order, tables = np.empty(ranks), np.empty(ranks, np.int64), np.empty((2, 4, _SUBSETS))
    for rank in range(ranks):
        order[rank], costs[rank] = rank, 0.0
        for number in range(owners[rank], owners[rank + 1]):
            facts[number, _WIDTH], facts[number, _ROOM] = offsets[number + 1] - offsets[number], capacity
            for place in range(offsets[number], offsets[number + 1]):
                members[number, place - offsets[number]] = place
                facts[number, _ROOM] -= lengths[place]
            costs[rank] += _cost(lengths, members, facts, number)
        mean += costs[rank] / ranks
    idle, salt, half = 0, np.int64(0), ranks // 2
    for turn in range(_ROUNDS):
        _sort(order, costs)
        if costs[order[-1]] - costs[order[0]] <= mean * _TOLERANCE or idle > min(half, 8):
            break
        idle += 1
        for pair in range(half):  # a heavy rank meets its opposite, and on odd turns any other light one
            heavy = order[ranks - 1 - pair]
            light = order[(pair + turn % 2 * (turn // 2 + 1) * (1 + half // 16)) % (ranks - half)]
            for attempt in range(2 * (owners[heavy + 1] - owners[heavy]) + offsets[-1] // ranks // _WINDOW):
                gap, salt = costs[heavy] - costs[light], salt + 2
                if gap <= mean * _TOLERANCE / 2:
                    break
                ours = owners[heavy] + attempt % (owners[heavy + 1] - owners[heavy])
                theirs = owners[light] + (attempt + turn) % (owners[light + 1] - owners[light])
                if groups[ours] != groups[theirs]:
                    continue
                moved = _cost(lengths, members, facts, ours) - _cost(lengths, members, facts, theirs)
                if gap / 16 < moved < gap * 15 / 16:  # swapping the bins whole helps
                    for slot in range(members.shape[1]):
                        members[ours, slot], members[theirs, slot] = members[theirs, slot], members[ours, slot]
                    for fact in range(2):
                        facts[ours, fact], facts[theirs, fact] = facts[theirs, fact], facts[ours, fact]
                else:
                    moved = _trade(lengths, members, facts, ours, theirs, gap, salt, tables)
                if moved > 0:
                    costs[heavy] -= moved
                    costs[light] += moved
                    idle = 0
