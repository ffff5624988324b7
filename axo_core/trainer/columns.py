"""Which of a dataset's columns reach the collator, and the masks that are applied to each row on its way there."""

from collections.abc import Collection
from functools import partial

import datasets

from axo_core.batch.collator import PackedCollator
from axo_core.batch.dataset import Rows
from axo_core.batch.padded import PaddedCollator
from axo_core.batch.wrappers import Collator, RepackingCollator, RowMap
from axo_core.data.example import Row
from axo_core.data.masks import MASK_COLUMNS, with_masks_applied

Loadable = tuple[Rows, Collator]


def keeping(names: Collection[str], dataset: Rows, collator: Collator) -> Loadable:
    """A dataset with a transform keeps all its columns, from which that may make the named ones."""
    if isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom":
        dataset = dataset.remove_columns([name for name in dataset.column_names if name not in names])
    return dataset, RowMap(collator, partial(_only, frozenset(names)))


def applying_masks(given: Loadable, filtered: Loadable, seen: Collection[str], has_own_loss: bool) -> Loadable:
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
        filtering = RowMap(filtering, partial(_masked, masks, is_ours))
    return kept, filtering


def _only(names: Collection[str], row: Row) -> Row:
    return {name: value for name, value in row.items() if name in names}


def _masked(masks: list[str], boundaries: bool, row: Row) -> Row:
    return with_masks_applied(row, masks, boundaries)
