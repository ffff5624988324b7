"""Chooses which lengths share a bin."""

from axo_core.packing.bounds import quick_bound
from axo_core.packing.fit import best_fit
from axo_core.packing.plan import Plan, Problem


def make_plan(problem: Problem, effort: str, share: float = 1.0) -> tuple[Plan, int]:
    """A plan, and a number of bins that no plan can beat."""
    return best_fit(problem), quick_bound(problem)
