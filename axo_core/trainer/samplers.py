"""Which samples an epoch holds, in what order, and which of them share a row."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import datasets
from accelerate.utils import gather_object
from torch.utils.data import SequentialSampler, Subset
from transformers import TrainingArguments

from axo_core.batch.dataset import get_dataset_lengths, is_stream
from axo_core.batch.padded import PaddedCollator
from axo_core.batch.samplers import is_full_shuffle, packing_options
from axo_core.batch.trees import estimated_gain, forest_of
from axo_core.data.layouts import GROUP, layout_of
from axo_core.data.length_limit import fit_dataset
from axo_core.data.pairs import as_pairs
from axo_core.data.top_k import check_top_k
from axo_core.data.vocabulary import is_readable
from axo_core.labels import IGNORE
from axo_core.objectives import check_data
from axo_core.options import option
from axo_core.overrides import shadowed
from axo_core.packing import MultipackBatchSampler
from axo_core.trainer.collators import Collators

logger = logging.getLogger(__name__)
_INDEX = "_axo_index"


@dataclass
class PackingOptions:
    sample_packing: bool = option(False, "Pack training samples into rows, with no padding.")
    eval_sample_packing: bool | None = option(None, "Pack evaluation samples. Unset, it follows sample_packing.")
    max_seq_length: int = option(2048, "The longest sample when packing, and the longest response with its prompt.")
    multipack_real_batches: bool = option(
        False, "Make batch-size rows of max_seq_length tokens, and not one row of batch size × max_seq_length."
    )
    sample_packing_sequentially: bool = option(False, "Fill rows in the order drawn, which packs less tightly.")
    sample_packing_group_size: int | None = option(None, "Pack within windows of this many samples.")
    sample_packing_bin_size: int | None = option(None, "The most samples in a row.")
    sample_packing_effort: str = option("tight", "`tight` finds the fewest rows; `fast` plans sooner.")
    sample_packing_efficiency: float | None = option(None, "Accepted, and without effect: step counts are exact.")
    curriculum_sampling: bool = option(False, "Keep the dataset's order, packed or not.")
    pretraining: bool = option(False, "Rows arrive packed, with positions that restart, or as a stream.")
    excess_length_strategy: str = option("drop", "For samples over max_seq_length: drop, truncate, split or raise.")
    tree_packing: bool = option(False, "Put samples that share a prefix into one row, and compute that prefix once.")
    keep_together: str | None = option(None, "A column. Samples with the same value in it share a row.")


class Samplers(Collators):
    """The hooks here return the order for the whole job. `_prepare_dataloader` seeds and shards it."""

    # The hooks' signatures are fixed, so these say what the loader that is being built is for.
    _samples_evaluation = False
    _wants_logits = False
    _has_suggested_trees = False
    _measured: tuple[Any, Any] = (None, None)  # a dataset and its lengths, from `_fitted` for the sampler made next

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        dataset: Any = self.train_dataset if train_dataset is None else train_dataset
        if is_stream(dataset) or self.args.pretraining:
            return None
        order = SequentialSampler(dataset) if self.args.curriculum_sampling else super()._get_train_sampler(dataset)
        return self._create_multipack_sampler(order, dataset) if self._packs(is_eval=False) else order

    def _get_eval_sampler(self, eval_dataset: Any = None) -> Any:
        dataset: Any = self.eval_dataset if eval_dataset is None else eval_dataset
        if is_stream(dataset):
            return None
        if self._packs(is_eval=True):
            with shadowed(self, _samples_evaluation=True):
                return self._create_multipack_sampler(SequentialSampler(dataset), dataset)
        return super()._get_eval_sampler(dataset) or SequentialSampler(dataset)

    def _get_bench_sampler(self, bench_dataset: Any) -> Any:
        return None if is_stream(bench_dataset) else SequentialSampler(bench_dataset)

    def _create_multipack_sampler(self, base_sampler: Any, dataset: Any) -> MultipackBatchSampler:
        """Pack the samples that `base_sampler` draws from `dataset`."""
        is_eval = self._samples_evaluation
        options = packing_options(self.args, self._create_dataloader_params(is_eval)["batch_size"], is_eval)
        (measured, lengths), self._measured = self._measured, (None, None)
        if measured is not dataset:
            lengths = get_dataset_lengths(dataset)
        if self._get_objective().counts_groups:
            lengths = lengths.clip(max=options["batch_max_len"])  # a group longer than a row then has one to itself
        order = None if is_full_shuffle(base_sampler, len(lengths)) else base_sampler
        if self.args.tree_packing or self.args.keep_together:
            options["sequences"] = forest_of(dataset, self.args.tree_packing, self.args.keep_together)
        return MultipackBatchSampler(order, lengths=lengths, **options)

    def _packs(self, is_eval: bool) -> bool:
        if not is_eval:
            return bool(self.args.sample_packing)
        packs = self.args.sample_packing if self.args.eval_sample_packing is None else self.args.eval_sample_packing
        return bool(packs) and not self._wants_logits

    def _fitted(self, dataset: Any, is_eval: bool) -> Any:
        """`dataset` checked, and with `excess_length_strategy` applied to packed samples and to groups."""
        args, name = self.args, "eval_dataset" if is_eval else "train_dataset"
        if is_stream(dataset):
            return dataset
        if len(dataset) == 0:
            raise ValueError(f"{name} is empty.")
        objective = self._get_objective()
        is_plain = type(self._collator(is_eval)) is PaddedCollator and is_readable(dataset)
        if self._uses_segments or objective.columns or (is_plain and layout_of(dataset[0]) is GROUP):
            check_data(objective, name, dataset[0], has_teacher=self._axo_teacher is not None)
        if objective.columns and self._axo_teacher is None:
            check_top_k(dataset, name)
        if not self._uses_segments:
            return dataset
        if objective.pairs and layout_of(dataset[0]) is GROUP:
            dataset = as_pairs(dataset if isinstance(dataset, datasets.Dataset) else _as_table(dataset), name)
        if is_eval or not args.pretraining:  # that is read as a stream, which limits each sample of a packed row
            dataset = self._within_limit(dataset, is_eval)
        rows = (dataset[index] for index in range(len(dataset)))
        if not any((layout_of(row).sequences(row)[0].labels[1:] != IGNORE).any() for row in rows):
            raise ValueError(
                f"{name} has no trainable token: in every sample, all labels after the first token are -100. "
                "Check the labels, or the `train_on` option of prepare_dataset."
            )
        return dataset

    def _within_limit(self, dataset: Any, is_eval: bool) -> Any:
        args, lengths = self.args, get_dataset_lengths(dataset)
        is_limited = (
            args.sample_packing or self._get_objective().counts_groups or (is_eval and args.eval_sample_packing)
        )
        if is_limited and lengths.max() > args.max_seq_length:
            table = dataset if isinstance(dataset, datasets.Dataset) else _as_table(dataset)
            # A dataset with code of its own may draw anew in each epoch, so where possible it stays the source of rows.
            stays = not isinstance(dataset, datasets.Dataset | list | tuple) and args.excess_length_strategy == "drop"
            table = table.add_column(_INDEX, range(len(table))) if stays else table
            if (fitted := fit_dataset(table, args.max_seq_length, args.excess_length_strategy)) is not table:
                if not stays or not _is_selection(fitted):
                    return fitted.remove_columns(_INDEX) if stays else fitted
                return Subset(dataset, list(fitted[_INDEX]))
        if self._packs(is_eval):
            self._measured = (dataset, lengths)
        return dataset

    def _suggest_trees(self, sampler: MultipackBatchSampler) -> None:
        scorer = getattr(self, "_scorers", {}).get(self.model)
        shares = (sampler._forest and sampler._forest.shares) or self._has_suggested_trees
        if shares or not (scorer and is_readable(self.train_dataset) and self.is_world_process_zero()):
            return
        self._has_suggested_trees = True
        if not scorer.why_no_trees() and (gain := estimated_gain(self.train_dataset, sampler.batch_max_len)) > 1.3:
            logger.warning(
                "The samples share long prefixes: with tree_packing, %.1f× fewer tokens would be computed.", gain
            )

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        """Fix the epochs' length before the Trainer reads it, once, and check that all ranks dealt alike."""
        sampler = getattr(dataloader, "batch_sampler", None)
        if isinstance(sampler, MultipackBatchSampler):
            self._suggest_trees(sampler)
        if sampler is not None and hasattr(sampler, "hold_length"):
            steps = math.ceil(len(sampler) / args.gradient_accumulation_steps)
            sampler.hold_length(
                max(1, math.ceil(args.max_steps / steps if args.max_steps > 0 else args.num_train_epochs))
            )
            if args.world_size > 1 and len(set(prints := gather_object([sampler.fingerprint()]))) > 1:
                others = [rank for rank, theirs in enumerate(prints) if theirs != prints[0]]
                raise ValueError(
                    f"Ranks {others[:8]} planned other batches than rank 0. Every rank needs the same dataset, seed, "
                    "arguments and version of axo-core, and a sampler that draws the same indices."
                )
        return super().set_initial_training_values(args, dataloader)


def _is_selection(fitted: datasets.Dataset) -> bool:
    """Whether rows were only left out, and none had its padding cut off."""
    return fitted._indices is not None or not {"attention_mask", "rejected_attention_mask"} & {*fitted.column_names}


def _as_table(dataset: Any) -> datasets.Dataset:
    return datasets.Dataset.from_list([dict(dataset[index]) for index in range(len(dataset))])
