"""Loaders for samplers that already know their rank."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader

from axo_core.batch.batch import Batch
from axo_core.batch.dataset import Bin, PackedDataset, Rows
from axo_core.batch.seeding import OwnGenerators, mixed_seed
from axo_core.batch.wrappers import Collator


class EpochLoader(DataLoader[Any]):
    """Passes the epoch on to its sampler, which a plain DataLoader does not.

    It has its own generator, so that starting a pass draws nothing from the one that dropout uses, and so that the
    workers' seeds depend on the epoch alone.
    """

    def __init__(self, dataset: Rows, *, seed: int = 0, **options: Any) -> None:
        super().__init__(dataset, **{"generator": torch.Generator(), **options})
        self.seed, self.epoch = seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        for sampler in (self.batch_sampler, getattr(self.batch_sampler, "sampler", None)):
            if set_epoch := getattr(sampler, "set_epoch", None):
                set_epoch(epoch)
                return

    def __iter__(self) -> Iterator[Batch]:  # type: ignore[override]
        self.generator.manual_seed(self.seed + self.epoch)
        return super().__iter__()


class BinLoader(EpochLoader):
    """Loads batches of bins, each under global generators that are seeded by the epoch and the batch's samples.

    What a dataset or collator draws is then the same in any worker, after a resume, and on ranks that share a row.
    """

    dataset: "_SeededBins"

    def __init__(self, dataset: Rows, collator: Collator, *, seed: int, **options: Any) -> None:
        bins = _SeededBins(dataset, seed)
        if options.get("persistent_workers"):  # they keep their copy of the dataset from one epoch to the next
            bins.epoch.share_memory_()
        super().__init__(bins, seed=seed, collate_fn=_SeededCollator(collator), **options)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        self.dataset.epoch.fill_(epoch)


class _Fetched(list[Bin]):
    """A batch's bins, with the generators that loaded them, for the collator to go on with."""

    generators: OwnGenerators


class _SeededBins(PackedDataset):
    def __init__(self, dataset: Rows, seed: int) -> None:
        super().__init__(dataset)
        self.seed, self.epoch = seed, torch.tensor(0, device="cpu")

    def __getitems__(self, batch: Sequence[Sequence[int]]) -> _Fetched:
        bins = _Fetched()
        bins.generators = OwnGenerators(mixed_seed(self.seed, int(self.epoch), *chain.from_iterable(batch)))
        with bins.generators:
            bins.extend(self[indices] for indices in batch)
        return bins


class _SeededCollator:
    def __init__(self, collator: Collator) -> None:
        self.collator = collator

    def __call__(self, bins: Sequence[Bin]) -> Batch:
        if not isinstance(bins, _Fetched):  # a subclass may borrow the loader's `collate_fn`
            return self.collator(bins)
        with bins.generators:
            return self.collator(bins)
