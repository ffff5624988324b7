"""Evens out attention's work, the sum of squared lengths, among the ranks of one step.

Samples move only within the step. So its loss and gradients are what they would be unbalanced, and the same as on
one process with the same number of bins a step.

Full bins can trade only subsets of equal tokens. Listing the 1,024 subsets of ten samples on each side, in order
of tokens, finds the hundreds of such trades among a million in one pass.
"""

import numpy as np

from axo_core.packing.compiled import Floats, Indices, Ints, compiled, helper, int64

_TEAM = 32  # ranks that trade with each other, so that a rank's effort does not grow with the job
_TOLERANCE = 1 / 1024  # of a rank's mean cost
_ROUNDS = 32
_WINDOW = 10  # samples of a bin considered for one trade
_SPARE = 16  # samples that a bin can hold beyond the step's widest
_WIDTH, _ROOM = range(2)  # what is known of a bin
_TOKENS, _COST, _ITEMS, _MASK = range(4)  # and of a subset


def balance(
    lengths: Ints, offsets: Ints, owners: Ints, windows: Ints, capacity: int, max_items: int | None, ranks: range
) -> list[list[Indices]]:
    """The bins of these ranks after trading, as places in `lengths`.

    Before it, rank r has the bins `owners[r]` to `owners[r + 1]`. Bins trade only within their window.
    """
    everyone = len(owners) - 1
    teams = -(-everyone // _TEAM)
    seats = np.arange(everyone)
    if teams > 1:  # deal the batches to the teams back and forth in order of cost, which makes teams alike
        costs = np.add.reduceat(lengths * lengths >> 4, offsets[owners[:-1]])
        lap, place = np.divmod(seats, teams)
        turned = (lap % 2 == 1) & (lap < everyone // teams)
        seats[lap * teams + np.where(turned, teams - 1 - place, place)] = np.argsort(-costs, kind="stable")
    widest = min(int((offsets[1:] - offsets[:-1]).max()) + _SPARE, max_items or capacity)
    members, facts = np.empty((len(windows), widest), np.int32), np.empty((len(windows), 2), np.int64)
    for team in {rank % teams for rank in ranks}:
        _balance(lengths, offsets, owners, windows, seats[team::teams].copy(), capacity, members, facts)
    return [[members[n, : facts[n, _WIDTH]] for n in range(*owners[seats[rank] :][:2])] for rank in ranks]


@helper
def _cost(lengths: Ints, members: Indices, facts: Ints, number: int) -> float:
    cost = 0.0
    for slot in range(facts[number, _WIDTH]):
        cost += lengths[members[number, slot]] * lengths[members[number, slot]]
    return cost


@helper
def _list_subsets(lengths: Ints, row: Indices, width: int, salt: int, subsets: Ints) -> int:
    """Bring a random window of varied lengths to the front of `row`, and list its subsets. Returns how many."""
    for field in range(4):
        subsets[0, field] = 0
    count, seen = 1, 0
    for slot in range(width):
        salt = (salt * 48271 + 11) % 2147483647
        other = slot + salt % (width - slot)
        row[slot], row[other] = row[other], row[slot]
        size, alike = lengths[row[slot]], 0
        for earlier in range(seen):
            alike += lengths[row[earlier]] == size
        if alike >= 2 and width - slot > _WINDOW - seen:
            continue
        row[seen], row[slot] = row[slot], row[seen]
        old = new = count - 1
        while new >= 0:  # merge from the back, in place
            out = old + new + 1
            if subsets[old, _TOKENS] >= subsets[new, _TOKENS] + size:
                for field in range(4):
                    subsets[out, field] = subsets[old, field]
                old -= 1
            else:
                subsets[out, _TOKENS] = subsets[new, _TOKENS] + size
                subsets[out, _COST] = subsets[new, _COST] + size * size
                subsets[out, _ITEMS] = subsets[new, _ITEMS] + 1
                subsets[out, _MASK] = subsets[new, _MASK] | 1 << seen
                new -= 1
        count, seen = 2 * count, seen + 1
        if seen == _WINDOW:
            break
    return count


@helper
def _trade(
    lengths: Ints, members: Indices, facts: Ints, heavy: int, light: int, gap: float, salt: int, tables: Ints
) -> float:
    """Make the trade between two bins that best closes `gap` and empties neither. Returns the cost that moved."""
    ours, theirs = tables[0], tables[1]
    given = _list_subsets(lengths, members[heavy], facts[heavy, _WIDTH], salt, ours)
    taken = _list_subsets(lengths, members[light], facts[light, _WIDTH], salt + 1, theirs)
    best, best_give, best_take, low, high = gap, 0, 0, 0, 0
    for give in range(1, given):
        while low < taken and theirs[low, _TOKENS] < ours[give, _TOKENS] - facts[light, _ROOM]:
            low += 1
        while high < taken and theirs[high, _TOKENS] <= ours[give, _TOKENS] + facts[heavy, _ROOM]:
            high += 1
        for take in range(low, high, 1 + ((high - low) * given >> 14)):
            miss = abs(gap - 2.0 * (ours[give, _COST] - theirs[take, _COST]))
            if miss < best:
                more = ours[give, _ITEMS] - theirs[take, _ITEMS]
                widths = facts[heavy, _WIDTH] - more, facts[light, _WIDTH] + more
                if 0 < widths[0] <= members.shape[1] and 0 < widths[1] <= members.shape[1]:
                    best, best_give, best_take = miss, give, take
    moved = ours[best_give, _COST] - theirs[best_take, _COST]
    masks = ours[best_give, _MASK], theirs[best_take, _MASK]
    for side in range(2):  # the traded samples wait in the tables, which have served
        number = light if side else heavy
        for slot in range(_WINDOW - 1, -1, -1):
            if masks[side] >> slot & 1:
                facts[number, _WIDTH] -= 1
                facts[number, _ROOM] += lengths[members[number, slot]]
                tables[side, slot, 0] = members[number, slot]
                members[number, slot] = members[number, facts[number, _WIDTH]]
    for side in range(2):
        number = heavy if side else light
        for slot in range(_WINDOW):
            if masks[side] >> slot & 1:
                members[number, facts[number, _WIDTH]] = tables[side, slot, 0]
                facts[number, _WIDTH] += 1
                facts[number, _ROOM] -= lengths[tables[side, slot, 0]]
    return float(moved)


@helper
def _sort(team: Ints, costs: Floats) -> None:
    for place in range(1, len(team)):
        rank, hole = team[place], place
        while hole > 0 and costs[team[hole - 1]] > costs[rank]:
            team[hole] = team[hole - 1]
            hole -= 1
        team[hole] = rank


@compiled
def _balance(
    lengths: Ints, offsets: Ints, owners: Ints, windows: Ints, team: Ints, capacity: int, members: Indices, facts: Ints
) -> None:
    costs, tables = np.empty(len(owners), np.float64), np.empty((2, 1 << _WINDOW, 4), np.int64)
    tolerance, samples = 0.0, 0
    for rank in team:
        costs[rank] = 0.0
        for number in range(owners[rank], owners[rank + 1]):
            facts[number, _WIDTH], facts[number, _ROOM] = offsets[number + 1] - offsets[number], capacity
            for place in range(offsets[number], offsets[number + 1]):
                members[number, place - offsets[number]] = place
                facts[number, _ROOM] -= lengths[place]
            costs[rank] += _cost(lengths, members, facts, number)
            samples += facts[number, _WIDTH]
        tolerance += costs[rank] / len(team) * _TOLERANCE
    idle, salt, half = 0, int64(0), len(team) // 2
    for turn in range(_ROUNDS):
        _sort(team, costs)
        if costs[team[-1]] - costs[team[0]] <= tolerance or idle > min(half, 3):
            break
        idle += 1
        for pair in range(half):  # a heavy rank meets its opposite, and on odd turns another light one
            heavy, light = team[-1 - pair], team[(pair + turn % 2 * (turn // 2 + 1)) % (len(team) - half)]
            for attempt in range(owners[heavy + 1] - owners[heavy] + min(samples // len(team) // 32, 16)):
                gap, salt = costs[heavy] - costs[light], salt + 2
                if gap <= tolerance:
                    break
                ours = owners[heavy] + attempt % (owners[heavy + 1] - owners[heavy])
                theirs = owners[light] + (attempt + turn) % (owners[light + 1] - owners[light])
                if windows[ours] != windows[theirs]:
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
