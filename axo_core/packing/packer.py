"""`pack`: lengths in, bins out."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from axo_core.packing.checks import MAX_CAPACITY, checked_effort, checked_lengths, whole_number
from axo_core.packing.compiled import Indices
from axo_core.packing.deal import deal, derive_seed, histogram
from axo_core.packing.planner import make_plan


@dataclass(frozen=True, eq=False, repr=False)
class Packing:
    """Bins of sample indices. Bin i is `indices[offsets[i]:offsets[i + 1]]`; iterating yields each as a list.

    Attributes:
        efficiency: real tokens over the capacity of all bins.
        lower_bound: no packing of these lengths has fewer bins. If it equals `len()`, this one is optimal.
    """

    indices: Indices
    offsets: Indices
    efficiency: float
    lower_bound: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, number: int) -> list[int]:
        number = range(len(self))[operator.index(number)]
        indices: list[int] = self.indices[self.offsets[number] : self.offsets[number + 1]].tolist()
        return indices

    def __iter__(self) -> Iterator[list[int]]:
        for first in range(0, len(self), 256):
            edges = self.offsets[first : first + 257]
            indices = self.indices[edges[0] : edges[-1]].tolist()
            for start, stop in pairwise((edges - edges[0]).tolist()):
                yield indices[start:stop]

    def __repr__(self) -> str:
        return f"Packing(bins={len(self)}, lower_bound={self.lower_bound}, efficiency={self.efficiency:.4f})"


def pack(lengths: Any, capacity: int, max_items: int | None = None, effort: str = "tight", seed: int = 0) -> Packing:
    """Pack samples into as few bins as `effort` can find.

    Args:
        lengths: each sample's tokens, as a list or a numpy, torch or Arrow array.
        capacity: the most tokens in a bin.
        max_items: the most samples in a bin.
        effort: "fast" is best-fit decreasing. "tight" goes on towards the optimum, for a fixed amount of work.
        seed: orders the bins and chooses among samples of equal length. It never changes the number of bins.
    """
    capacity = whole_number("capacity", capacity, most=MAX_CAPACITY)
    max_items = None if max_items is None else whole_number("max_items", max_items)
    effort, seed = checked_effort(effort), whole_number("seed", seed, least=None)
    checked = checked_lengths(lengths, capacity, "capacity")
    problem = histogram(checked, capacity, max_items)
    plan, bound = make_plan(problem, effort)
    indices, offsets = deal(checked, problem, plan, derive_seed(seed, 0))
    return Packing(indices, offsets, problem.tokens / (plan.bins * capacity) if plan.bins else 0.0, bound)
