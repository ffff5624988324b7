"""Packs samples whose bin costs its distinct prefixes, and sets of samples that must share a bin.

In any depth-first order of the prefix tree, a run of samples costs its lengths less what each shares with the one
before it. A cut therefore costs the prefix that it separates, and the best cuts are a shortest path. The runs are
then packed as if they were samples. Two plans compete: runs that fill a bin, and runs that end where little is shared.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from axo_core.packing.compiled import Indices, Integers, Ints, Lengths, compiled
from axo_core.packing.deal import deal, derive_seed, histogram, permutation
from axo_core.packing.epoch import Epoch, Settings, split_bins
from axo_core.packing.forest import Forest
from axo_core.packing.plan import running_total
from axo_core.packing.planner import make_plan

_PRICE_OF_A_BIN = 1 / 16  # of its capacity, in computed tokens
_LITTLE = 8  # shared tokens that are worth less than the freedom to pack two runs apart
_TRIALS, _TRIES = 3, 8
_STEPS_EVENED = 64


@dataclass
class Bins:
    """Bin i is `members[offsets[i]:offsets[i + 1]]`."""

    members: NDArray[Any]
    offsets: NDArray[Any]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, order: Integers) -> "Bins":
        widths = np.diff(self.offsets)[order]
        offsets = running_total(widths)
        return Bins(
            self.members[np.arange(offsets[-1]) + np.repeat(self.offsets[order] - offsets[:-1], widths)], offsets
        )

    def expanded(self, inner: "Bins") -> "Bins":
        """These bins hold numbers of `inner`'s bins. The result holds those bins' members."""
        taken = inner.take(self.members)
        return Bins(taken.members, taken.offsets[self.offsets])


@dataclass
class _Sets:
    """Sets in a depth-first order: each one's samples and cost, and what it shares with the one before it."""

    samples: Bins
    costs: Ints
    shared: Ints


