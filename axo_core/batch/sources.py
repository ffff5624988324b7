"""Where a run's batches come from: a dataset in padded or packed batches, a stream, or a source of one's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, final

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from axo_core.batch import samplers
from axo_core.batch.batch import Batch
from axo_core.batch.dataset import Bin, PackedDataset, Rows, is_stream
from axo_core.batch.seeding import OwnGenerators, mixed_seed
from axo_core.batch.stream import PackedStream, StreamLoader, StreamSettings
from axo_core.batch.wrappers import Collator, WithCapacity
from axo_core.data.length_limit import NO_LIMIT
from axo_core.overrides import carrying
from axo_core.packing import MultipackBatchSampler
from axo_core.parallel.ranks import Ranks

_STOCK_SAMPLERS = (RandomSampler, SequentialSampler, LengthGroupedSampler)
_STATE_FILE = "batch_source.pt"
_SEEDS_A_RANK = 1_000_003  # one for each epoch
_reading_together = ContextVar("reading_together", default=False)
# All ranks read their loaders inside this. Elsewhere one may look at a stream alone, and must not wait for the others.
reading_together = partial(carrying, _reading_together, True)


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


@dataclass(frozen=True)
class LoaderPlan:
    """What the trainer asks of a source.

    Attributes:
        collate: makes a micro-batch of a list of bins, each a list of rows. For a padded source, of a list of rows.
        micro_batches: how many make one step on each replica.
        options: further keywords for a `DataLoader`.
    """

    collate: Collator
    batch_size: int
    ranks: Ranks = field(default_factory=Ranks)
    seed: int = 0
    micro_batches: int = 1
    drop_last: bool = False
    options: Mapping[str, Any] = field(default_factory=dict)


class BatchSource(ABC):
    """The examples of each step, and their layout in micro-batches. One can be passed as `train_dataset`.

    A step's micro-batches are asked for only once the step before has ended, so they can be made from the current
    weights. The place in a dataset or a stream is kept by `DataPositionMixin`; any other source keeps its own.
    """

    @abstractmethod
    def loader(self, plan: LoaderPlan) -> Iterable[Batch]:
        """This replica's micro-batches. Every replica must get as many. A run on one's own source needs `max_steps`."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values that let it go on after the step that has just ended. Rank 0's are saved."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027 - a source need not have a state
        """Called on a resume, before the first batch is asked for."""

    # The two methods that a `Checkpointer` calls. A source overrides the two above.
    @final
    def save(self, folder: Path) -> None:
        torch.save(self.state_dict(), folder / _STATE_FILE)

    @final
    def restore(self, folder: Path) -> None:
        self.load_state_dict(torch.load(folder / _STATE_FILE, weights_only=True))


@dataclass
class SourceLoader:
    """The loader of a source that was passed as `train_dataset`."""

    source: BatchSource
    plan: LoaderPlan
    keeps_own_place = True

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.source.loader(self.plan))


@dataclass
class PackedSource(BatchSource):
    """A dataset in packed batches. `order` is for the whole job: indices, batches, or a sampler that packs.

    `changes` are made to the arguments of a packing sampler.
    """

    dataset: Rows
    order: samplers.Order
    changes: Mapping[str, int] = field(default_factory=dict)

    def loader(self, plan: LoaderPlan) -> BinLoader:
        ranks, collate = plan.ranks, plan.collate
        batches: samplers.Dealer
        if isinstance(self.order, MultipackBatchSampler):
            batches = samplers.for_replica(self.order, plan.seed, ranks, self.changes)
            collate = WithCapacity(collate, batches.batch_max_len * batches.batch_size, samplers.makes_trees(batches))
        else:
            order = samplers.SeededOrder(samplers.for_whole_job(self.order), plan.seed)
            batches = samplers.ShardedBatchSampler(order, plan.batch_size, plan.drop_last, ranks.dp_size, ranks.dp_rank)
        seed = plan.seed + _SEEDS_A_RANK * ranks.dp_rank
        return BinLoader(self.dataset, collate, seed=seed, batch_sampler=batches, **plan.options)


@dataclass
class PaddedSource(BatchSource):
    """The stock Trainer's loader, but for samplers that it would seed or shard wrongly. `prepare` is accelerate's."""

    dataset: Rows
    order: samplers.Order | None
    prepare: Callable[[DataLoader[Batch]], DataLoader[Batch]]
    is_eval: bool = False

    def loader(self, plan: LoaderPlan) -> DataLoader[Batch]:
        dataset: Any = self.dataset
        order: Any = self.order
        options = {**plan.options, "collate_fn": plan.collate, "batch_size": plan.batch_size}
        if is_stream(dataset):
            return self.prepare(DataLoader(dataset, **options))
        rebalances = isinstance(order, BatchRebalanceSampler)
        is_sharded = rebalances or samplers.is_sharded(order)
        is_custom = order is not None and not is_sharded and type(order) not in _STOCK_SAMPLERS
        if is_custom:
            order = samplers.SeededOrder(order, plan.seed)
        if rebalances or ((is_custom or is_sharded) and samplers.yields_batches(order)):
            options.update(batch_sampler=order, batch_size=1)
        elif is_custom and self.is_eval:  # accelerate finds the repeats in its last step from the dataset's length
            dataset = Subset(dataset, [int(index) for index in order])
            options.update(drop_last=plan.drop_last)
        else:
            options.update(sampler=order, drop_last=plan.drop_last)
        loader: DataLoader[Batch]
        if is_sharded:  # accelerate would shard it a second time
            loader = EpochLoader(dataset, seed=plan.seed + _SEEDS_A_RANK * plan.ranks.rank, **options)
        else:
            loader = self.prepare(DataLoader(dataset, **options))
        if plan.drop_last and len(loader) == 0:
            raise ValueError(
                f"dataloader_drop_last leaves no batch: the {len(dataset):,} samples do not fill one step. "
                "Turn it off, or lower the batch size."
            )
        return loader


@dataclass
class StreamSource(BatchSource):
    """Rows that are packed as they are read. With `counts`, rows that can be indexed are read once for their length."""

    rows: Rows
    settings: StreamSettings
    counts: bool = False

    def loader(self, plan: LoaderPlan) -> Iterable[Batch]:
        of_workers = {name: plan.options.get(name) for name in ("prefetch_factor", "multiprocessing_context")}
        stream = PackedStream(self.rows, self.settings, partial(_compare_streams, plan.ranks), **of_workers)
        ends = isinstance(self.rows, Sized) and not isinstance(self.rows, IterableDataset)
        capacity = self.settings.capacity * self.settings.bins
        return StreamLoader(
            stream,
            length=stream.count() if self.counts and ends else None,
            collate_fn=plan.collate if capacity == NO_LIMIT else WithCapacity(plan.collate, capacity),
            pin_memory=plan.options.get("pin_memory", False),
            generator=torch.Generator(),
        )


def _compare_streams(ranks: Ranks, checksum: int) -> None:
    if _reading_together.get() and len(set(ranks.gather([checksum]))) > 1:
        raise ValueError(
            "The stream gives other rows on one rank than on another. The trainer splits it, so pass every rank "
            "the same one: give its shuffle a seed, and leave out split_dataset_by_node or any split by rank."
        )
