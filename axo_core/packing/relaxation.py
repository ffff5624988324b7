"""The linear relaxation: a proved lower bound, and a plan for all but a few samples."""

from dataclasses import dataclass

import numpy as np

from axo_core.packing import coarse, simplex
from axo_core.packing.compiled import Floats, Ints
from axo_core.packing.plan import Plan, Problem, running_total

_SCALE = 2**30
_WIDEST = 64  # samples in a pattern. The bound is proved without this limit.
_CANDIDATES = 64  # columns of each kind offered after one pricing
_EXACT_SIZES = 520  # a pivot costs the square of the distinct lengths, so more are rounded...
_COARSE_SIZES = 450  # ...to this many
_TABLE_CELLS = 25_000_000  # visited in one pricing


def is_solvable(problem: Problem) -> bool:
    kinds = len(problem.sizes)
    return kinds <= _EXACT_SIZES and kinds * _table_rows(problem) * problem.capacity <= _TABLE_CELLS


def solvable(problem: Problem, up: bool) -> tuple[Problem, int]:
    """The problem, with its lengths rounded if it is too large to solve, and the tokens in one unit of them."""
    if is_solvable(problem):
        return problem, 1
    cells = min(len(problem.sizes), _COARSE_SIZES) * _table_rows(problem) * problem.capacity
    finest = 1 + max(int(problem.sizes[-1] - problem.sizes[0]) // (2 * _COARSE_SIZES), 4 * cells // _TABLE_CELLS)
    # On a grid that divides the capacity, rounded lengths still add up to exactly full bins.
    units = range(finest, finest + 1 + min(finest // 4, 64))
    unit = min(units, key=lambda unit: problem.capacity % unit + unit // 2)
    return coarse.with_fewer_sizes(coarse.in_units(problem, unit, up), _COARSE_SIZES, up), unit


def _table_rows(problem: Problem) -> int:
    """The rows of the pricing table: one, unless `max_items` can be reached."""
    binding = problem.max_items < min(problem.capacity // int(problem.sizes[0]), 17)
    return problem.max_items if binding else 1


@dataclass(frozen=True)
class Relaxed:
    """A slot of these plans may be longer than the sample that it is meant for."""

    whole: Plan  # the solution, rounded down
    likely: Plan  # with some of the larger fractions rounded up, and never empty
    bound: int
    work_left: int


def relax(problem: Problem, work: int, enough: int) -> Relaxed:
    """Solve the relaxation until `work` is spent, or until it is clear that the known bound `enough` is its value."""
    sizes, counts, kinds = problem.sizes, problem.counts, len(problem.sizes)
    widest = min(_WIDEST, problem.max_items, problem.capacity // int(sizes[0]))
    basis_widths = np.minimum(problem.capacity // sizes, widest)
    basis = np.repeat(np.arange(kinds), widest).reshape(kinds, widest)
    prices = np.append(1 / basis_widths, 0.0)
    inverse = np.diag(prices)[:, :kinds].copy()
    # Slightly unequal demands keep the simplex from stalling on ties.
    amounts = (counts + (np.arange(kinds) * 7919 % 1009 + 1009) * 1e-9) / basis_widths
    table = np.empty((_table_rows(problem), problem.capacity + 1), np.int32)
    patterns, widths = np.zeros((2 * _CANDIDATES, widest), np.int64), np.zeros(2 * _CANDIDATES, np.int64)
    # A length so short that it could overflow a pattern is priced at no more than its share of a bin. Otherwise the
    # best patterns would be all of that length, and worthless once cut to `widest`.
    overflows = (problem.capacity // sizes > widest) & (len(table) == 1)
    ceiling = np.where(overflows, sizes / problem.capacity, np.inf)
    bound, rounds = 0, 0
    while work > 0:
        positive = np.clip(prices[:-1], 0.0, ceiling)
        scale = _SCALE / max(float((positive / sizes).max()) * problem.capacity, 1.0)
        values = (positive * scale).astype(np.int32)
        work -= simplex.price(sizes, values, table) + 50_000
        worth = values + table[-1, problem.capacity - sizes]
        # No bin is worth more than the best pattern, so the samples' total worth needs this many bins.
        bound = max(bound, -(-int(values @ counts) // max(int(worth.max()), 1)))
        bins = int((amounts[basis_widths > 0] * 1024).astype(np.int64).sum()) / 1024
        drops = np.flatnonzero(np.diff(prices[:-1], prepend=0.0) < -1e-9)
        leaders = np.flatnonzero(worth > scale * (1 + 1e-8))
        if bins + 0.5 < max(bound, enough) or not len(leaders) + len(drops):
            break
        rounds += 1
        drops, leaders = _some(drops, rounds), _some(leaders, rounds)
        work -= simplex.best_patterns(sizes, values, table, leaders, patterns, widths)
        total = len(leaders) + len(drops)
        patterns[len(leaders) : total, 0], widths[len(leaders) : total] = drops, 0
        before = prices.copy()
        work -= simplex.pivot(inverse, amounts, prices, basis, basis_widths, patterns[:total], widths[:total])
        if np.array_equal(before, prices):
            break
    amounts = np.where(basis_widths > 0, np.minimum(amounts + 1e-6, problem.samples), 0)
    slots = sizes[basis[np.arange(widest) < basis_widths[:, None]]]
    floor = Plan(amounts.astype(np.int64), running_total(basis_widths), slots)
    likely = _rounded_up(problem, floor, amounts - floor.repeats)
    return Relaxed(floor.with_repeats(floor.repeats), floor.with_repeats(likely), bound, work)


def _rounded_up(problem: Problem, floor: Plan, fractions: Floats) -> Ints:
    """Repeats with one more of each pattern whose fraction is large, while there are samples for it."""
    repeats, left = floor.repeats.copy(), problem.counts - floor.counts(problem.sizes)
    kinds, order = np.searchsorted(problem.sizes, floor.slots), np.argsort(-fractions, kind="stable")
    for pattern in order[fractions[order] >= min(0.75, fractions.max())]:
        needed = np.bincount(kinds[floor.starts[pattern] : floor.starts[pattern + 1]], minlength=len(left))
        if needed.any() and (needed <= np.maximum(left, 0)).all():
            repeats[pattern] += 1
            left -= needed
    if not repeats.any():
        repeats[order[0]] = 1
    return repeats


def _some(kinds: Ints, turn: int) -> Ints:
    stride = max(1, -(-len(kinds) // _CANDIDATES))
    return kinds[turn % stride :: stride].copy()
