"""Smaller problems that stand for a large one, and the way back from their plans."""

import numpy as np

from axo_core.packing.compiled import Ints
from axo_core.packing.plan import Plan, Problem, running_total


def _merged(sizes: Ints, counts: Ints, capacity: int, max_items: int) -> Problem:
    firsts = np.flatnonzero(np.diff(sizes, prepend=0))  # which also drops the size 0
    return Problem(sizes[firsts], np.add.reduceat(counts, firsts), capacity, max_items)


def thinned(problem: Problem, factor: int) -> Problem:
    """The longest of every `factor` samples in order of length. Its plan, repeated `factor` times, holds them all."""
    longer = running_total(problem.counts[::-1])
    return problem.with_counts(np.diff(-(-longer // factor))[::-1])


def with_fewer_sizes(problem: Problem, most: int, up: bool) -> Problem:
    """Lengths rounded up or down to at most `most` of them, which lie closer where samples are more plentiful."""
    sizes = problem.sizes
    if len(sizes) <= most:
        return problem
    # Classes of equal weight by this measure minimise the tokens that rounding adds.
    weights = np.sqrt(problem.counts * np.diff(sizes, prepend=sizes[0] - 1)).astype(np.int64)
    before = running_total(weights)
    # No class straddles the lengths at which one more sample of a kind fits in a bin.
    parts = np.minimum(problem.capacity // sizes, 8)
    classes = before[:-1] * (most - 8) // before[-1] + 8 - parts
    ends = np.searchsorted(classes, classes, "right") - 1 if up else np.searchsorted(classes, classes)
    return _merged(sizes[ends], problem.counts, problem.capacity, problem.max_items)


def in_units(problem: Problem, unit: int, up: bool) -> Problem:
    """Lengths and capacity counted in units of `unit` tokens."""
    capacity = problem.capacity // unit
    sizes = np.minimum(-(-problem.sizes // unit), capacity) if up else problem.sizes // unit
    return _merged(sizes, problem.counts, capacity, problem.max_items)


def seat(problem: Problem, plan: Plan) -> Plan:
    """Seat the problem's samples in slots at least as long. Spare slots vanish; samples with no slot are left out."""
    sizes, edges = problem.sizes[::-1], running_total(problem.counts[::-1])
    widths = plan.widths
    owner = np.repeat(np.arange(len(widths)), widths)
    # With samples ranked from the longest, each slot of a pattern takes a run of ranks, one for each repeat.
    order = np.argsort(-plan.slots, kind="stable")
    taken = running_total(plan.repeats[owner[order]])[:-1]
    first_that_fits = edges[np.searchsorted(-sizes, -plan.slots[order])]
    ranks = taken + np.maximum.accumulate(first_that_fits - taken)
    # A pattern is cut wherever the length changes within one of its runs.
    run = np.searchsorted(ranks, edges, "right") - 1
    run, within = run[run >= 0], edges[run >= 0] - ranks[run[run >= 0]]
    cut = owner[order[run]]
    firsts = running_total(plan.repeats)
    cuts = np.unique(np.concatenate([firsts, (firsts[cut] + within)[within < plan.repeats[cut]]]))
    patterns = np.searchsorted(firsts, cuts[:-1], "right") - 1
    first_ranks = np.empty_like(ranks)
    first_ranks[order] = ranks
    pieces = Plan(plan.repeats, plan.starts, first_ranks).select(patterns, np.diff(cuts))
    ranks = pieces.slots + np.repeat(cuts[:-1] - firsts[patterns], pieces.widths)
    seated = ranks < edges[-1]
    slots = sizes[np.searchsorted(edges, ranks[seated], "right") - 1]
    result = Plan(pieces.repeats, running_total(seated.astype(np.int64))[pieces.starts], slots)
    return result.with_repeats(result.repeats * (result.widths > 0))
