"""What the packing methods take and give: a histogram of lengths, and the lengths that share each bin."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from axo_core.packing.compiled import Ints


def running_total(values: Ints) -> Ints:
    """0 and the cumulative sums: the offsets of consecutive runs of these sizes."""
    totals = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=totals[1:])
    return totals


@dataclass(frozen=True, eq=False)
class Problem:
    """`counts[i]` samples of length `sizes[i]`. Sizes ascend, and no count is zero."""

    sizes: Ints
    counts: Ints
    capacity: int
    max_items: int

    @property
    def samples(self) -> int:
        return int(self.counts.sum())

    @property
    def tokens(self) -> int:
        return int(self.sizes @ self.counts)

    def with_counts(self, counts: Ints) -> "Problem":
        return Problem(self.sizes[counts > 0], counts[counts > 0], self.capacity, self.max_items)

    def without(self, plan: "Plan") -> "Problem":
        return self.with_counts(self.counts - plan.counts(self.sizes))


@dataclass(frozen=True, eq=False)
class Plan:
    """`repeats[p]` bins hold the lengths `slots[starts[p]:starts[p + 1]]`, which are called a pattern."""

    repeats: Ints
    starts: Ints
    slots: Ints

    @property
    def bins(self) -> int:
        return int(self.repeats.sum())

    @property
    def widths(self) -> Ints:
        """The samples in each pattern."""
        return self.starts[1:] - self.starts[:-1]

    @property
    def loads(self) -> Ints:
        """The tokens in each pattern."""
        return np.diff(running_total(self.slots)[self.starts])

    def counts(self, sizes: Ints) -> Ints:
        """How many slots there are of each of `sizes`."""
        counts = np.zeros(len(sizes), np.int64)
        np.add.at(counts, np.searchsorted(sizes, self.slots), np.repeat(self.repeats, self.widths))
        return counts

    def select(self, patterns: Ints, repeats: Ints) -> Self:
        """These patterns, in this order, with new repeats."""
        patterns, repeats = patterns[repeats > 0], repeats[repeats > 0]
        widths = self.widths[patterns]
        starts = running_total(widths)
        places = np.arange(starts[-1]) + np.repeat(self.starts[patterns] - starts[:-1], widths)
        return type(self)(repeats, starts, self.slots[places])

    def with_repeats(self, repeats: Ints) -> Self:
        return self.select(np.arange(len(repeats)), repeats)

    def __add__(self, other: "Plan") -> "Plan":
        return Plan(
            np.concatenate([self.repeats, other.repeats]),
            np.concatenate([self.starts, other.starts[1:] + self.starts[-1]]),
            np.concatenate([self.slots, other.slots]),
        )
