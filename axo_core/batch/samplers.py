"""Turns the order that a sampler hook gives for the whole job into one rank's batches."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sized
from copy import copy
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler, RandomSampler, SequentialSampler
from transformers import TrainingArguments

from axo_core.batch.seeding import OwnGenerators, data_seed
from axo_core.data.length_limit import USUAL_LENGTH
from axo_core.packing import MultipackBatchSampler
from axo_core.parallel.ranks import Ranks

Bins = list[list[int]]  # one batch's indices
Order = Iterable[Any]  # what a sampler hook returns: indices, batches of them, or batches of bins


class SeededOrder:
    """Draws a sampler from `seed` and the epoch alone, so that all ranks and a resumed run get the same order."""

    def __init__(self, sampler: Order, seed: int) -> None:
        self.sampler: Any = sampler
        self.seed, self.epoch = seed, 0
        self.batch_size = getattr(sampler, "batch_size", None)  # accelerate reads a batch sampler's

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        seed = self.seed + self.epoch
        for owner in (self.sampler, getattr(self.sampler, "sampler", self.sampler)):
            if isinstance(owner, RandomSampler) or isinstance(getattr(owner, "generator", None), torch.Generator):
                owner.generator = torch.Generator().manual_seed(seed)  # as accelerate does, to give the stock order
        with OwnGenerators(seed):
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(self.epoch)
            return iter(list(self.sampler))

    def __len__(self) -> int:
        return len(self.sampler) if hasattr(self.sampler, "__len__") else sum(1 for _ in self)


def is_full_shuffle(sampler: object, samples: int) -> bool:
    return type(sampler) is RandomSampler and not sampler.replacement and len(sampler) == samples


def is_sharded(sampler: object) -> bool:
    return any(getattr(part, "num_replicas", 1) > 1 for part in (sampler, getattr(sampler, "sampler", None)))


def yields_batches(sampler: Order) -> bool:
    """Whether a sampler yields lists of indices, or of bins, and not single indices."""
    if isinstance(sampler, RandomSampler | SequentialSampler | DistributedSampler):
        return False
    order = sampler if isinstance(sampler, SeededOrder) else SeededOrder(sampler, 0)
    return isinstance(next(iter(order), None), list | tuple)


def for_whole_job(sampler: Order) -> Order:
    """A DistributedSampler's order before it is dealt. Packing each rank's share would give them unequal epochs."""
    if isinstance(sampler, DistributedSampler):
        sampler = copy(sampler)
        sampler.num_replicas, sampler.rank = 1, 0
        sampler.num_samples = sampler.total_size = min(sampler.total_size, len(cast(Sized, sampler.dataset)))
    elif is_sharded(sampler):
        raise ValueError(
            f"{type(sampler).__name__} is already split over ranks. With packing, pairs or sequence parallelism, "
            "return the order for the whole job; the trainer splits it."
        )
    return sampler


def makes_trees(sampler: MultipackBatchSampler) -> bool:
    return sampler._forest is not None and sampler._forest.shares


def for_replica(
    sampler: MultipackBatchSampler, seed: int, ranks: Ranks, changes: Mapping[str, int]
) -> MultipackBatchSampler:
    """This replica's share of a packing sampler, which may be a subclass's, with `changes` to its arguments."""
    replicas, rank = ranks.dp_size, ranks.dp_rank
    if sampler.num_replicas > 1 and (sampler.num_replicas, sampler.rank) != (replicas, rank):
        raise ValueError(
            f"The sampler is for rank {sampler.rank} of {sampler.num_replicas}, but this process is data-parallel "
            f"replica {rank} of {replicas}. Leave num_replicas and rank out, and the trainer sets them."
        )
    share = copy(sampler)
    names = ("batch_max_len", "batch_size", "bin_size", "group_size", "sequential", "drop_last", "effort", "seed")
    settings: dict[str, Any] = {**{name: getattr(sampler, name) for name in names}, **changes}
    MultipackBatchSampler.__init__(
        share,
        None if sampler.sampler is None else SeededOrder(for_whole_job(sampler.sampler), seed),
        lengths=sampler.lengths,
        sequences=sampler._forest,
        num_replicas=replicas,
        rank=rank,
        **settings,
    )
    return share


class ShardedBatchSampler:
    """Deals an order to replicas without packing it. It keeps the promises and the methods of the packing sampler.

    A batch is one bin of `batch_size` samples, unless the order yields batches itself. No sample is repeated to even
    out the last step: a replica that is left without one gets an empty bin.
    """

    def __init__(self, order: SeededOrder, batch_size: int, drop_last: bool, num_replicas: int, rank: int) -> None:
        self.order, self.batch_size, self.drop_last = order, batch_size, drop_last
        self.num_replicas, self.rank = num_replicas, rank
        self.epoch = self._skip = self._held_steps = 0
        self._excluded: Counter[int] = Counter()
        self._dealt: list[Bins] | None = None

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self._start_epoch(epoch)

    def __len__(self) -> int:
        return len(self._batches()) // self.num_replicas

    def __iter__(self) -> Iterator[Bins]:
        skipped, self._skip = self._skip, 0
        yield from self._batches()[skipped * self.num_replicas + self.rank :: self.num_replicas]

    def samples_in(self, batches: int) -> NDArray[np.int64]:
        """The indices in the epoch's first `batches` batches, on all replicas."""
        done = self._batches()[: batches * self.num_replicas]
        return np.array([index for batch in done for group in batch for index in group], dtype=np.int64)

    def skip(self, batches: int) -> None:
        """Start the next pass after this many batches."""
        self._skip = batches

    def exclude(self, done: Iterable[int]) -> None:
        """Deal this epoch anew without these indices, each taken out as often as it is listed."""
        self._start_epoch(self.epoch)
        self._excluded = Counter(map(int, done))

    def hold_length(self, epochs: int) -> None:
        """Make each of the first `epochs` epochs as long as the longest of them."""
        if not isinstance(self.order.sampler, RandomSampler | SequentialSampler):
            self._held_steps = max(len(self._deal(epoch, Counter())) for epoch in range(epochs)) // self.num_replicas
            self._dealt = None

    def fingerprint(self) -> str:
        """Equal for samplers that deal the same batches in the same epoch, whatever their rank."""
        return hashlib.sha256(repr((self.num_replicas, self._batches())).encode()).hexdigest()

    def _start_epoch(self, epoch: int) -> None:
        self.epoch, self._skip, self._excluded, self._dealt = epoch, 0, Counter(), None

    def _batches(self) -> list[Bins]:
        if self._dealt is None:
            self._dealt = self._deal(self.epoch, self._excluded.copy())
        return self._dealt

    def _deal(self, epoch: int, excluded: Counter[int]) -> list[Bins]:
        """All replicas' batches, a step after the other."""
        least = 0 if excluded else self._held_steps

        def unseen(indices: Iterable[int]) -> list[int]:
            kept = []
            for index in map(int, indices):
                if excluded.get(index):
                    excluded[index] -= 1
                else:
                    kept.append(index)
            return kept

        self.order.set_epoch(epoch)
        draw = list(self.order)
        if draw and isinstance(draw[0], list | tuple):
            given = [batch if batch and isinstance(batch[0], list | tuple) else [batch] for batch in draw]
            batches = [batch for batch in ([unseen(group) for group in batch] for batch in given) if any(batch)]
        else:
            batches = self._cut(unseen(draw), least)
        steps = max(least, -(-len(batches) // self.num_replicas))
        return batches + [[[]] for _ in range(steps * self.num_replicas - len(batches))]

    def _cut(self, indices: list[int], least_steps: int) -> list[Bins]:
        step = self.batch_size * self.num_replicas
        whole = len(indices) // step * step
        if self.drop_last:
            if indices and not whole and not self._excluded:
                raise ValueError(
                    f"dataloader_drop_last leaves no batch: there are {len(indices):,} samples, and one step takes "
                    f"{step:,}. Turn it off, or lower the batch size."
                )
            indices = indices[:whole]
        if least_steps > -(-len(indices) // step):
            whole, parts = 0, least_steps * self.num_replicas
        else:
            parts = self.num_replicas
        full = [[indices[start : start + self.batch_size]] for start in range(0, whole, self.batch_size)]
        return full + [[part.tolist()] for part in np.array_split(indices[whole:], parts) if len(part)]


Dealer = MultipackBatchSampler | ShardedBatchSampler  # they know their rank, and the samples of each batch


def fix_epochs(sampler: Dealer, args: TrainingArguments, ranks: Ranks) -> None:
    """Give all the run's epochs one length, and check that all ranks have dealt alike."""
    steps = math.ceil(len(sampler) / args.gradient_accumulation_steps)
    sampler.hold_length(max(1, math.ceil(args.max_steps / steps if args.max_steps > 0 else args.num_train_epochs)))
    fingerprints = ranks.gather([sampler.fingerprint()]) if ranks.size > 1 else []
    others = [rank for rank, theirs in enumerate(fingerprints) if theirs != fingerprints[0]]
    if others:
        raise ValueError(
            f"Ranks {others[:8]} planned other batches than rank 0. Every rank needs the same dataset, seed, "
            "arguments and version of axo-core, and a sampler that draws the same indices."
        )


def first_samples(sampler: Dealer, args: TrainingArguments) -> tuple[str, list[int] | None]:
    """The sampler's fingerprint and, if the run ends within its first epoch, the samples that it trains on."""
    steps = math.ceil(len(sampler) / args.gradient_accumulation_steps)
    taken = args.max_steps if args.max_steps > 0 else math.ceil(steps * args.num_train_epochs)
    if taken >= steps or args.auto_find_batch_size:
        return sampler.fingerprint(), None
    return sampler.fingerprint(), np.unique(sampler.samples_in(taken * args.gradient_accumulation_steps)).tolist()


def row_capacity(max_seq_length: int | None, size: int = 1, longest: int = 0) -> int:
    """The tokens in a row for `size` units of the batch size. Without a limit, the `longest` sample must fit too."""
    return max(size * USUAL_LENGTH, longest) if max_seq_length is None else size * max_seq_length


def packing_options(args: Any, size: int, is_eval: bool = False, longest: int = 0) -> dict[str, Any]:
    """The keywords of `MultipackBatchSampler` that training arguments stand for, at this batch size."""
    rows, group_size = size if args.multipack_real_batches else 1, args.sample_packing_group_size
    keeps_order = not is_eval and (args.curriculum_sampling or args.train_sampling_strategy == "sequential")
    return {
        "batch_max_len": row_capacity(args.max_seq_length, size // rows, longest),
        "batch_size": rows,
        "bin_size": args.sample_packing_bin_size,
        "group_size": group_size,
        "sequential": args.sample_packing_sequentially or (keeps_order and group_size is None),
        "drop_last": args.dataloader_drop_last and not is_eval,
        "effort": args.sample_packing_effort,
        "seed": data_seed(args),
    }
