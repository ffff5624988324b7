"""One epoch: the drawn samples packed into bins, and the bins laid out as steps over the ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from axo_core.packing.balance import balance
from axo_core.packing.compiled import Indices, Ints, Lengths
from axo_core.packing.deal import deal, derive_seed, histogram, next_fit
from axo_core.packing.plan import Plan, Problem
from axo_core.packing.planner import make_plan
from axo_core.packing.state import digest

Batch = list[list[int]]


@dataclass(frozen=True)
class Settings:
    """The sampler's options that decide the batches. They are the same on every rank."""

    batch_max_len: int
    batch_size: int
    bin_size: int | None
    group_size: int | None
    sequential: bool
    drop_last: bool
    effort: str
    seed: int
    num_replicas: int

    @property
    def ordered(self) -> bool:
        """Whether the order of the draw matters, and not only which samples it holds."""
        return self.sequential or self.group_size is not None

    def steps_for(self, bins: int) -> int:
        width = self.batch_size * self.num_replicas
        return bins // width if self.drop_last else -(-bins // width)


class BinMaker:
    """Packs each epoch's draw. It keeps the last plan, which serves for as long as the histogram stays the same."""

    def __init__(self, lengths: Lengths, settings: Settings) -> None:
        self.lengths, self.settings = lengths, settings
        self._last: tuple[Problem, Plan] | None = None

    def bins(self, draw: Indices | None, epoch: int) -> tuple[Indices, Indices]:
        """Indices and offsets of the bins. A draw of None is every sample, in the dataset's order."""
        settings, seed = self.settings, derive_seed(self.settings.seed, epoch)
        if draw is None:
            if not settings.ordered:
                return deal(self.lengths, *self.plan(None), seed)
            draw = np.arange(len(self.lengths), dtype=np.int32)
        if not len(draw):
            return draw, np.zeros(1, np.int32)
        window = settings.group_size or len(draw)
        if settings.sequential:
            return draw, next_fit(self.lengths[draw], settings.batch_max_len, settings.bin_size)
        indices, offsets = np.empty_like(draw), [np.zeros(1, np.int32)]
        for first in range(0, len(draw), window):
            part = draw[first : first + window]
            lengths = self.lengths[part]
            places, edges = deal(lengths, *self._plan(lengths, len(part) / len(draw)), seed + first)
            indices[first : first + window] = part[places]
            offsets.append(edges[1:] + first)
        return indices, np.concatenate(offsets)

    def epoch(self, indices: Indices, offsets: Indices, steps: int) -> "Epoch":
        return Epoch(self.lengths, self.settings, indices, offsets, steps)

    def plan(self, draw: Indices | None) -> tuple[Problem, Plan]:
        return self._plan(self.lengths if draw is None else self.lengths[draw], 1.0)

    def _plan(self, lengths: Lengths, share: float) -> tuple[Problem, Plan]:
        problem = histogram(lengths, self.settings.batch_max_len, self.settings.bin_size)
        if share < 1:
            return problem, make_plan(problem, self.settings.effort, share)[0]
        last = self._last
        if last is None or not (
            np.array_equal(last[0].sizes, problem.sizes) and np.array_equal(last[0].counts, problem.counts)
        ):
            last = self._last = problem, make_plan(problem, self.settings.effort)[0]
        return last


class Epoch:
    """Step s takes the bins from `first_bin(s)` to `first_bin(s + 1)`, and shares them among the ranks."""

    def __init__(self, lengths: Lengths, settings: Settings, indices: Indices, offsets: Indices, steps: int) -> None:
        self.lengths, self.settings, self.steps = lengths, settings, steps
        width = settings.batch_size * settings.num_replicas
        offsets = offsets[: steps * width + 1]
        wanted = steps * width if settings.drop_last else (steps - 1) * width + settings.num_replicas
        self.indices = indices[: offsets[-1]]
        self.offsets = split_bins(offsets, min(wanted, len(self.indices)), width)
        self.bins = len(self.offsets) - 1

    def first_bin(self, step: int) -> int:
        ranks = self.settings.num_replicas
        spare = self.bins - self.steps * ranks
        if spare >= 0:  # a bin for every rank in every step, and the rest fill batches from the first on
            return step * ranks + min(spare, step * ranks * (self.settings.batch_size - 1))
        return min(step * ranks, max(self.bins - (self.steps - step), min(step, self.bins)))

    def batches(self, step: int, ranks: range) -> list[Batch]:
        """What these ranks train on in a step."""
        settings, first, last = self.settings, self.first_bin(step), self.first_bin(step + 1)
        edges = self.offsets[first : last + 1]
        samples = self.indices[edges[0] : edges[-1]]
        each, extra = divmod(last - first, settings.num_replicas)
        everyone = np.arange(settings.num_replicas + 1)
        owners, offsets = everyone * each + np.minimum(everyone, extra), (edges - edges[0]).astype(np.int64)
        if settings.sequential or settings.num_replicas == 1 or not each:
            edges_of = [offsets[owners[rank] : owners[rank + 1] + 1] for rank in ranks]
            return [[samples[start:stop].tolist() for start, stop in pairwise(own)] or [[]] for own in edges_of]
        traded = self._traded(samples, offsets, owners, edges, ranks)
        return [[samples[places].tolist() for places in own] for own in traded]

    def _traded(
        self, samples: Indices, offsets: Ints, owners: Ints, edges: Indices, ranks: range
    ) -> list[list[Indices]]:
        settings, lengths = self.settings, self.lengths[samples].astype(np.int64)
        windows = edges[:-1].astype(np.int64) // min(settings.group_size or len(self.indices), len(self.indices))
        return balance(lengths, offsets, owners, windows, settings.batch_max_len, settings.bin_size, ranks)

    def rank_batches(self, rank: int, start: int) -> Iterator[Batch]:
        """One rank's batches from step `start` on."""
        if self.settings.num_replicas > 1:
            yield from (self.batches(step, range(rank, rank + 1))[0] for step in range(start, self.steps))
            return
        indices, offsets = self.indices.data, self.offsets.data  # slicing these is many times faster than arrays
        for first, last in pairwise(map(self.first_bin, range(start, self.steps + 1))):
            yield [indices[offsets[n] : offsets[n + 1]].tolist() for n in range(first, last)] or [[]]

    @cached_property
    def digest(self) -> str:
        return digest(self.indices, self.offsets)

    def _tokens(self) -> int:
        return sum(
            int(self.lengths[self.indices[first : first + (1 << 20)]].sum())
            for first in range(0, len(self.indices), 1 << 20)
        )

    def efficiency(self) -> float:
        rows = max(self.bins, self.steps * self.settings.num_replicas)
        return self._tokens() / (rows * self.settings.batch_max_len) if rows else 0.0


def split_bins(offsets: NDArray[Any], wanted: int, width: int) -> Indices:
    """Halve bins until there are `wanted`. A shortfall within the last step is made up as near the end as can be."""
    bins = len(offsets) - 1
    if bins >= wanted:
        return offsets
    first = (bins - 1) // width * width
    if wanted > first + width:
        first = 0
    while first > 0 and offsets[-1] - offsets[first] < wanted - first:
        first = max(0, 2 * first - bins)
    tail = offsets[first:]
    while (missing := wanted - first - (len(tail) - 1)) > 0:
        widths = np.diff(tail)
        widest = np.argsort(-widths, kind="stable")[: min(missing, int(np.count_nonzero(widths > 1)))]
        tail = np.sort(np.concatenate([tail, tail[widest] + widths[widest] // 2]))
    return np.concatenate([offsets[:first], tail])
