"""Gives the stock Trainer's loader the sampler methods that an exact resume needs."""

from collections.abc import Iterable, Iterator, Sized
from typing import Any, Self

import numpy as np
from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
from torch.utils.data import BatchSampler

from axo_core.data.example import Ints
from axo_core.packing.sampler import without


class RecordedOrder:
    """Stands in for a loader's sampler, and remembers what it drew for the epoch.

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
