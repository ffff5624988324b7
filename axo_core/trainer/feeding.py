"""From the arguments, a dataset and a collator to what a loader is given: fitted rows, their layout and a collator."""

from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any

import datasets
from torch import nn

from axo_core.batch.collator import PackedCollator
from axo_core.batch.dataset import Rows, is_stream
from axo_core.batch.images import NO_PROCESSOR, WithImages
from axo_core.batch.padded import PaddedCollator
from axo_core.batch.samplers import Order, row_capacity
from axo_core.batch.seeding import data_seed
from axo_core.batch.stream import StreamSettings
from axo_core.batch.wrappers import Collator, RepackingCollator, RowMap
from axo_core.data.example import Row
from axo_core.data.layouts import COLUMNS, GROUP, GROUP_COLUMNS, MASK_COLUMNS, SUFFIX_COLUMNS, layout_of
from axo_core.data.length_limit import NO_LIMIT, sample_limit
from axo_core.data.marks import checked_row
from axo_core.data.media.processor import ImageReader
from axo_core.data.media.spans import SPANS
from axo_core.data.suffixes import with_suffixes
from axo_core.data.tokenised import with_masks_applied
from axo_core.data.vocabulary import is_readable
from axo_core.model.structure import context_length, is_causal
from axo_core.objectives import check_data
from axo_core.objectives.base import Objective
from axo_core.overrides import carrying
from axo_core.packing import MultipackBatchSampler
from axo_core.parallel.ranks import Ranks
from axo_core.trainer.arguments import AxolotlTrainingArguments
from axo_core.trainer.datasets import Fitted, fit

Loadable = tuple[Rows, Collator]


