"""Local search that turns three bins into two, again and again.

Three light bins are poured into a pool. Every other bin in turn trades up to three of its samples for some of the
pool's. Trades that fill a bin shrink the pool; trades that leave it as full stir the pool, and prefer to place
samples that have waited long. The search ends when the pool fits in two bins.
"""

import numpy as np

from axo_core.packing.compiled import Ints, compiled, helper, int64
from axo_core.packing.plan import Plan, Problem, running_total

_OFFERS = 256  # subsets of the pool on offer at once
_WINDOW = 8  # samples of a bin considered at a visit
_SPARE = 6  # samples that a bin can gain
_TOKENS, _WAITED, _MASK, _ITEMS = range(4)  # the rows of the offers
_FIRST, _WIDTH, _LIMIT, _ROOM = range(4)  # the columns of a bin


def improve(problem: Problem, plan: Plan, target: int, work: int, patience: int) -> tuple[Plan, int]:
    """A plan for the same samples with fewer bins, down to `target`, and the work left.

    It gives up after `patience` work without saving a bin.
    """
    patterns = np.repeat(np.arange(len(plan.repeats)), plan.repeats)
    single = plan.select(patterns[scattered(len(patterns))], np.ones_like(patterns))
    sizes, capacity, max_items = problem.sizes, problem.capacity, problem.max_items
    limits = np.minimum(single.widths + _SPARE, max_items)
    firsts = running_total(limits)
    bins = np.stack([firsts[:-1], single.widths, limits, capacity - single.loads], axis=1)
    kinds = np.zeros(firsts[-1], np.int64)
    kinds[_places(bins)] = np.searchsorted(sizes, single.slots)
    pool, offers = np.empty(len(single.slots) + 4, np.int64), np.empty((4, _OFFERS), np.int64)
    failures, last_saved = 0, work
    while len(bins) > max(target, 2) and work > max(0, last_saved - patience):
        # After a failure, other bins than the three lightest get a turn.
        reach = min(len(bins), 3 + 4 * failures**2)
        lightest = np.sort(np.partition(np.arange(len(bins)) - (bins[:, _ROOM] << 32), reach - 1)[:reach]) % 2**32
        kept = failures % 2
        chosen = np.concatenate([lightest[:kept], lightest[kept:][scattered(reach - kept, work)[: 3 - kept]]])
        poured = kinds[_places(bins[chosen])]
        pool[: len(poured)] = poured
        others, moved = np.delete(bins, chosen, axis=0), kinds.copy()
        allowed = min(work, (5000 * len(bins) + 300_000) * (1 + failures) + work % 1009)
        left, right, unspent = _trade(
            sizes, capacity, max_items, np.zeros_like(sizes), others, moved, pool, len(poured), offers, allowed
        )
        work -= allowed - unspent + 100_000 + 40 * len(bins)
        if left < 0:
            failures += 1
            continue
        bins, kinds, failures, last_saved = others[others[:, _WIDTH] > 0], moved, failures // 2, work
        for side in filter(len, (pool[:left], pool[left : left + right])):
            limit = min(len(side) + _SPARE, max_items)
            bins = np.vstack([bins, [len(kinds), len(side), limit, capacity - sizes[side].sum()]])
            kinds = np.concatenate([kinds, side, np.zeros(limit - len(side), np.int64)])
    if len(bins) == plan.bins:
        return plan, work
    return Plan(np.ones(len(bins), np.int64), running_total(bins[:, _WIDTH]), sizes[kinds[_places(bins)]]), work


def scattered(count: int, seed: int = 0) -> Ints:
    """The numbers below `count`, in an order in which neighbours lie far apart."""
    return np.argsort((np.arange(count) + seed % 2**20) * 2654435761 % 2**32)


def _places(bins: Ints) -> Ints:
    starts = running_total(bins[:, _WIDTH])
    return np.arange(starts[-1]) + np.repeat(bins[:, _FIRST] - starts[:-1], bins[:, _WIDTH])


@helper
def _next(state: int) -> int:
    return (state * 48271 + 11) % 2147483647


@helper
def _list_offers(sizes: Ints, waited: Ints, pool: Ints, waiting: int, capacity: int, offers: Ints) -> tuple[int, int]:
    """List subsets of the pool's first samples by tokens. Returns how many subsets, and of how many samples."""
    for row in range(4):
        offers[row, 0] = 0
    count, place = int64(1), int64(0)
    while place < min(waiting, 32):
        size, grown = sizes[pool[place]], count
        while grown > 0 and offers[_TOKENS, grown - 1] + size > capacity:
            grown -= 1
        if count + grown > _OFFERS:
            break
        old, new = count - 1, grown - 1
        while new >= 0:  # merge from the back, in place
            out = old + new + 1
            if offers[_TOKENS, old] >= offers[_TOKENS, new] + size:
                for row in range(4):
                    offers[row, out] = offers[row, old]
                old -= 1
            else:
                offers[_TOKENS, out] = offers[_TOKENS, new] + size
                offers[_WAITED, out] = offers[_WAITED, new] + waited[pool[place]]
                offers[_MASK, out] = offers[_MASK, new] | 1 << place
                offers[_ITEMS, out] = offers[_ITEMS, new] + 1
                new -= 1
        count += grown
        place += 1
    return int(count), int(place)


