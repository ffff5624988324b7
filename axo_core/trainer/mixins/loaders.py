"""The training, evaluation, test and bench loaders."""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import datasets
from torch.utils.data import DataLoader, RandomSampler, SequentialSampler, Subset
from transformers.trainer_pt_utils import BatchRebalanceSampler, LengthGroupedSampler
from transformers.trainer_utils import seed_worker

from axo_core.data import batching
from axo_core.data.dataset import is_stream
from axo_core.data.loader import BinLoader, EpochLoader
from axo_core.data.seeding import data_seed
from axo_core.data.wrappers import WithCapacity
from axo_core.overrides import shadowed
from axo_core.packing import MultipackBatchSampler
from axo_core.trainer.parts import TrainerParts

_STOCK_SAMPLERS = (RandomSampler, SequentialSampler, LengthGroupedSampler)
_SEEDS_A_RANK = 1_000_003  # one for each epoch


class LoaderMixin(TrainerParts):
    def get_train_dataloader(self) -> Any:
        if self.train_dataset is None:
            raise ValueError("Training needs a train_dataset.")
        self.train_dataset = dataset = self._fitted(self.train_dataset, is_eval=False)
        if self.args.pretraining or (is_stream(dataset) and self._is_segmented(is_eval=False)):
            return self._stream_dataloader(dataset, False)
        return self._prepare_dataloader(dataset, _sampler_from(self._get_train_sampler, dataset), is_eval=False)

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
            key = (id(dataset), self._wants_logits, self._is_segmented(True), self.args.eval_batch_size)
            known_key, _, fitted, loader = self._evaluations.get(name, (None,) * 4)
            if known_key == key and self.args.dataloader_persistent_workers:
                return loader
            if known_key != key or not isinstance(dataset, datasets.Dataset):  # a list may have changed
                fitted = self._fitted(dataset, is_eval=True)
            loader = self._evaluation_loader(fitted)
        self._evaluations[name] = (key, dataset, fitted, loader)
        return loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Padded batches of every sample, whatever its length, so that predictions line up with the data set."""
        with shadowed(self, _wants_logits=True):
            return self._evaluation_loader(test_dataset)

    def get_bench_dataloader(self, bench_dataset: Any) -> Any:
        """Padded batches with all their columns, made by `bench_data_collator` and shared out by accelerate."""
        options = self._create_dataloader_params(is_eval=True)
        collator = getattr(self, "bench_data_collator", None)
        options["collate_fn"] = self._padded_collator(None) if collator is None else collator
        return self._padded_loader(
            bench_dataset, self._get_bench_sampler(bench_dataset), options, drop_last=False, is_eval=True
        )

    @cached_property
    def _evaluations(self) -> dict[str | None, tuple[Any, Any, Any, Any]]:
        return {}

    def _evaluation_loader(self, dataset: Any) -> Any:
        if is_stream(dataset) and self._is_segmented(is_eval=True):
            return self._stream_dataloader(dataset, True)
        return self._prepare_dataloader(dataset, _sampler_from(self._get_eval_sampler, dataset), is_eval=True)

    def _create_dataloader_params(self, is_eval: bool = False, custom_batch_size: int | None = None) -> dict[str, Any]:
        """The keywords for a DataLoader. `batch_size` counts samples, or with packing rows of `max_seq_length`."""
        args = self.args
        options = {
            "batch_size": custom_batch_size or (args.eval_batch_size if is_eval else self._train_batch_size),
            "collate_fn": self._collator(is_eval),
            "num_workers": args.dataloader_num_workers,
            "pin_memory": args.dataloader_pin_memory and args.device.type != "cpu",
            "persistent_workers": args.dataloader_persistent_workers,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "in_order": args.dataloader_in_order,
        }
        if not is_eval:
            options["worker_init_fn"] = partial(
                seed_worker, num_workers=args.dataloader_num_workers, rank=args.process_index // self.get_cp_size()
            )
        return options

    def _prepare_dataloader(
        self, dataset: Any, sampler: Any, is_eval: bool = False, custom_batch_size: int | None = None
    ) -> Any:
        """Build this rank's loader from `sampler`, which gives the order for the whole job."""
        sampler = list(sampler) if isinstance(sampler, Iterator) else sampler
        options = self._create_dataloader_params(is_eval, custom_batch_size)
        drop_last = options.pop(
            "drop_last", self.args.dataloader_drop_last and not (is_eval and self.args.uses_segments)
        )
        if not self._is_segmented(is_eval) and not isinstance(sampler, MultipackBatchSampler):
            dataset, options["collate_fn"] = self._kept_columns(dataset, self._padded_collator(options["collate_fn"]))
            return self._padded_loader(dataset, sampler, options, drop_last, is_eval)
        if is_stream(dataset):
            return self._stream_dataloader(dataset, is_eval, custom_batch_size)

        size = options.pop("batch_size")
        sampler = SequentialSampler(dataset) if sampler is None else sampler
        if (
            self._packs(is_eval)
            and not isinstance(sampler, MultipackBatchSampler)
            and not batching.yields_batches(sampler)
        ):
            with shadowed(self, _samples_evaluation=is_eval):
                sampler = self._create_multipack_sampler(sampler, dataset)
        replicas, rank = self.args.world_size // self.get_cp_size(), self.args.process_index // self.get_cp_size()
        collator = self._bin_collator(dataset, is_eval, options.pop("collate_fn"))
        seed = data_seed(self.args)
        if isinstance(sampler, MultipackBatchSampler):
            batches: Any = batching.for_replica(sampler, seed, replicas, rank, self._resizing(custom_batch_size))
            collator = WithCapacity(collator, batches.batch_max_len * batches.batch_size)
        else:
            order = batching.SeededOrder(batching.for_whole_job(sampler), seed)
            batches = batching.ShardedBatchSampler(order, size, drop_last, replicas, rank)
        dataset = self._kept_columns(dataset, collator)[0]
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
        sharded = isinstance(sampler, BatchRebalanceSampler) or batching.is_sharded(sampler)
        custom = sampler is not None and not sharded and type(sampler) not in _STOCK_SAMPLERS
        order = batching.SeededOrder(sampler, data_seed(self.args)) if custom else sampler
        if isinstance(sampler, BatchRebalanceSampler) or ((custom or sharded) and batching.yields_batches(order)):
            del options["batch_size"]
            options["batch_sampler"] = order
        elif custom and is_eval:  # accelerate finds the repeats in its last step from the data set's length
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
            return bool(self.args.trains_on_segments)
        whole_rows = self.args.orpo_alpha is not None or self.args.sequence_parallel_degree > 1
        return self._packs(is_eval) or (whole_rows and not self._wants_logits)


def _sampler_from(hook: Callable[..., Any], dataset: Any) -> Any:
    """Call a sampler hook, which a subclass may have written without the data set argument."""
    if is_stream(dataset):
        return None
    return hook(dataset) if inspect.signature(hook).parameters else hook()