@dataclass(frozen=True)
class Feeding:
    """What decides that for one trainer.

    Attributes:
        signature_columns: those that the Trainer keeps under `remove_unused_columns`.
        remove_as_stock: removes the others as the stock Trainer does.
        adds_sample_ids: whether padded batches hold them at once.
        checks_rows: whether training rows that could not be read ahead are checked on their way to the collator.
        images: the processor, if the trainer has one.
    """

    args: AxolotlTrainingArguments
    model: nn.Module
    objective: Objective
    signature_columns: Callable[[], list[str]]
    remove_as_stock: Callable[[Rows, Collator], Loadable]
    pad_token_id: int = 0
    has_teacher: bool = False
    has_own_loss: bool = False
    adds_sample_ids: bool = False
    checks_rows: bool = False
    images: ImageReader | None = None

    @property
    def uses_segments(self) -> bool:
        return self.objective.counts_groups or self.args.uses_segments

    @property
    def needed_columns(self) -> list[str]:
        return [] if self.has_teacher else list(self.objective.columns)

    @property
    def config(self) -> Any:
        return getattr(self.model, "config", None)

    @property
    def limit(self) -> int:
        """The most tokens in a packed sample, or in a response with its prompt."""
        return sample_limit(self.args.max_seq_length, context_length(self.config))

    def is_segmented(self, is_eval: bool) -> bool:
        """Whether a loader's batches are packed ones, whoever chooses their samples."""
        if not is_eval:
            return self.objective.counts_groups or self.args.trains_on_segments
        needs_whole_rows = self.objective.counts_groups or self.args.sequence_parallel_degree > 1
        return packs(self.args, is_eval) or (needs_whole_rows and current_purpose() is not Purpose.PREDICTION)

    def packer(self) -> PackedCollator:
        on_prompt = self.objective.trains_prompt or not self.objective.counts_groups
        return PackedCollator(self.pad_token_id, orpo_nll_on_prompt=on_prompt, columns=self.objective.columns)

    def padder(self, collator: Any = None) -> Any:
        """`collator`, unless it packs."""
        is_usable = collator is not None and not isinstance(collator, PackedCollator)
        return collator if is_usable else PaddedCollator(self.pad_token_id, self.adds_sample_ids)

    def arranged(self, dataset: Rows, name: str) -> Rows:
        return self.objective.arranged(dataset, name, self.limit, self.args.excess_length_strategy)

    def fitted(self, dataset: Rows, collator: object, is_eval: bool) -> Fitted:
        """`dataset` checked, and with `excess_length_strategy` applied to packed samples and to groups."""
        args, objective, name = self.args, self.objective, "eval_dataset" if is_eval else "train_dataset"
        if not is_stream(dataset) and len(dataset) == 0:
            raise ValueError(f"{name} is empty.")
        if not is_eval:
            objective.prepare_run(self.config, dataset)
        dataset = self.arranged(dataset, name)
        if is_stream(dataset):
            return Fitted(dataset)
        is_plain = type(collator) is PaddedCollator and is_readable(dataset)
        if self.uses_segments or objective.columns or (is_plain and layout_of(dataset[0]) is GROUP):
            check_data(objective, name, dataset[0], self.has_teacher)
        if self.needed_columns:
            objective.check_columns(dataset, name)
        if not self.uses_segments:
            return Fitted(dataset)
        is_limited = args.sample_packing or objective.counts_groups or (is_eval and args.eval_sample_packing)
        measures = is_eval or not args.pretraining  # that is read as a stream, which limits each sample of a packed row
        limit = self.limit if is_limited else None
        return fit(dataset, name, objective, limit, args.excess_length_strategy, measures)

    def padded(self, dataset: Rows, collator: object, is_eval: bool) -> Loadable:
        dataset, collate = self.kept_columns(dataset, self.padder(collator))
        return dataset, self._with_row_checks(collate, is_eval)

    def packed(self, collator: Any, is_eval: bool) -> Collator:
        """A function from a list of bins to a packed batch, by way of the user's collator if there is one."""
        if type(collator) is PaddedCollator:
            collator = self.packer()
        elif not isinstance(collator, PackedCollator):
            collator = RepackingCollator(collator, self.packer())
        elif self.objective.trains_prompt > collator.orpo_nll_on_prompt:
            raise ValueError(
                "orpo_nll_on_prompt is on in the arguments but off in the PackedCollator. Make them agree."
            )
        return self._with_row_checks(self.kept_columns(None, collator)[1], is_eval)

    def kept_columns(self, dataset: Rows, collator: Collator) -> Loadable:
        """The dataset and the collator as `remove_unused_columns` leaves them, but for masks that are to be applied."""
        given, has_images = (dataset, collator), names_images(dataset)
        if has_images and self.images is None:
            raise ValueError(NO_PROCESSOR)
        if not self.args.remove_unused_columns:
            filtered, seen = given, list(MASK_COLUMNS)
        elif self.uses_segments or self.objective.columns or isinstance(collator, PackedCollator) or has_images:
            seen = self.signature_columns()
            ours = [*COLUMNS, "position_ids", "shift_labels", *self.needed_columns, self.args.keep_together or "labels"]
            of_groups = GROUP_COLUMNS if self.objective.counts_groups else ()
            of_head = SUFFIX_COLUMNS if self.objective.has_scalar_head else ()
            filtered = _keeping({*seen, *ours, *of_groups, *of_head, SPANS}, dataset, collator)
        else:
            filtered, seen = self.remove_as_stock(dataset, collator), self.signature_columns()
        return _applying_masks(given, filtered, seen, self.has_own_loss) if is_causal(self.model) else filtered

    def _with_row_checks(self, collator: Collator, is_eval: bool) -> Collator:
        if self.needed_columns:
            collator = RowMap(collator, self.objective.complete_row)
        if self.objective.has_scalar_head:
            collator = RowMap(collator, with_suffixes)
        if self.images is not None or self.checks_rows:
            collator = WithImages(collator, self.images)
        return RowMap(collator, checked_row) if self.checks_rows and not is_eval else collator


def names_images(dataset: Rows) -> bool:
    """As far as that can be told without running a dataset's own code."""
    if isinstance(dataset, datasets.Dataset):
        return SPANS in dataset.column_names
    return is_readable(dataset) and len(dataset) > 0 and SPANS in dataset[0]


def _keeping(names: Collection[str], dataset: Rows, collator: Collator) -> Loadable:
    """A dataset with a transform keeps all its columns, from which that may make the named ones."""
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
        dataset = dataset.remove_columns([name for name in dataset.column_names if name not in names])
    return dataset, RowMap(collator, partial(_only, frozenset(names)))


