"""Chooses which lengths share a bin. The answer depends on the histogram alone."""

import numpy as np

from axo_core.packing.bounds import quick_bound
from axo_core.packing.fit import best_fit
from axo_core.packing.plan import Plan, Problem
from axo_core.packing.tight import tighten, tighten_briefly

_WORK = 2_000_000_000
_WORK_PER_PAIR = 20_000  # so a small problem whose optimum cannot be proved is given up soon
_MANY_WINDOWS = 40  # from here, setting up the searches for each window would cost more than all the work


def make_plan(problem: Problem, effort: str, share: float = 1.0) -> tuple[Plan, int]:
    """A plan, and a number of bins that no plan can beat. One of several problems gets its `share` of the work."""
    alone = problem.sizes > problem.capacity - problem.sizes[:1].sum()
    if alone.any():  # what is left has the same optimum less these bins, and tighter bounds
        singles = Plan(problem.counts[alone], np.arange(np.count_nonzero(alone) + 1), problem.sizes[alone])
        plan, bound = make_plan(problem.with_counts(problem.counts * ~alone), effort, share)
        return singles + plan, singles.bins + bound
    unit = int(np.gcd.reduce(problem.sizes))
    if unit > 1:  # lengths padded to a multiple cannot use the rest of the capacity
        reduced = Problem(problem.sizes // unit, problem.counts, problem.capacity // unit, problem.max_items)
        plan, bound = make_plan(reduced, effort, share)
        return Plan(plan.repeats, plan.starts, plan.slots * unit), bound
    plan, bound = best_fit(problem), quick_bound(problem)
    if effort == "fast":
        return plan, bound
    if share * _MANY_WINDOWS < 1:
        return tighten_briefly(problem, plan, bound), bound
    return tighten(problem, plan, bound, min(int(_WORK * share), _WORK_PER_PAIR * max(problem.samples, 16) ** 2))
