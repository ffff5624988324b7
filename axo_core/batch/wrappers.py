"""Collators that wrap another one."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from axo_core.batch.batch import Batch
from axo_core.batch.collator import PackedCollator
from axo_core.batch.dataset import Bin
from axo_core.batch.prefix_sharing import share_real_tokens
from axo_core.data.example import Row
from axo_core.data.layouts import COLUMNS, has_length, layout_of

Collator = Callable[[Any], Batch]  # of a list of rows or of bins. A user's may return any mapping


class RepackingCollator:
    """Lets a collator that was written for a list of samples serve bins: its batch is unpadded and packed."""

    def __init__(self, collator: Collator, packer: PackedCollator) -> None:
        self.collator, self.packer = collator, packer

    def __call__(self, bins: Sequence[Sequence[Row]]) -> Batch:
        rows = [row for group in bins for row in group]
        example = getattr(bins[0], "example", None)
        if not rows and example is None:
            return self.packer(bins)
        samples = rows or [cast(Row, example)]
        batch = Batch.of(self.collator(samples))
        if batch.is_packed:  # it packs by itself
            return batch if rows else Batch.of(self.collator(bins))
        made = iter(_checked_rows(batch, samples))
        packed = self.packer([Bin(next(made) for _ in group) for group in bins] if rows else [Bin(example=next(made))])
        return Batch({name: value for name, value in batch.items() if _is_single(value)} | packed)


def _is_single(value: object) -> bool:
    """Whether it is one value for the whole batch, such as a flag, and so does not depend on the layout."""
    return getattr(value, "ndim", None) == 0 or isinstance(value, bool | int | float | str | None)


def _checked_rows(batch: Batch, originals: Sequence[Row]) -> list[Row]:
    if len(batch.get("input_ids", ())) != len(originals):
        raise ValueError(
            "With packing, pairs or sequence parallelism a data_collator must return one row of `input_ids` a sample. "
            "Leave data_collator out, or subclass axo_core.PackedCollator."
        )
    rows = rows_of(batch)
    for name in (name for name, value in batch.items() if name not in rows[0] and not _is_single(value)):
        raise ValueError(
            f"The data_collator returns `{name}`, which has no entry for each of its {len(rows)} samples, so it cannot "
            "be packed. Train on padded batches, with sample_packing=False and the objective sft."
        )
    for row, original in zip(rows, originals, strict=True):
        for name in ("input_ids", "rejected_input_ids"):
            mask = name.replace("input_ids", "attention_mask")
            if name in row and mask not in row and len(row[name]) > len(original.get(name, row[name])):
                raise ValueError(f"The data_collator pads `{name}` but returns no `{mask}`, so it cannot be packed.")
        if layout_of(original).is_group and not layout_of(row).is_group:
            raise ValueError(f"The data_collator loses a pair's columns; it must keep {', '.join(COLUMNS)}.")
    return rows


def rows_of(batch: Batch) -> list[Row]:
    """A padded batch, one row a sample."""
    count = len(batch["input_ids"])
    return [{name: values[i] for name, values in batch.items() if has_length(values, count)} for i in range(count)]


class RowMap:
    """Changes each row before a collator gets it, in a list of samples or of bins."""

    def __init__(self, collator: Collator, edit: Callable[[Row], Row]) -> None:
        self.collator, self.edit = collator, edit

    def __call__(self, items: Sequence[object]) -> Batch:
        return self.collator([self._edited(item) for item in items])

    def _edited(self, item: object) -> Any:
        if isinstance(item, Mapping):
            return self.edit(item)
        if isinstance(item, list) and all(isinstance(row, Mapping) for row in item):
            return Bin(map(self.edit, item), self._edited(getattr(item, "example", None)))
        return item


class WithCapacity:
    """Notes on each packed batch how many tokens its bins could have held, and whether they are trees."""

    def __init__(self, collator: Collator, capacity: int, trees: bool = False) -> None:
        self.collator, self.capacity, self.trees = collator, capacity, trees

    def __call__(self, bins: Sequence[Sequence[Row]]) -> Batch:
        batch = Batch.of(self.collator(bins))
        batch["segments"] = segments = batch.segments.changed(is_tree=self.trees)
        computed = len(share_real_tokens(batch).tokens) if self.trees else segments.tokens
        segments.capacity = max(self.capacity, computed)
        segments.saved_tokens = max(0, segments.real_tokens - computed)
        return batch
