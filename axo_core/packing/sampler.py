"""The batch sampler: which epoch it is, what was drawn for it, and how far it has got."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from axo_core.packing import state as stored
from axo_core.packing.checks import MAX_CAPACITY, checked_effort, checked_indices, checked_lengths, whole_number
from axo_core.packing.compiled import Indices, Integers, Ints, Lengths
from axo_core.packing.deal import derive_seed, permutation
from axo_core.packing.epoch import Batch, BinMaker, Epoch, Settings
from axo_core.packing.forest import Forest
from axo_core.packing.trees import TreeBinMaker

MAX_REPLICAS = 2**20


class NoBatchError(ValueError):
    """`drop_last` would drop every sample."""


class MultipackBatchSampler:
    """Yields one rank's batches: each a list of bins, and each bin a list of sample indices.

    Every rank derives the same epoch from the arguments alone, so nothing is communicated.

    Args:
        sampler: any iterable of indices, the same on every rank. It says which samples an epoch holds and, with
            `sequential` or `group_size`, in what order. None is every sample, shuffled by `seed`.
        lengths: the tokens of every sample of the dataset.
        batch_max_len: the most tokens in a bin.
        batch_size: the bins in a batch.
        bin_size: the most samples in a bin.
        group_size: pack within consecutive windows of this many samples.
        sequential: keep the order, and start a new bin when the next sample does not fit.
        drop_last: leave out a last step that lacks bins.
        effort: "tight" or "fast", as in `pack`.
        packing_efficiency_estimate: has no effect, because counts are exact.
        sequences: each sample's token ids, as lists or an Arrow column. A bin then costs its distinct prefixes.
            `lengths` may be left out; what a length has beyond its sequence is shared with nothing.
        together: one id a sample. Equal ids share a bin, whatever its limits.
    """

    _epoch: int
    _excluded: Indices | None  # sorted
    _dealt: Epoch | None
    _skip: int  # where the next pass starts
    _position: int  # the batches of this epoch that were yielded or skipped

    def __init__(
        self,
        sampler: Iterable[int] | None = None,
        *,
        lengths: Any = None,
        batch_max_len: int,
        batch_size: int = 1,
        bin_size: int | None = None,
        group_size: int | None = None,
        sequential: bool = False,
        drop_last: bool = False,
        effort: str = "tight",
        seed: int = 0,
        num_replicas: int = 1,
        rank: int = 0,
        packing_efficiency_estimate: float | None = None,
        sequences: Any = None,
        together: object = None,
    ) -> None:
        self._settings = settings = Settings(
            batch_max_len=whole_number("batch_max_len", batch_max_len, most=MAX_CAPACITY),
            batch_size=whole_number("batch_size", batch_size),
            bin_size=None if bin_size is None else whole_number("bin_size", bin_size),
            group_size=None if group_size is None else whole_number("group_size", group_size),
            sequential=bool(sequential),
            drop_last=bool(drop_last),
            effort=checked_effort(effort),
            seed=whole_number("seed", seed, least=None),
            num_replicas=whole_number("num_replicas", num_replicas, most=MAX_REPLICAS),
        )
        self.rank = whole_number(f"rank (of num_replicas={num_replicas})", rank, 0, settings.num_replicas - 1)
        self._lengths, self._forest = _measured(lengths, sequences, together, settings.batch_max_len)
        self.sampler: Any = sampler
        if isinstance(sampler, Iterator):  # it can be read only once
            self.sampler = checked_indices(sampler, len(self._lengths), "sampler")
        self._maker: BinMaker | TreeBinMaker = BinMaker(self._lengths, settings)
        if self._forest is not None:
            self._maker = TreeBinMaker(self._lengths, settings, self._forest)
        self._epoch_is_set = False
        self._held_steps = 0
        self._draws: dict[int, Indices | None] = {}  # by epoch; None is every sample in order
        self._draws_are_held = False
        self._start_epoch(0)

    batch_max_len = property(lambda self: self._settings.batch_max_len)
    batch_size = property(lambda self: self._settings.batch_size)
    bin_size = property(lambda self: self._settings.bin_size)
    group_size = property(lambda self: self._settings.group_size)
    sequential = property(lambda self: self._settings.sequential)
    drop_last = property(lambda self: self._settings.drop_last)
    effort = property(lambda self: self._settings.effort)
    seed = property(lambda self: self._settings.seed)
    num_replicas = property(lambda self: self._settings.num_replicas)
    epoch = property(lambda self: self._epoch)

    @property
    def lengths(self) -> Ints:
        """A copy of every sample's length."""
        return self._lengths.astype(np.int64)

    def __len__(self) -> int:
        return self._current().steps

    def __iter__(self) -> Iterator[Batch]:
        # A generator, so that an iterator which is made and never read (DataLoader makes one) spends no skip.
        if not self._epoch_is_set and not self._skip and self._position and self._position == len(self):
            self._start_epoch(self._epoch + 1)  # the last pass took every batch, and did not ask for another
        epoch = self._current()
        self._position, self._skip = self._skip, 0
        for position, batch in enumerate(epoch.rank_batches(self.rank, self._position), self._position + 1):
            if self._dealt is epoch:
                self._position = position
            yield batch
        if not self._epoch_is_set and self._dealt is epoch:
            self._start_epoch(self._epoch + 1)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch. Naming the current one again keeps a loaded position, a skip or an exclusion."""
        epoch = whole_number("epoch", epoch, least=0)
        self._epoch_is_set = True
        if epoch != self._epoch:
            self._start_epoch(epoch)
        self._position = self._skip

    def generate_batches(self, set_stats: bool = False) -> list[Batch]:
        """This rank's batches of the whole epoch. It moves no position; `set_stats` has no effect."""
        return list(self._current().rank_batches(self.rank, 0))

    def efficiency(self) -> float:
        """The epoch's computed tokens over the capacity of its bins, on all ranks."""
        return self._current().efficiency()

    def samples_in(self, batches: int) -> Ints:
        """The indices in the epoch's first `batches` batches, on all ranks."""
        epoch = self._current()
        steps = min(whole_number("batches", batches, least=0), epoch.steps)
        return epoch.indices[: epoch.offsets[epoch.first_bin(steps)]].astype(np.int64)

    def skip(self, batches: int) -> None:
        """Start the next pass after this many batches. `len()` stays the whole epoch's."""
        self._skip = self._position = min(whole_number("batches", batches, least=0), len(self))

    def exclude(self, done: Iterable[int]) -> None:
        """Plan this epoch anew from its draw less these indices, each taken out as often as it is listed."""
        excluded = checked_indices(done, len(self._lengths), "done")
        self._start_epoch(self._epoch)
        self._excluded = np.sort(excluded) if len(excluded) else None

    def hold_length(self, epochs: int) -> None:
        """Make each of the first `epochs` epochs as long as the longest of them, by splitting bins.

        A `sampler` is read for all those epochs now. If its draws differ, they are kept for when their epochs come.
        """
        epochs = whole_number("epochs", epochs)
        if not self._settings.ordered and (self.sampler is None or self._draw_is_fixed()):
            return
        steps, alike, last = 0, True, None
        for epoch in range(epochs):
            draw = self._draw(epoch)
            if epoch and (draw is last or (draw is not None and last is not None and np.array_equal(draw, last))):
                if self.sampler is not None:
                    self._draws[epoch] = last
                continue
            alike, last = epoch == 0, draw
            steps = max(steps, self._settings.steps_for(len(self._maker.bins(draw, epoch)[1]) - 1))
        self._held_steps, self._draws_are_held, self._dealt = steps, not alike, None

    def fingerprint(self) -> str:
        """Equal for samplers that deal the same batches in the same epoch, whatever their rank."""
        draw = self._remaining()
        parts: list[Integers | str | None] = [
            repr(self._settings),
            str(len(self)),
            self._lengths_digest,
            self._excluded,
        ]
        if self._settings.ordered or isinstance(self._maker, TreeBinMaker):
            return stored.digest(*parts, self._current().digest)
        plan = self._maker.plan(draw)[1]
        return stored.digest(*parts, draw, plan.repeats, plan.starts, plan.slots)

    def state_dict(self, batches: int | None = None) -> dict[str, Any]:
        """The epoch and the position in it, the same on every rank.

        Args:
            batches: how many of the epoch's batches were trained on. By default it is how many were yielded, which
                is too many behind a DataLoader with workers, because that reads ahead.
        """
        repeatable = self.sampler is None or self._draw_is_fixed()
        return {
            "version": stored.VERSION,
            "epoch": self._epoch,
            "batches": self._position if batches is None else whole_number("batches", batches, 0, len(self)),
            "epoch_is_set": self._epoch_is_set,
            "held_steps": self._held_steps,
            "settings": asdict(self._settings),
            "lengths": self._lengths_digest,
            "draw": None if repeatable else stored.encode_indices(self._draw(self._epoch)),
            "excluded": stored.encode_indices(self._excluded),
            "bins": self._current().digest,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next pass yield what was left of the saved epoch. A state that is refused changes nothing."""
        stored.check_state(state, asdict(self._settings), self._lengths_digest)
        loaded = copy(self)
        loaded._start_epoch(whole_number("the state's epoch", state["epoch"], least=0))
        loaded._epoch_is_set = bool(state["epoch_is_set"])
        loaded._held_steps = whole_number("the state's held_steps", state["held_steps"], least=0)
        loaded._excluded = stored.decode_indices(state["excluded"], len(self._lengths))
        if state["draw"] is not None and self.sampler is not None:
            loaded._draws[loaded._epoch] = stored.decode_indices(state["draw"], len(self._lengths))
        batches = whole_number("the state's batches", state["batches"], least=0)
        if batches and loaded._current().digest != state["bins"]:
            raise ValueError(
                f"Epoch {loaded._epoch} no longer has the bins that the sampler state was saved in: `sampler` gives "
                "other indices, or another release packed them. Restore that, or start an epoch with set_epoch()."
            )
        loaded.skip(batches)
        vars(self).update(vars(loaded))

    def _start_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._draws = {number: draw for number, draw in self._draws.items() if self._draws_are_held or number == epoch}
        self._excluded = self._dealt = None
        self._skip = self._position = 0

    def _draw_is_fixed(self) -> bool:
        return isinstance(self.sampler, Sequence | np.ndarray) and not hasattr(self.sampler, "set_epoch")

    def _draw(self, epoch: int) -> Indices | None:
        samples = len(self._lengths)
        if self.sampler is None:
            ordered = self._settings.ordered
            return permutation(samples, derive_seed(self._settings.seed, epoch, "order")) if ordered else None
        if epoch not in self._draws:
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)
            draw = checked_indices(self.sampler, samples, "sampler")
            if not self._settings.ordered:
                draw.sort()  # so ranks agree even if each shuffles in its own way
            self._draws[epoch] = None if len(draw) == samples and np.all(draw[1:] > draw[:-1]) else draw
        return self._draws[epoch]

    def _remaining(self) -> Indices | None:
        draw = self._draw(self._epoch)
        if self._excluded is None:
            return draw
        return without(np.arange(len(self._lengths), dtype=np.int32) if draw is None else draw, self._excluded)

    def _current(self) -> Epoch:
        if self._dealt is None:
            indices, offsets = self._maker.bins(self._remaining(), self._epoch)
            bins = len(offsets) - 1
            steps = self._settings.steps_for(bins)
            if self._excluded is None:
                steps = max(steps, self._held_steps)
                if bins and not steps:
                    raise NoBatchError(
                        f"drop_last leaves no batch: the samples fill {bins:,} bin(s), and one step takes batch_size="
                        f"{self.batch_size} on each of {self.num_replicas} rank(s). Turn drop_last off, or lower "
                        "the batch size or the tokens in a bin."
                    )
            self._dealt = self._maker.epoch(indices, offsets, steps)
        return self._dealt

    @cached_property
    def _lengths_digest(self) -> str:
        return stored.digest(self._lengths, *([self._forest.digest] if self._forest else []))


def _measured(lengths: object, sequences: Any, together: object, capacity: int) -> tuple[Lengths, Forest | None]:
    if lengths is None and sequences is None:
        raise ValueError("MultipackBatchSampler needs lengths, or sequences.")
    given = None if lengths is None else checked_lengths(lengths, capacity, "batch_max_len")
    if given is not None and sequences is None and together is None:
        return given, None
    is_made = isinstance(sequences, Forest)
    forest = sequences if is_made else Forest(sequences, together, None if given is None else len(given))
    given = checked_lengths(forest.sizes, capacity, "batch_max_len") if given is None else given
    short = np.flatnonzero(given < forest.sizes)
    if len(short):
        raise ValueError(
            f"sample {short[0]} has length {given[short[0]]:,}, but {forest.sizes[short[0]]:,} tokens in sequences."
        )
    return given, forest


def without(draw: NDArray[Any], excluded: Integers) -> NDArray[Any]:
    """`draw` in its order, less the first k occurrences of an index that the sorted `excluded` lists k times."""
    order = np.argsort(draw, kind="stable")
    ascending = draw[order]
    occurrence = np.arange(len(draw)) - np.searchsorted(ascending, ascending)
    times = np.searchsorted(excluded, ascending, "right") - np.searchsorted(excluded, ascending)
    return draw[np.sort(order[occurrence >= times])]
