"""Keeps the draws of a random collator or dataset exact under accelerate's loader.

That loader reads one batch ahead, so the first batch after a checkpoint was made before it, from earlier states.
"""

from collections.abc import Callable, Mapping
from typing import Self

import torch
from accelerate.data_loader import DataLoaderShard
from torch.utils.data import IterableDataset

from axo_core.checkpoint.generators import Generator, States, host_states, restore_host_states


class ReadAhead:
    """Stands in for a loader's collator. `before_last_batch` is None if making that batch drew nothing."""

    def __init__(self, collator: Callable[[object], object], generators: Mapping[str, Generator]) -> None:
        self.collator, self._generators = collator, generators
        self.before_last_batch: States | None = None
        self._noted: States | None = None
        self._after_replay: States | None = None

    @classmethod
    def install(cls, loader: object, generators: Mapping[str, Generator]) -> Self | None:
        """Put one in `loader`, if that reads ahead in this process."""
        if not isinstance(loader, DataLoaderShard) or loader.num_workers or isinstance(loader.dataset, IterableDataset):
            return None
        collator = loader.collate_fn.collator if isinstance(loader.collate_fn, cls) else loader.collate_fn
        loader.base_dataloader.collate_fn = watcher = cls(collator, generators)
        return watcher

    def note(self) -> None:
        """Call this just before batches are fetched."""
        self._noted = host_states(self._generators)

    def replay(self, loader: object, before: States) -> bool:
        """Have `loader` make its first batch from `before`, and then go on from the states as they are now."""
        if not isinstance(loader, DataLoaderShard) or loader.collate_fn is not self:
            return False
        loader.base_dataloader.generator = torch.Generator()  # so that starting it draws nothing
        self._after_replay = host_states(self._generators)
        restore_host_states(self._generators, before)
        return True

    def __call__(self, rows: object) -> object:
        batch = self.collator(rows)
        if self._after_replay is not None:
            restore_host_states(self._generators, self._after_replay)
            self._after_replay = None
        before = self._noted
        self.note()
        self.before_last_batch = None if before == self._noted else before
        return batch
