"""Slow, plain answers that share no code with the packer."""

from functools import cache

import numpy as np


def optimum(lengths, capacity, max_items=None):
    """The fewest bins, by trying every order in which samples can be put into one bin after another."""

    @cache
    def best(chosen):
        """The least (bins, load, items) of the last bin. With a limit on items, all that are not beaten."""
        if not chosen:
            return {(0, capacity, 0)}
        found = set()
        for i, length in enumerate(lengths):
            for bins, load, items in best(chosen ^ 1 << i) if chosen >> i & 1 else ():
                fits = load + length <= capacity and items != max_items
                found.add((bins, load + length, items + 1) if fits else (bins + 1, length, 1))
        least = min(found)
        return {least} if max_items is None else {state for state in found if state[0] == least[0]}

    return min(best((1 << len(lengths)) - 1))[0]


def best_fit_loads(lengths, capacity):
    loads = []
    for length in sorted(lengths, reverse=True):
        if fitting := [load for load in loads if load + length <= capacity]:
            loads[loads.index(max(fitting))] += length
        else:
            loads.append(length)
    return sorted(loads)


def check_packing(packing, lengths, capacity, max_items=None):
    lengths, widths = np.asarray(lengths, np.int64), np.diff(packing.offsets)
    assert packing.offsets[0] == 0
    assert packing.offsets[-1] == len(packing.indices) == len(lengths)
    assert (np.bincount(packing.indices, minlength=len(lengths)) == 1).all()
    assert 1 <= widths.min() <= widths.max() <= (max_items or capacity)
    assert np.add.reduceat(lengths[packing.indices], packing.offsets[:-1]).max() <= capacity
    assert -(-lengths.sum() // capacity) <= packing.lower_bound <= len(packing)
    return packing


def cut_bins(rng, bins, capacity, fewest=3, most=7):
    """Full bins cut into pieces of random, but not very unequal, length."""
    lengths = []
    for _ in range(bins):
        shares = rng.uniform(0.6, 1.4, rng.integers(fewest, most + 1))
        pieces = (shares / shares.sum() * capacity).astype(int)
        lengths += [*pieces[1:], capacity - pieces[1:].sum()]
    return rng.permutation(lengths)


def triplets(rng, bins, capacity):
    a = rng.integers(capacity * 38 // 100, capacity * 49 // 100 + 1, bins)
    b = rng.integers(capacity // 4, (capacity - a) // 2 + 1)
    return np.concatenate([a, b, capacity - a - b])
