"""For each kind of loader, how its position is read off and how it is taken there again."""

import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from torch.utils.data import BatchSampler
from transformers.trainer_utils import has_length

from axo_core.checkpoint.position import Position
from axo_core.checkpoint.records import Record
from axo_core.data.example import Ints
from axo_core.packing import MultipackBatchSampler
from axo_core.packing.sampler import without


class RecordedOrder:
    """Stands in for the sampler of the stock Trainer's loader, and remembers what it drew for the epoch.

    The draw goes into the checkpoint whole, because a sampler that uses the global generator, as `group_by_length`
    does, could not draw it again.
    """

    def __init__(self, loader: DataLoaderShard, batches: BatchSampler) -> None:
        self._loader, self._batches = loader, batches
        self.sampler: Any = batches.sampler
        self.draw: Ints | None = None
        self._left: Ints | None = None
        self._epoch = -1

    @classmethod
    def install(cls, loader: object) -> Self | None:
        """Put one in `loader`, if that is a prepared loader of plain batches."""
        if not isinstance(loader, DataLoaderShard) or loader.use_stateful_dataloader:
            return None
        batches = loader.batch_sampler
        if isinstance(batches, BatchSamplerShard):
            batches = batches.batch_sampler
        if type(batches) is not BatchSampler or not isinstance(batches.sampler, Sized):
            return None
        if isinstance(batches.sampler, cls):  # a loader that a subclass keeps from one `train()` to the next
            batches.sampler = batches.sampler.sampler
        batches.sampler = order = cls(loader, batches)
        return order

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("sampler"), name)

    def __len__(self) -> int:
        return len(self.sampler if self._left is None else self._left)

    def __iter__(self) -> Iterator[int]:
        yield from map(int, self._order())

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self.draw, self._left = epoch, None, None
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)

    def exclude(self, done: Iterable[int]) -> None:
        self._left = None
        self._left = without(self._order(), np.sort(np.fromiter(done, np.int64)))

    def samples_in(self, batches: int) -> Ints:
        return self._order()[: batches * self._loader.total_batch_size]

    def fingerprint(self) -> str:
        return f"{len(self._loader)} batches of {self._batches.batch_size}, {self._loader.total_batch_size} in all"

    def _order(self) -> Ints:
        if self.draw is None:
            self.draw = np.fromiter(iter(self.sampler), np.int64)
        return self.draw if self._left is None else self._left


@dataclass
class Rest:
    """What a resume makes of the epoch: `length` batches (None if unknown), of which `done` are to be skipped."""

    done: int
    length: int | None
    planned_anew: bool = False


class Cursor:
    """For a loader of unknown make. It can be taken to a batch, but not to a sample."""

    def __init__(self, loader: Any, layout: str) -> None:
        self.loader, self.layout = loader, layout

    def length(self) -> int | None:
        return len(self.loader) if has_length(self.loader) else None

    def begin(self, epoch: int) -> None:
        """Called as each epoch begins, and before `seek`. The same epoch again changes nothing."""

    def mark(self, position: Position) -> None:
        """Complete a position whose epoch and batches are set."""
        position.layout = self.layout

    def seek(self, position: Position, accumulation: int) -> Rest:
        if position.layout != self.layout or position.batches % accumulation:
            raise ValueError(
                "The checkpoint was saved in mid-epoch with another loader, batch size, accumulation or number of "
                "ranks, and one of the two loaders cannot name its samples. Put the settings back, or set "
                "ignore_data_skip=True to start this epoch again."
            )
        return Rest(position.batches, self.length())

    def skip(self, batches: int) -> bool:
        """Make the next pass start after `batches`. False leaves that to the Trainer."""
        return False


class SamplerCursor(Cursor):
    """For a sampler that knows its samples."""

    def __init__(self, loader: object, layout: str, sampler: MultipackBatchSampler | RecordedOrder) -> None:
        super().__init__(loader, layout)
        self.sampler = sampler
        self._epoch, self._excluded = -1, np.empty(0, np.int64)

    def begin(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._excluded = epoch, np.empty(0, np.int64)
        self.sampler.set_epoch(epoch)

    def mark(self, position: Position) -> None:
        position.layout = self.sampler.fingerprint()
        position.samples = {"done": self._done_after(position.batches), "excluded": self._excluded}
        if isinstance(self.sampler, RecordedOrder) and self.sampler.draw is not None:
            position.samples["draw"] = self.sampler.draw

    def seek(self, position: Position, accumulation: int) -> Rest:
        samples = position.samples
        if "done" not in samples:
            return super().seek(position, accumulation)
        if isinstance(self.sampler, RecordedOrder):
            self.sampler.draw = samples.get("draw")
        if len(samples["excluded"]):
            self._exclude(samples["excluded"])
        if self.sampler.fingerprint() == position.layout and position.batches % accumulation == 0:
            # The fingerprint cannot see a later release deal the same plan differently, but the samples can.
            done = self._done_after(position.batches)
            if np.array_equal(np.sort(done), np.sort(samples["done"])):
                return Rest(position.batches, len(self.loader))
        self._exclude(samples["done"])
        return Rest(0, len(self.loader), planned_anew=True)

    def skip(self, batches: int) -> bool:
        if isinstance(self.sampler, RecordedOrder):  # accelerate skips such batches without loading them
            return False
        self.sampler.skip(batches)
        return True

    def _done_after(self, batches: int) -> Ints:
        return np.concatenate([self._excluded, self.sampler.samples_in(batches)])

    def _exclude(self, done: Ints) -> None:
        self._excluded = done
        self.sampler.exclude(done)


class StreamCursor(Cursor):
    """For a packed stream."""

    _state: Record | None = None
    _skipped = 0

    def begin(self, epoch: int) -> None:
        self.loader.dataset.set_epoch(epoch)
        self._skipped = 0

    def mark(self, position: Position) -> None:
        position.stream = self.loader.dataset.state_after(position.batches - self._skipped)

    def seek(self, position: Position, accumulation: int) -> Rest:
        if position.stream is None:
            return super().seek(position, accumulation)
        self._state = position.stream
        done = math.ceil(position.batches / accumulation) * accumulation  # The Trainer counts in whole steps.
        return Rest(done, None if self.length() is None else done + self.loader.dataset.count(self._state))

    def skip(self, batches: int) -> bool:
        if self._state is None:
            return False
        self.loader.dataset.seek(self._state)
        self._state, self._skipped = None, batches
        return True


def cursor_for(loader: object, layout: str) -> Cursor:
    """`layout` names what, besides the loader, decides the batches."""
    if hasattr(getattr(loader, "dataset", None), "state_after"):
        return StreamCursor(loader, layout)
    sampler: Any = getattr(loader, "batch_sampler", None)
    if not hasattr(sampler, "samples_in"):
        sampler = RecordedOrder.install(loader)
    return Cursor(loader, layout) if sampler is None else SamplerCursor(loader, layout, sampler)
