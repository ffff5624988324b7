"""The loader for samplers that already know their rank."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader


class EpochLoader(DataLoader[Any]):
    """Passes the epoch on to its sampler, which a plain DataLoader does not.

    It has its own generator, so that starting a pass draws nothing from the one that dropout uses, and so that the
    workers' seeds depend on the epoch alone.
    """

    def __init__(self, dataset: Any, *, seed: int = 0, **options: Any) -> None:
        super().__init__(dataset, **{"generator": torch.Generator(), **options})
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for sampler in (self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)
                return

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        self.generator.manual_seed(self.seed + self.epoch)
        return super().__iter__()
