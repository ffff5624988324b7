"""Loaders that pack an `IterableDataset`, or `pretraining` data, on the fly."""

import sys
from collections.abc import Sized
from dataclasses import replace
from typing import Any, cast

import torch
from accelerate.utils import gather_object
from torch.utils.data import IterableDataset

from axo_core.data.seeding import data_seed
from axo_core.data.stream import PackedStream, StreamLoader, StreamSettings
from axo_core.data.wrappers import WithCapacity
from axo_core.overrides import shadowed
from axo_core.trainer.parts import TrainerParts

_NO_LIMIT = sys.maxsize


class StreamMixin(TrainerParts):
    """Provides `_stream_dataloader`, for `get_train_dataloader` and `get_eval_dataloader` to return."""

    _ranks_read_together = False  # Elsewhere one rank may look at a batch alone, and must not wait for the others.

    def _stream_dataloader(
        self, dataset: Any, is_eval: bool = False, custom_batch_size: int | None = None
    ) -> StreamLoader:
        args = self.args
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
        collator = self._bin_collator(dataset, is_eval, options["collate_fn"])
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
        )
        packs = args.sample_packing or args.pretraining
        if is_eval and args.eval_sample_packing is not None:
            packs = args.eval_sample_packing
        if packs:
            return settings
        # ORPO or sequence parallelism alone: a batch is the next `batch_size` samples, and only ORPO limits them.
        limit = _NO_LIMIT if args.orpo_alpha is None else args.max_seq_length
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
            return super().get_batch_samples(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with shadowed(self, _ranks_read_together=True):
            return super().evaluation_loop(*args, **kwargs)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if isinstance(stream := getattr(self.callback_handler.train_dataloader, "dataset", None), PackedStream):
            stream.report()
        return cast(Any, super())._finalize_training(*args, **kwargs)
