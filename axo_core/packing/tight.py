"""From best fit towards the optimum: cheap methods first, stopping at the bound, and keeping the best.

Work is counted in units of about a nanosecond of one core; no clock is read. Each stage may spend a fixed share
of it, and is compiled only when a problem gets that far.
"""

from collections.abc import Callable

import numpy as np

from axo_core.packing import coarse
from axo_core.packing.bounds import quick_bound, rounding_bound
from axo_core.packing.compiled import Ints
from axo_core.packing.fit import best_fit, complete, worst_fit
from axo_core.packing.greedy import exact_fill
from axo_core.packing.plan import Plan, Problem, running_total
from axo_core.packing.relaxation import is_solvable, relax, solvable
from axo_core.packing.search import improve, scattered

_SEARCH_SAMPLES = 24_000  # what the local search takes at once
_WIDE = 8  # samples a bin, from which bins can be both full and mixed
_TOO_WIDE_TO_RELAX = 12  # from here the relaxation is slow, and no tighter than the token count


def tighten(problem: Problem, plan: Plan, bound: int, work: int) -> tuple[Plan, int]:
    """A plan with no more bins than `plan`, and a lower bound no lower than `bound`."""
    best = _Best(problem, plan, bound, work)
    if plan.bins > 1 and problem.samples >= _WIDE * plan.bins:
        best.mix()
    best.run(best.sharpen, *best.stages(), best.prove)
    return best.plan, best.bound


def tighten_briefly(problem: Problem, plan: Plan, bound: int) -> Plan:
    """The better of `plan` and what the greedy methods make, in work proportional to the samples."""
    best = _Best(problem, plan, bound, 10_000 * problem.samples)
    best.run(best.fill, best.spread)
    return best.plan


