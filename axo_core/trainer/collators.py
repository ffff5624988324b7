"""Which collator each loader gets, and which columns it sees."""

from functools import partial
from typing import Any

import datasets
from transformers import DataCollatorWithPadding, default_data_collator
from transformers.trainer_utils import seed_worker

from axo_core.batch.collator import PackedCollator
from axo_core.batch.padded import PaddedCollator
from axo_core.batch.wrappers import ColumnFilter, MaskReader, RepackingCollator, RowMap
from axo_core.data.layouts import COLUMNS, GROUP_COLUMNS
from axo_core.data.masks import MASK_COLUMNS
from axo_core.data.top_k import with_whole_top_k
from axo_core.data.unread_columns import checked_row
from axo_core.data.vocabulary import is_readable
from axo_core.model.structure import base_model, is_causal
from axo_core.trainer.base import TrainerBase


class Collators(TrainerBase):
    """`train_data_collator` and `eval_data_collator`, if set, replace `data_collator` for their loaders."""

    eval_data_collator: Any = None
    bench_data_collator: Any = None
    _train_collator: Any = None

    def __init__(
        self, *args: Any, bench_data_collator: Any = None, eval_data_collator: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if eval_data_collator is not None:
            self.eval_data_collator = eval_data_collator
        if bench_data_collator is not None:
            self.bench_data_collator = bench_data_collator
        given = kwargs.get("data_collator", args[2] if len(args) > 2 else None)
        is_stock = self.data_collator is default_data_collator or type(self.data_collator) is DataCollatorWithPadding
        if given is None and is_stock and is_causal(self.model):
            self.data_collator = self._packer() if self._trains_on_segments else self._padder()

    @property
    def train_data_collator(self) -> Any:
        return self.data_collator if self._train_collator is None else self._train_collator

    @train_data_collator.setter
    def train_data_collator(self, collator: Any) -> None:
        self._train_collator = collator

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

    def _collator(self, is_eval: bool) -> Any:
        chosen = self.eval_data_collator if is_eval else self.train_data_collator
        return self.data_collator if chosen is None else chosen

    def _bin_collator(self, is_eval: bool, collator: Any = None) -> Any:
        """A function from a list of bins to a packed batch, by way of the user's collator if there is one."""
        collator = self._create_dataloader_params(is_eval)["collate_fn"] if collator is None else collator
        if type(collator) is PaddedCollator:
            collator = self._packer()
        elif not isinstance(collator, PackedCollator):
            collator = RepackingCollator(collator, self._packer())
        elif self._get_objective().trains_prompt > collator.orpo_nll_on_prompt:
            raise ValueError(
                "orpo_nll_on_prompt is on in the arguments but off in the PackedCollator. Make them agree."
            )
        return self._with_row_checks(self._kept_columns(None, collator)[1], is_eval)

    def _with_row_checks(self, collator: Any, is_eval: bool) -> Any:
        """A stream's rows, and those of a transform, are first seen on their way to the collator."""
        if self._get_objective().columns and self._axo_teacher is None:
            collator = RowMap(collator, with_whole_top_k)
        if not is_eval and not is_readable(self.train_dataset) and self._only_our_code_sees_rows:
            collator = RowMap(collator, checked_row)
        return collator

    @property
    def _only_our_code_sees_rows(self) -> bool:
        """Whether a column that we do not read is read by nothing: no loss, collator or model of the user's."""
        if self._has_own_loss or self.compute_loss_func is not None or self._axo_objective is not None:
            return False
        if self._is_users("training_step", "_prepare_inputs", "_get_train_sampler", "_create_dataloader_params"):
            return False
        model = base_model(self.model)
        modules = (type(self._collator(is_eval=False)).__module__, type(model).forward.__module__)
        return is_causal(model) and all(module.startswith(("axo_core.", "transformers.")) for module in modules)

    def _padded_collator(self, collator: Any) -> Any:
        return self._padder() if collator is None or isinstance(collator, PackedCollator) else collator

    def _kept_columns(self, dataset: Any, collator: Any) -> tuple[Any, Any]:
        """The dataset and the collator as `remove_unused_columns` leaves them, but for masks that are to be applied."""
        kept, filtered = self._without_unused_columns(dataset, collator)
        is_ours = isinstance(collator, PackedCollator | PaddedCollator | RepackingCollator)
        if not is_causal(self.model):
            return kept, filtered
        self._set_signature_columns_if_needed()
        seen = MASK_COLUMNS if not self.args.remove_unused_columns else self._signature_columns or ()
        has_own_use = self._has_own_loss or type(collator) not in (PackedCollator, PaddedCollator)
        masks = [name for name in MASK_COLUMNS if not (has_own_use and name in seen)]
        if isinstance(kept, datasets.Dataset) and {*masks} & {*dataset.column_names} - {*kept.column_names}:
            filtered = ColumnFilter(filtered, [*kept.column_names, "labels", "position_ids"])
            kept = dataset.select_columns(
                [name for name in dataset.column_names if name in {*kept.column_names, *masks}]
            )
        if not is_ours and not {*masks} & {*(getattr(dataset, "column_names", None) or ())}:
            return kept, filtered
        return kept, MaskReader(filtered, masks, boundaries=is_ours)

    def _without_unused_columns(self, dataset: Any, collator: Any) -> tuple[Any, Any]:
        if not self.args.remove_unused_columns:
            return dataset, collator
        objective = self._get_objective()
        if not (self._uses_segments or objective.columns or isinstance(collator, PackedCollator)):
            if isinstance(dataset, datasets.Dataset):
                return self._remove_unused_columns(dataset), collator
            return dataset, self._get_collator_with_removed_columns(collator)
        self._set_signature_columns_if_needed()
        kept = {
            *(self._signature_columns or ()),
            *COLUMNS,
            "position_ids",
            "shift_labels",
            self.args.keep_together or "labels",
        }
        kept |= {*(GROUP_COLUMNS if objective.counts_groups else ()), *(() if self._axo_teacher else objective.columns)}
        if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
            dataset = dataset.remove_columns([name for name in dataset.column_names if name not in kept])
        return dataset, ColumnFilter(collator, list(kept))

    def _packer(self) -> PackedCollator:
        objective = self._get_objective()
        on_prompt = objective.trains_prompt or not objective.counts_groups
        return PackedCollator(self._pad_token_id(), orpo_nll_on_prompt=on_prompt)

    def _padder(self) -> PaddedCollator:
        has_ids = self._uses_segments or self.model_accepts_loss_kwargs
        return PaddedCollator(self._pad_token_id(), ("sample_ids",) if has_ids else ())

    def _pad_token_id(self) -> int:
        return getattr(getattr(self.processing_class, "tokenizer", self.processing_class), "pad_token_id", None) or 0