class TreeBinMaker:
    """A draw has the same number of bins in every epoch, unless its order matters."""

    def __init__(self, lengths: Lengths, settings: Settings, forest: Forest) -> None:
        self.lengths, self.settings, self.forest = lengths, settings, forest
        self._varies = False  # whether the last packing's number of bins depended on its seed
        self._last: tuple[Indices, _Sets, tuple[Bins, bool]] | None = None

    def bins(self, draw: Indices | None, epoch: int) -> tuple[Indices, Indices]:
        settings, seed = self.settings, derive_seed(self.settings.seed, epoch)
        samples = np.arange(len(self.lengths), dtype=np.int32) if draw is None else draw
        if not len(samples):
            return samples, np.zeros(1, np.int32)
        if settings.sequential:
            sets = self._sets(self._in_sets(samples), by_tokens=False)
            made = Bins(np.arange(len(sets.costs)), self._cuts(sets, None)).expanded(sets.samples)
        elif settings.group_size:
            every = self._in_sets(samples)
            windows = np.flatnonzero(np.diff(every.offsets[:-1] // settings.group_size, prepend=-1, append=-1))
            parts = [self._plan(self._sets(every.take(np.arange(*each))), seed, 1)[0] for each in pairwise(windows)]
            widths = np.concatenate([np.diff(part.offsets) for part in parts])
            made = Bins(np.concatenate([part.members for part in parts]), running_total(widths))
        else:
            if self._last is None or not np.array_equal(self._last[0], samples):
                sets = self._sets(self._in_sets(samples))
                self._last = samples, sets, self._plan(sets, 0, _TRIALS)
            made = self._evened(self._dealt(*self._last[1:], seed), seed)
        return made.members.astype(np.int32), made.offsets.astype(np.int32)

    def epoch(self, indices: Indices, offsets: Indices, steps: int) -> "TreeEpoch":
        return TreeEpoch(self, indices, offsets, steps)

    def _in_sets(self, samples: Indices) -> Bins:
        """In the order in which the sets first appear."""
        if self.forest.sets is None:
            return Bins(samples, np.arange(len(samples) + 1))
        _, firsts, owners = np.unique(self.forest.sets[samples], return_index=True, return_inverse=True)
        order = np.lexsort((self.forest.ranks[samples], firsts[owners]))
        return Bins(samples[order], running_total(np.bincount(owners)[np.argsort(firsts)]))

    def _sets(self, sets: Bins, by_tokens: bool = True) -> _Sets:
        """A set's first sample stands for it in the tree, so it may share more than is counted, and never less."""
        if by_tokens:
            sets = sets.take(np.argsort(self.forest.ranks[sets.members[sets.offsets[:-1]]], kind="stable"))
        return _Sets(sets, self._costs(sets), self.forest.shared(sets.members[sets.offsets[:-1]]))

    def _costs(self, bins: Bins, power: int = 1) -> Ints:
        return self.forest.costs(self.lengths, bins.members, bins.offsets, power)

    def _plan(self, sets: _Sets, seed: int, trials: int) -> tuple[Bins, bool]:
        """A packing, and whether its runs are the short ones. Of several with long runs it is the largest."""
        short = self._packed(sets, True, seed)
        if self._varies:
            short = max([short, *(self._packed(sets, True, seed + trial) for trial in range(1, trials))], key=len)
        if not self.forest.shares:
            return short, True
        long = max((self._packed(sets, False, derive_seed(seed, trial)) for trial in range(trials)), key=len)
        price = self.settings.batch_max_len * _PRICE_OF_A_BIN
        of_short, of_long = (self._costs(bins).sum() + price * len(bins) for bins in (short, long))
        return (short, True) if of_short <= of_long else (long, False)

    def _dealt(self, sets: _Sets, plan: tuple[Bins, bool], seed: int) -> Bins:
        planned, is_short = plan
        deals = (self._packed(sets, is_short, derive_seed(seed, attempt)) for attempt in range(_TRIES))
        dealt = next((each for each in deals if len(each) <= len(planned)), planned)
        edges = self.edges(dealt.members, dealt.offsets)
        return Bins(dealt.members, edges[split_bins(np.searchsorted(edges, dealt.offsets), len(planned), 1)])

    def _packed(self, sets: _Sets, is_short: bool, seed: int) -> Bins:
        settings, capacity = self.settings, self.settings.batch_max_len
        root = int(sets.shared[1:].min(initial=capacity - 1)) if len(sets.costs) > 1 else 0
        if not is_short:
            order, shared = np.empty((2, len(sets.costs)), np.int64)
            _shuffle_subtrees(sets.shared, permutation(len(order), seed), order, shared)
            sets = _Sets(sets.samples.take(order), sets.costs[order], shared)
        cuts = self._cuts(sets, -root - _LITTLE if is_short else int(capacity * _PRICE_OF_A_BIN))
        runs = Bins(np.arange(len(sets.costs)), cuts).expanded(sets.samples)
        costs = np.add.reduceat(sets.costs - sets.shared, cuts[:-1]) + sets.shared[cuts[:-1]]
        sizes, counts = (costs - root).clip(1, capacity - root).astype(np.uint32), np.diff(runs.offsets)
        if settings.bin_size:  # the packer counts runs, so a run takes at least its samples' share of a bin
            share = -(-counts * (capacity - root) // settings.bin_size)
            sizes = sizes if counts.max() == 1 else np.maximum(sizes, share.clip(max=capacity - root)).astype(np.uint32)
        # Large runs that all differ in size would meet the same others in every epoch, so their sizes are blurred.
        self._varies = self.forest.shares and counts.sum() > 2 * len(sizes) < 4 * len(np.unique(sizes))
        if self._varies:
            blur = sizes.astype(np.int64) * permutation(len(sizes), seed) // (32 * len(sizes))
            sizes = (sizes + blur).clip(max=capacity - root).astype(np.uint32)
        problem = histogram(sizes, capacity - root, settings.bin_size)
        plan = make_plan(
            problem, settings.effort if is_short and not (settings.group_size or self._varies) else "fast"
        )[0]
        return Bins(*deal(sizes, problem, plan, seed)).expanded(runs)

    def _cuts(self, sets: _Sets, price: int | None) -> Ints:
        """Each cut costs the prefix that it separates, and `price`. With None, each run is as long as it can be."""
        totals, count = running_total(sets.costs - sets.shared), len(sets.costs)
        limits = self.settings.batch_max_len, self.settings.bin_size or len(sets.samples.members)
        prices = np.zeros(count, np.int64) if price is None else sets.shared + price
        cuts = np.empty(count + 1, np.int64)
        return cuts[: _cheapest_cuts(totals, sets.shared, sets.samples.offsets, *limits, prices, price is None, cuts)]

    def _evened(self, bins: Bins, seed: int) -> Bins:
        """Ranks cannot trade samples without losing what those share, so a step gets bins of similar work."""
        width = self.settings.batch_size * self.settings.num_replicas
        order, steps = permutation(len(bins), derive_seed(seed, "bins")), len(bins) // width
        if width > 1 and steps:
            work, whole = self._costs(bins, power=2), order[: steps * width]
            by_work = whole[np.lexsort((work[whole], np.arange(len(whole)) // (width * _STEPS_EVENED)))]
            whole[:] = by_work.reshape(steps, width)[permutation(steps, derive_seed(seed, "steps"))].flatten()
        return bins.take(order)

    def edges(self, samples: Integers, offsets: NDArray[Any]) -> Ints:
        """The places at which bins may be split: between sets."""
        if self.forest.sets is None:
            return np.arange(len(samples) + 1)
        return np.union1d(np.flatnonzero(np.diff(self.forest.sets[samples])) + 1, offsets).astype(np.int64)


class TreeEpoch(Epoch):
    """Its bins stay whole on their ranks, and cost what they compute."""

    def __init__(self, maker: TreeBinMaker, indices: Indices, offsets: Indices, steps: int) -> None:
        edges = maker.edges(indices, offsets)
        super().__init__(maker.lengths, maker.settings, edges[:-1], np.searchsorted(edges, offsets), steps)  # type: ignore[arg-type]
        self.offsets = edges[self.offsets].astype(np.int32)
        self.indices, self.forest = indices[: self.offsets[-1]], maker.forest

    def _traded(
        self, samples: Indices, offsets: Ints, owners: Ints, edges: Indices, ranks: range
    ) -> list[list[Indices]]:
        """The heaviest bin first, each to the least loaded rank that has room."""
        work, room = self.forest.costs(self.lengths, samples, offsets, power=2), np.diff(owners)
        loads = np.zeros(len(room))
        held: list[list[Indices]] = [[] for _ in room]
        for number in np.argsort(-work, kind="stable"):
            rank = int(loads.argmin())
            held[rank].append(np.arange(offsets[number], offsets[number + 1], dtype=np.int32))
            loads[rank] += work[number] if len(held[rank]) < room[rank] else np.inf
        return [held[rank] for rank in ranks]

    def _tokens(self) -> int:
        return int(
            self.forest.costs(self.lengths, self.indices, self.offsets).clip(max=self.settings.batch_max_len).sum()
        )


@compiled
def _cheapest_cuts(
    totals: Ints, shared: Ints, samples: Ints, capacity: int, most: int, prices: Ints, in_order: bool, cuts: Ints
) -> int:
    """A sliding minimum over the starts from which a run still fits. A set that fits nowhere is a run of its own."""
    count = len(shared)
    best, starts, queue = np.empty(count + 1, np.int64), np.empty(count + 1, np.int64), np.empty(count, np.int64)
    best[0], head, tail = prices[0], 0, 0
    for end in range(1, count + 1):
        while tail > head and (best[queue[tail - 1]] > best[end - 1] or (in_order and tail > head + 1)):
            tail -= 1
        queue[tail] = end - 1
        tail += 1
        while head < tail - 1 and (
            totals[end] - totals[queue[head]] + shared[queue[head]] > capacity
            or samples[end] - samples[queue[head]] > most
        ):
            head += 1
        starts[end] = queue[head]
        best[end] = best[queue[head]] + prices[min(end, count - 1)]
    found, end = 1, count
    while end:
        found, end = found + 1, starts[end]
    end = count
    for number in range(found - 1, -1, -1):
        cuts[number], end = end, starts[max(end, 1)]
    return found


@compiled
def _shuffle_subtrees(common: Ints, luck: Indices, order: Ints, shared: Ints) -> None:
    """Another depth-first order: each node's children are shuffled, by the numbers in `luck`."""
    stack = np.empty((len(common), 3), np.int64)  # a subtree's start and end, and what it shares with the one before it
    stack[0, 0], stack[0, 1], stack[0, 2] = 0, len(common), 0
    depth, done, drawn = 1, 0, 0
    while depth:
        depth -= 1
        start, end, before = stack[depth, 0], stack[depth, 1], stack[depth, 2]
        if end - start == 1:
            order[done], shared[done] = start, before
            done += 1
            continue
        least, base = common[start + 1], depth
        for place in range(start + 2, end):
            least = min(least, common[place])
        for place in range(start + 1, end + 1):
            if place == end or common[place] == least:
                other = base + luck[drawn % len(luck)] % (depth - base + 1)
                stack[depth, 0], stack[depth, 1], stack[depth, 2] = stack[other, 0], stack[other, 1], least
                stack[other, 0], stack[other, 1] = start, place
                depth, start, drawn = depth + 1, place, drawn + 1
        stack[depth - 1, 2] = before