class _Best:
    """The best plan and the best bound so far, and the stages that may better them."""

    def __init__(self, problem: Problem, plan: Plan, bound: int, work: int) -> None:
        self.problem, self.plan, self.bound, self.work = problem, plan, bound, work
        self.is_small = problem.samples <= _SEARCH_SAMPLES
        self.waste_is_forced = False

    def stages(self) -> list[Callable[[], None]]:
        if self.is_small:
            return [self.fill, self.spread, self.quick_search, self.relax, self.long_search]
        exact = [self.relax] if is_solvable(self.problem) else []
        return [self.fill, self.spread, *exact, self.thin, self.long_search]

    def run(self, *stages: Callable[[], None]) -> None:
        for stage in stages:
            if self.plan.bins > self.bound:
                stage()

    def keep(self, plan: Plan) -> None:
        if plan.bins < self.plan.bins:
            self.plan = plan

    def mix(self) -> None:
        """Prefer bins that each hold long and short samples: steps are then alike, and ranks can be balanced."""
        plan = self._worst_fit()
        if plan is None or plan.bins > self.bound:
            filled = complete(self.problem, exact_fill(self.problem, self.work // 2, mixed=True))
            plan = filled if plan is None or filled.bins < plan.bins else plan
            plan = self._search(plan, self.work // 8, self.work // 64)
        if plan.bins <= self.plan.bins:
            self.plan = plan

    def sharpen(self) -> None:
        self.bound = max(self.bound, rounding_bound(self.problem))

    def fill(self) -> None:
        self.keep(complete(self.problem, exact_fill(self.problem, self.work // 4, mixed=False)))

    def spread(self) -> None:
        """Worst fit is the method for a limit on samples a bin, which best fit spends on the short ones."""
        self.keep(self._worst_fit() or self.plan)

    def quick_search(self) -> None:
        self.plan = self._search(self.plan, self.work // 8, self.work // 64)

    def long_search(self) -> None:
        # One more bin matters less, the more there are.
        self.plan = self._search(self.plan, self.work // 2, self.work // 4 // (1 + self.bound // 1000))

    def relax(self) -> None:
        problem = self.problem
        if problem.samples > _TOO_WIDE_TO_RELAX * self.bound:
            return
        rounded, unit = solvable(problem, up=True)
        simple = quick_bound(rounded)
        relaxed = relax(rounded, self.work * 3 // 4, simple)
        self.waste_is_forced = relaxed.bound > simple
        if rounded is problem:
            self.bound = max(self.bound, relaxed.bound)
        plan = _seated(problem, relaxed.whole, unit)
        left = problem.without(plan)
        rest = _Best(left, best_fit(left), max(quick_bound(left), self.bound - plan.bins), self.work // 2)
        rest.run(rest.fill, rest.spread, rest.quick_search, rest.dive)
        self.keep(self._search(plan + rest.plan, self.work // 4, self.work // 32))

    def dive(self) -> None:
        """Fix the bins that the relaxation is surest of, and solve it again for the rest, until none is left."""
        left, work = self.problem, self.work
        plan = self.plan.with_repeats(np.zeros_like(self.plan.repeats))
        while left.samples and work > 0:
            rounded, unit = solvable(left, up=True)
            relaxed = relax(rounded, work, quick_bound(rounded))
            fixed = _seated(left, relaxed.likely, unit)
            plan, left, work = plan + fixed, left.without(fixed), relaxed.work_left - 1_000_000
        self.keep(complete(self.problem, plan))

    def thin(self) -> None:
        """Solve a small problem with the same shape, and repeat its plan. That can waste `factor` bins."""
        factor = -(-self.problem.samples // _SEARCH_SAMPLES)
        if self.plan.bins - self.bound <= factor:
            return
        thin = coarse.thinned(self.problem, factor)
        inner = _Best(thin, best_fit(thin), quick_bound(thin), self.work * 2 // 3)
        inner.run(inner.sharpen, *inner.stages())
        self.waste_is_forced |= inner.waste_is_forced
        self.keep(coarse.seat(self.problem, inner.plan.with_repeats(inner.plan.repeats * factor)))

    def prove(self) -> None:
        """Shorter samples never need more bins, so a bound for lengths rounded down holds for the real ones."""
        if self.waste_is_forced and not is_solvable(self.problem):
            self.bound = max(self.bound, relax(solvable(self.problem, up=False)[0], self.work // 2, self.bound).bound)

    def _worst_fit(self) -> Plan | None:
        problem = self.problem
        moves = min(problem.samples, len(problem.sizes) * problem.samples // self.bound)
        return complete(problem, worst_fit(problem, self.bound)) if 1000 * moves <= self.work else None

    def _search(self, plan: Plan, work: int, patience: int) -> Plan:
        """Search a part of the plan at a time. Where all of its bins repeat `scale` times, so does a saving."""
        scale = 1 if self.is_small else max(1, (plan.bins - self.bound) // 32)
        while work > 0 and plan.bins > self.bound:
            chosen = self._part(plan, scale)
            part, before = plan.with_repeats(chosen), plan.bins
            work -= 200 * len(plan.slots)
            if part.bins > 2:
                problem = self.problem.with_counts(part.counts(self.problem.sizes))
                target = max(quick_bound(problem), part.bins - (plan.bins - self.bound) // scale)
                part, work = improve(problem, part, target, work, patience if scale == 1 else patience // 8)
                if part.bins < chosen.sum():
                    plan = plan.with_repeats(plan.repeats - chosen * scale) + part.with_repeats(part.repeats * scale)
            if scale == 1 and (plan.bins == before or self.is_small):
                break
            scale = max(1, min(scale // (4 if plan.bins == before else 2), (plan.bins - self.bound) // 4))
        return plan

    def _part(self, plan: Plan, scale: int) -> Ints:
        """How many bins of each pattern to search: the lightest, and a spread of the others to trade with."""
        widths, loads = plan.widths, plan.loads
        available = plan.repeats // scale
        if available @ widths <= _SEARCH_SAMPLES:
            return available
        order = np.argsort(loads, kind="stable")
        quota = (_SEARCH_SAMPLES // 2 - running_total((available * widths)[order])[:-1]) // widths[order]
        chosen = np.zeros_like(available)
        chosen[order] = np.clip(quota, 0, available[order]) * (loads[order] < self.problem.capacity)
        order = scattered(len(order), plan.bins)
        rest = (available - chosen)[order]
        chosen[order] += np.diff(running_total(rest) // (int(rest @ widths[order]) * 2 // _SEARCH_SAMPLES + 1))
        return chosen


def _seated(problem: Problem, plan: Plan, unit: int) -> Plan:
    """The problem's samples in a plan whose slots are counted in units."""
    # A slot that is a whole bin keeps the tokens that the unit does not divide.
    slots = np.where(plan.slots == problem.capacity // unit, problem.capacity, plan.slots * unit)
    return coarse.seat(problem, Plan(plan.repeats, plan.starts, slots))
