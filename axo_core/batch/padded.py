"""Batches with one row a sample."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import default_data_collator

from axo_core.batch.batch import Batch
from axo_core.batch.collator import OWN_COLUMNS, PackedCollator, follows_tokens, stacked
from axo_core.batch.groups import padded_sides
from axo_core.data.example import Row
from axo_core.data.layouts import GROUP, SAMPLE, layout_of
from axo_core.labels import IGNORE


class PaddedCollator:
    """Pads samples on the right, labels and other per-token columns included, and can add `sample_ids` at once."""

    def __init__(self, pad_token_id: int = 0, adds_sample_ids: bool = False) -> None:
        self.pad_token_id, self.adds_sample_ids = pad_token_id, adds_sample_ids

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        if layout_of(rows[0]) is GROUP:
            raise ValueError("predict and compute_metrics need one row of logits a sample, which a scored group lacks.")
        if "input_ids" not in rows[0]:
            return default_data_collator(list(rows))
        if layout_of(rows[0]).is_group:
            batch = PackedCollator(self.pad_token_id)(rows)
            further = {name: stacked([row[name] for row in rows]) for name in rows[0] if name not in OWN_COLUMNS}
            return {**further, **padded_sides(batch, self.pad_token_id)}
        for row in rows:
            SAMPLE.sequences(row)  # names a malformed row
        defaults = [{"labels": _all_labels(row), "attention_mask": [1] * len(row["input_ids"])} for row in rows]
        rows = [{**default, **row} for default, row in zip(defaults, rows, strict=True)]
        batch = Batch({name: self._column(name, rows) for name in rows[0]})
        if "position_ids" in batch:
            _keep_boundaries(batch)
        if self.adds_sample_ids:
            real = pad_sequence([torch.as_tensor(row["attention_mask"]) for row in rows], True) != 0
            batch["sample_ids"] = torch.where(real, torch.arange(len(rows))[:, None], -1)
        return batch

    def _column(self, name: str, rows: Sequence[Row]) -> torch.Tensor | list[object]:
        if not all(follows_tokens(row[name], row["input_ids"]) for row in rows):
            return stacked([row[name] for row in rows])
        fill = {"input_ids": self.pad_token_id, "labels": IGNORE, "shift_labels": IGNORE}.get(name, 0)
        values = [torch.as_tensor(row[name]) for row in rows]
        return pad_sequence([value.long() if name in OWN_COLUMNS else value for value in values], True, fill)


def _all_labels(row: Row) -> torch.Tensor:
    ids = torch.as_tensor(row["input_ids"]).long()
    return ids.masked_fill(torch.as_tensor(row["attention_mask"]) == 0, IGNORE) if "attention_mask" in row else ids


def _keep_boundaries(batch: Batch) -> None:
    """Rows that arrive packed are isolated by their positions only if there is neither a mask nor a cache."""
    positions, real = batch["position_ids"], batch["attention_mask"] != 0
    restarts = (positions[:, 1:] <= positions[:, :-1]) & real[:, :-1]
    if (restarts & real[:, 1:]).any() and real[:, 0].all():
        batch["labels"][:, 1:][restarts] = IGNORE
        batch["use_cache"] = False
        del batch["attention_mask"]
