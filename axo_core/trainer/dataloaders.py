"""The training, evaluation, test and bench loaders, over a dataset or a stream."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import datasets
import torch
from accelerate.utils import gather_object
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler, Subset
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler

from axo_core.batch import samplers
from axo_core.batch.dataset import is_stream
from axo_core.batch.loaders import BinLoader, EpochLoader
from axo_core.batch.seeding import data_seed
from axo_core.batch.stream import PackedStream, StreamLoader, StreamSettings
from axo_core.batch.wrappers import WithCapacity
from axo_core.overrides import shadowed
from axo_core.packing import MultipackBatchSampler
from axo_core.trainer.samplers import Samplers
from axo_core.trainer.token_ids import TokenIdCheck

_STOCK_SAMPLERS = (RandomSampler, SequentialSampler, LengthGroupedSampler)
_SEEDS_A_RANK = 1_000_003  # one for each epoch
_BENCH = "Benchmark"
_NO_LIMIT = sys.maxsize


class Dataloaders(Samplers, TokenIdCheck):
    _ranks_read_together = False  # Elsewhere one rank may look at a stream alone, and must not wait for the others.

    def get_train_dataloader(self) -> Any:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        given, self.train_dataset = self.train_dataset, (dataset := self._fitted(self.train_dataset, is_eval=False))
        self._check_token_ids(given)
        self._check_targets(given)
        return self._loader(dataset, "Training", self._get_train_sampler)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(eval_dataset, str):
            if not isinstance(self.eval_dataset, dict) or eval_dataset not in self.eval_dataset:
                raise ValueError(f"The trainer has no evaluation set named {eval_dataset!r}.")
            dataset = self.eval_dataset[eval_dataset]
        if dataset is None:
            raise ValueError("Evaluation needs an eval_dataset.")
        name = eval_dataset if isinstance(eval_dataset, str) else None
        with shadowed(self, _wants_logits=self.compute_metrics is not None and not self.args.prediction_loss_only):
            args, content = self.args, (id(dataset), getattr(dataset, "_fingerprint", None))
            limits = args.eval_batch_size, args.max_seq_length, args.excess_length_strategy
            key = (content, limits, self._wants_logits, self._is_segmented(True), self._collator(is_eval=True))
            known_key, _, fitted, loader = self._evaluations.get(name, (None,) * 4)
            if known_key == key and self.args.dataloader_persistent_workers:
                return loader
            if known_key != key or not isinstance(dataset, datasets.Dataset):  # a list may have changed
                fitted = self._fitted(dataset, is_eval=True)
            loader = self._loader(fitted, "Evaluation", self._get_eval_sampler, name or "eval")
        self._evaluations[name] = (key, dataset, fitted, loader)
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Padded batches of every sample, whatever its length, so that predictions line up with the dataset."""
        with shadowed(self, _wants_logits=True):
            return self._loader(test_dataset, "Test", self._get_eval_sampler)

    def get_bench_dataloader(self, bench_dataset: Any) -> Any:
        """Padded batches with all their columns, made by `bench_data_collator` and shared out by accelerate."""
        return self._loader(bench_dataset, _BENCH, self._get_bench_sampler)

    def _loader(self, dataset: Any, description: str, hook: Any, key: str | None = None) -> Any:
        is_training = description == "Training"
        size = self._train_batch_size if is_training else self.args.eval_batch_size
        sampler_fn = partial(_sampler_from, hook)
        return self._get_dataloader(dataset, description, size, sampler_fn, is_training=is_training, dataloader_key=key)

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        """Every loader is built here. `description` is Training, Evaluation, Test or Benchmark."""
        is_eval, usual = not is_training, self._train_batch_size if is_training else self.args.eval_batch_size
        size = None if batch_size == usual else batch_size
        is_packed_stream = is_stream(dataset) and self._is_segmented(is_eval)
        if description != _BENCH and (is_packed_stream or (is_training and self.args.pretraining)):
            return self._stream_dataloader(dataset, is_eval, size)
        sampler = None if sampler_fn is None or is_stream(dataset) else sampler_fn(dataset)
        if description != _BENCH:
            return self._prepare_dataloader(
                dataset, sampler, is_eval=is_eval, **({"custom_batch_size": size} if size else {})
            )
        options, collator = self._create_dataloader_params(True, size), self.bench_data_collator
        options["collate_fn"] = self._padded_collator(None) if collator is None else collator
        return self._padded_loader(dataset, sampler, options, drop_last=False, is_eval=True)

    @cached_property
    def _evaluations(self) -> dict[str | None, tuple[Any, Any, Any, Any]]:
        return {}

    def _prepare_dataloader(
        self, dataset: Any, sampler: Any, is_eval: bool = False, custom_batch_size: int | None = None
    ) -> Any:
        """Build this rank's loader from `sampler`, which gives the order for the whole job."""
        sampler = list(sampler) if isinstance(sampler, Iterator) else sampler
        options = self._create_dataloader_params(is_eval, custom_batch_size)
        drop_last = options.pop("drop_last", self.args.dataloader_drop_last and not (is_eval and self._uses_segments))
        if not self._is_segmented(is_eval) and not isinstance(sampler, MultipackBatchSampler):
            dataset, collator = self._kept_columns(dataset, self._padded_collator(options["collate_fn"]))
            options["collate_fn"] = self._with_row_checks(collator, is_eval)
            return self._padded_loader(dataset, sampler, options, drop_last, is_eval)
        if is_stream(dataset):
            return self._stream_dataloader(dataset, is_eval, custom_batch_size)

        size = options.pop("batch_size")
        sampler = SequentialSampler(dataset) if sampler is None else sampler
        if (
            self._packs(is_eval)
            and not isinstance(sampler, MultipackBatchSampler)
            and not samplers.yields_batches(sampler)
        ):
            with shadowed(self, _samples_evaluation=is_eval):
                sampler = self._create_multipack_sampler(sampler, dataset)
        replicas, rank = self.args.world_size // self.get_cp_size(), self.args.process_index // self.get_cp_size()
        collator = self._bin_collator(is_eval, options.pop("collate_fn"))
        seed = data_seed(self.args)
        if isinstance(sampler, MultipackBatchSampler):
            trees = sampler._forest is not None and sampler._forest.shares
            batches: Any = samplers.for_replica(sampler, seed, replicas, rank, self._resizing(custom_batch_size))
            collator = WithCapacity(collator, batches.batch_max_len * batches.batch_size, trees)
        else:
            order = samplers.SeededOrder(samplers.for_whole_job(sampler), seed)
            batches = samplers.ShardedBatchSampler(order, size, drop_last, replicas, rank)
        dataset = self._kept_columns(dataset, self._collator(is_eval))[0]
        return BinLoader(dataset, collator, seed=seed + _SEEDS_A_RANK * rank, batch_sampler=batches, **options)

    def _resizing(self, size: int | None) -> dict[str, int]:
        if size is None:
            return {}
        return (
            {"batch_size": size}
            if self.args.multipack_real_batches
            else {"batch_max_len": size * self.args.max_seq_length}
        )

    def _padded_loader(
        self, dataset: Any, sampler: Any, options: dict[str, Any], drop_last: bool, is_eval: bool
    ) -> Any:
        """The stock Trainer's loader, but for samplers that it would seed or shard wrongly."""
        if is_stream(dataset):
            return self.accelerator.prepare(DataLoader(dataset, **options))
        sharded = isinstance(sampler, BatchRebalanceSampler) or samplers.is_sharded(sampler)
        custom = sampler is not None and not sharded and type(sampler) not in _STOCK_SAMPLERS
        order = samplers.SeededOrder(sampler, data_seed(self.args)) if custom else sampler
        if isinstance(sampler, BatchRebalanceSampler) or ((custom or sharded) and samplers.yields_batches(order)):
            del options["batch_size"]
            options["batch_sampler"] = order
        elif custom and is_eval:  # accelerate finds the repeats in its last step from the dataset's length
            dataset = Subset(dataset, [int(index) for index in order])
            options["drop_last"] = drop_last
        else:
            options.update(sampler=order, drop_last=drop_last)
        if sharded:  # accelerate would shard it a second time
            loader = EpochLoader(
                dataset, seed=data_seed(self.args) + _SEEDS_A_RANK * self.args.process_index, **options
            )
        else:
            loader = self.accelerator.prepare(DataLoader(dataset, **options))
        if drop_last and len(loader) == 0:
            raise ValueError(
                f"dataloader_drop_last leaves no batch: the {len(dataset):,} samples do not fill one step. "
                "Turn it off, or lower the batch size."
            )
        return loader

    def _is_segmented(self, is_eval: bool) -> bool:
        if not is_eval:
            return bool(self._trains_on_segments)
        whole_rows = self._get_objective().counts_groups or self.args.sequence_parallel_degree > 1
        return self._packs(is_eval) or (whole_rows and not self._wants_logits)

    def _stream_dataloader(
        self, dataset: Any, is_eval: bool = False, custom_batch_size: int | None = None
    ) -> StreamLoader:
        args = self.args
        if not is_eval and (args.tree_packing or args.keep_together):
            raise ValueError("tree_packing and keep_together plan on the whole dataset, which a stream does not give.")
        options = self._create_dataloader_params(is_eval, custom_batch_size)
        settings = self._stream_settings(is_eval, options["batch_size"])
        stream = PackedStream(
            dataset,
            settings,
            self._compare_streams,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )
        # Rows that can be indexed are known to end, so one pass can turn `num_train_epochs` into steps.
        counted = not is_eval and args.max_steps <= 0 and isinstance(dataset, Sized)
        collator = self._bin_collator(is_eval, options["collate_fn"])
        capacity = settings.capacity * settings.bins
        return StreamLoader(
            stream,
            length=stream.count() if counted and not isinstance(dataset, IterableDataset) else None,
            collate_fn=collator if capacity == _NO_LIMIT else WithCapacity(collator, capacity),
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            generator=torch.Generator(),
        )

    def _stream_settings(self, is_eval: bool, batch_size: int) -> StreamSettings:
        args = self.args
        bins = batch_size if args.multipack_real_batches else 1
        sharing = self.get_cp_size() * self.get_tp_size()
        settings = StreamSettings(
            max_seq_length=args.max_seq_length,
            capacity=args.max_seq_length * batch_size // bins,
            bins=bins,
            strategy=args.excess_length_strategy,
            bin_size=args.sample_packing_bin_size,
            buffer_size=args.sample_packing_group_size,
            sequential=args.sample_packing_sequentially or args.curriculum_sampling,
            drop_last=args.dataloader_drop_last and not is_eval,
            seed=data_seed(args),
            replicas=args.world_size // sharing,
            replica=args.process_index // sharing,
            workers=args.dataloader_num_workers,
            pairs=self._get_objective().pairs,
        )
        packs = args.sample_packing or args.pretraining
        if is_eval and args.eval_sample_packing is not None:
            packs = args.eval_sample_packing
        if packs:
            return settings
        # Groups or sequence parallelism alone: a batch is the next `batch_size` samples, and only groups are limited.
        limit = args.max_seq_length if self._get_objective().counts_groups else _NO_LIMIT
        unpacked: dict[str, Any] = {"bins": 1, "bin_size": batch_size, "buffer_size": None, "sequential": True}
        return replace(settings, max_seq_length=limit, capacity=_NO_LIMIT, **unpacked)

    def _compare_streams(self, checksum: int) -> None:
        if self._ranks_read_together and len(set(gather_object([checksum]))) > 1:
            raise ValueError(
                "The stream gives other rows on one rank than on another. The trainer splits it, so pass every rank "
                "the same one: give its shuffle a seed, and leave out split_dataset_by_node or any split by rank."
            )

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        with shadowed(self, _ranks_read_together=True):
            batches, items = super().get_batch_samples(*args, **kwargs)
        for batch in batches:
            if self._vocabulary_of_batches is not None and isinstance(batch, Mapping):
                self._vocabulary_of_batches.check_batch(batch, f"A sample of step {self.state.global_step + 1}")
        return batches, items

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with shadowed(self, _ranks_read_together=True):
            return super().evaluation_loop(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(stream := getattr(self.callback_handler.train_dataloader, "dataset", None), PackedStream):
            stream.report()
        return cast(Any, super())._finalize_training(*args, **kwargs)


def _sampler_from(hook: Callable[..., Any], dataset: Any) -> Any:
    """Call a sampler hook, which a subclass may have written without the dataset argument."""
    if is_stream(dataset):
        return None
    return hook(dataset) if inspect.signature(hook).parameters else hook()