def _applying_masks(given: Loadable, filtered: Loadable, seen: Collection[str], has_own_loss: bool) -> Loadable:
    """`filtered` is `given` without its unused columns, which must not lose masks such as `completion_mask`.

    A mask that a loss or a collator of the user's has `seen` is left for that to apply.
    """
    (dataset, collator), (kept, filtering) = given, filtered
    has_own_use = has_own_loss or type(collator) not in (PackedCollator, PaddedCollator)
    masks = [name for name in MASK_COLUMNS if not (has_own_use and name in seen)]
    present = [name for name in getattr(dataset, "column_names", None) or () if name in masks]
    if isinstance(kept, datasets.Dataset) and not {*present} <= {*kept.column_names}:
        filtering = RowMap(filtering, partial(_only, {*kept.column_names, "labels", "position_ids"}))
        kept = dataset.select_columns([name for name in dataset.column_names if name in {*kept.column_names, *masks}])
    is_ours = isinstance(collator, PackedCollator | PaddedCollator | RepackingCollator)
    if is_ours or present:
        filtering = RowMap(filtering, partial(with_masks_applied, columns=masks, boundaries=is_ours))
    return kept, filtering


def _only(names: Collection[str], row: Row) -> Row:
    return {name: value for name, value in row.items() if name in names}


class Purpose(Enum):
    TRAINING = auto()
    EVALUATION = auto()
    PREDICTION = auto()  # it needs one row of logits a sample


# The signatures of the sampler hooks are fixed, so this carries the purpose across a subclass's code.
_purpose = ContextVar("purpose", default=Purpose.TRAINING)
current_purpose = _purpose.get
loading_for = partial(carrying, _purpose)


def packs(args: AxolotlTrainingArguments, is_eval: bool) -> bool:
    """Whether a packing sampler chooses the samples of each row."""
    if not is_eval:
        return args.sample_packing
    is_asked = args.sample_packing if args.eval_sample_packing is None else args.eval_sample_packing
    return is_asked and current_purpose() is not Purpose.PREDICTION


def resized(args: AxolotlTrainingArguments, order: Order, batch_size: int | None) -> dict[str, int]:
    """What another batch size changes in a packing sampler's arguments."""
    if batch_size is None or not isinstance(order, MultipackBatchSampler):
        return {}
    if args.multipack_real_batches:
        return {"batch_size": batch_size}
    return {"batch_max_len": row_capacity(args.max_seq_length, batch_size, int(order.lengths.max(initial=0)))}


def stream_settings(feeding: Feeding, ranks: Ranks, is_eval: bool, batch_size: int) -> StreamSettings:
    args, objective = feeding.args, feeding.objective
    if not is_eval and (args.tree_packing or args.keep_together):
        raise ValueError("tree_packing and keep_together plan on the whole dataset, which a stream does not give.")
    bins = batch_size if args.multipack_real_batches else 1
    settings = StreamSettings(
        max_seq_length=feeding.limit,
        capacity=row_capacity(args.max_seq_length, batch_size // bins),
        bins=bins,
        strategy=args.excess_length_strategy,
        bin_size=args.sample_packing_bin_size,
        buffer_size=args.sample_packing_group_size,
        sequential=args.sample_packing_sequentially or args.curriculum_sampling,
        drop_last=args.dataloader_drop_last and not is_eval,
        seed=data_seed(args),
        replicas=ranks.dp_size,
        replica=ranks.dp_rank,
        workers=args.dataloader_num_workers,
        pairs=objective.pairs,
        suffixes=objective.has_scalar_head,
    )
    is_packed = args.sample_packing or args.pretraining
    if is_eval and args.eval_sample_packing is not None:
        is_packed = args.eval_sample_packing
    if is_packed:
        return settings
    # Groups or sequence parallelism alone: a batch is the next `batch_size` samples, and only groups are limited.
    limit = feeding.limit if objective.counts_groups else NO_LIMIT
    return replace(
        settings,
        max_seq_length=limit,
        capacity=NO_LIMIT,
        bins=1,
        bin_size=batch_size,
        buffer_size=None,
        sequential=True,
    )