@helper
def _last_within(offers: Ints, count: int, room: int) -> int:
    last, span = 0, count
    while span > 1:
        half = span >> 1
        last += half * (offers[_TOKENS, np.uint64(last + half)] <= room)
        span -= half
    return last


@helper
def _halve(
    sizes: Ints, capacity: int, max_items: int, pool: Ints, waiting: int, offers: Ints, count: int, listed: int
) -> int:
    """If the pool fits in two bins, move the first bin's samples to its front and return how many; else -1."""
    tokens = items = rest = total = 0
    for place in range(waiting):
        total += sizes[pool[place]]
        if place >= listed and tokens < rest:
            tokens, items = tokens + sizes[pool[place]], items + 1
        elif place >= listed:
            rest += sizes[pool[place]]
    offer = _last_within(offers, count, capacity - tokens)
    while offer >= 0 and tokens <= capacity and total - tokens - offers[_TOKENS, offer] <= capacity:
        if waiting - max_items <= items + offers[_ITEMS, offer] <= max_items:
            tokens = items = rest = 0
            for place in range(waiting):
                chosen = offers[_MASK, offer] >> place & 1 != 0 if place < listed else tokens < rest
                if place >= listed:
                    tokens, rest = tokens + chosen * sizes[pool[place]], rest + (not chosen) * sizes[pool[place]]
                if chosen:
                    pool[items], pool[place] = pool[place], pool[items]
                    items += 1
            return items
        offer -= 1
    return -1


@compiled
def _trade(
    sizes: Ints,
    capacity: int,
    max_items: int,
    waited: Ints,
    bins: Ints,
    kinds: Ints,
    pool: Ints,
    waiting: int,
    offers: Ints,
    work: int,
) -> tuple[int, int, int]:
    """Trade until the pool fits in two bins. Returns the samples in each (-1 if work ran out) and the work left."""
    state = work % 2147483647
    number = state % max(len(bins), 1)
    idle = count = listed = int64(0)
    excess = -2 * capacity
    for place in range(waiting):
        excess += sizes[pool[place]]
    tokens, values = np.zeros(_WINDOW + 1, np.int64), np.zeros(_WINDOW + 1, np.int64)
    patience = min(len(bins), 512)
    while work > 0:
        if count == 0:
            for place in range(waiting):
                state = _next(state)
                other = state % (place + 1)
                pool[place], pool[other] = pool[other], pool[place]
            for place in range(waiting):
                state = _next(state)  # at random, so that only like samples have waited exactly as long
                waited[pool[place]] += 1 + (state & 7)
            count, listed = _list_offers(sizes, waited, pool, waiting, capacity, offers)
            work -= 100 + 12 * count + 20 * waiting
            if excess <= 0:
                left = _halve(sizes, capacity, max_items, pool, waiting, offers, count, listed)
                if left >= 0:
                    return left, waiting - left, work
        if not len(bins):
            break
        number = number + 1 if number + 1 < len(bins) else 0
        first, width, room = bins[number, _FIRST], bins[number, _WIDTH], bins[number, _ROOM]
        seen = min(width, _WINDOW)
        for slot in range(seen):
            if width > _WINDOW:
                state = _next(state)
                other = first + slot + state % (width - slot)
                kinds[first + slot], kinds[other] = kinds[other], kinds[first + slot]
            tokens[slot + 1], values[slot + 1] = sizes[kinds[first + slot]], waited[kinds[first + slot]]
        # While nothing moves, a bin may lose ever more tokens.
        loss = (1 << min(idle // patience, 40)) - 1
        free = bins[number, _LIMIT] - width
        taken, given, best_fill, best_gain = -1, 0, -loss, 0
        for a in range(seen + 1):  # give up the samples a > b > c of the window, counted from 1; 0 is none
            for b in range(max(a, 1)):
                for c in range(max(b, 1) if seen <= 5 else 1):
                    out, items = tokens[a] + tokens[b] + tokens[c], (a > 0) + (b > 0) + (c > 0)
                    offer = _last_within(offers, count, room + out)
                    while offer >= 0 and offers[_TOKENS, offer] - out >= best_fill:
                        fill, more = offers[_TOKENS, offer] - out, offers[_ITEMS, offer] - items
                        gain = offers[_WAITED, offer] - values[a] - values[b] - values[c]
                        fits = more <= free and (more >= 0 or waiting - more <= 2 * max_items)
                        if fits and (fill > 0 or gain != 0) and (taken < 0 or fill > best_fill or gain > best_gain):
                            taken, given, best_fill, best_gain = offer, (1 << a | 1 << b | 1 << c) >> 1, fill, gain
                        offer -= 1
                        work -= 2
                    work -= 12
        if taken < 0:
            idle += 1
            if idle % patience == 0:
                count = 0
            continue
        for slot in range(seen - 1, -1, -1):
            if given >> slot & 1:
                width -= 1
                pool[waiting], kinds[first + slot] = kinds[first + slot], kinds[first + width]
                waiting += 1
        for place in range(listed - 1, -1, -1):
            if offers[_MASK, taken] >> place & 1:
                waiting -= 1
                kinds[first + width], pool[place] = pool[place], pool[waiting]
                width += 1
        bins[number, _WIDTH], bins[number, _ROOM] = width, room - best_fill
        excess -= best_fill
        idle = count = 0
    return -1, -1, work
