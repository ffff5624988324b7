"""Batches with one row a sample, and a packed batch's groups as such rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import default_data_collator

from axo_core.batch.batch import Batch
from axo_core.batch.collator import OWN_COLUMNS, PackedCollator, follows_tokens, stacked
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


def last_segments(batch: Batch) -> list[list[int]]:
    """For each sample or group, the segment that each of its sequences ends with. The rows must be whole."""
    segments = batch.segments
    groups: list[list[int]] = [[] for _ in range(segments.samples)]
    for index, owner in enumerate(batch["sample_ids"].flatten()[segments.bounds[:-1]].tolist()):
        if owner >= 0 and index not in segments.parents[index + 1 : index + 2]:
            groups[owner].append(index)
    return groups


def sequence_indices(batch: Batch) -> list[list[Tensor]]:
    """For each group, each sequence's flat indices in the batch. A batch with no group gives one filler sequence."""
    segments = batch.segments
    if batch.is_shard:
        raise ValueError("Padded pairs need whole rows, but sequence_parallel_degree splits them between ranks.")
    spans = torch.arange(segments.tokens, device=batch.input_ids.device).split(segments.lengths)

    def whole(end: int) -> Tensor:
        return spans[end] if segments.parents[end] < 0 else torch.cat([spans[segments.parents[end]], spans[end]])

    return [list(map(whole, ends)) for ends in last_segments(batch)] or [[spans[0]]]


def padded_sides(batch: Batch, pad_token: int = 0) -> dict[str, Tensor]:
    """The pairs of a packed batch in the columns of `PairLayout`, one row a pair."""
    ids, roles = batch.input_ids.flatten(), batch["pair_roles"].flatten()
    labels = torch.where(roles != 0, batch["shift_labels"].flatten(), IGNORE) if batch.segments.samples else ids
    pairs, columns = sequence_indices(batch), {}
    for prefix, side in (("", 0), ("rejected_", -1)):
        indices = [pair[side] for pair in pairs]
        columns[prefix + "input_ids"] = pad_sequence([ids[p] for p in indices], True, pad_token)
        columns[prefix + "attention_mask"] = pad_sequence([torch.ones_like(p) for p in indices], True, 0)
        targets = pad_sequence([labels[p[:-1]] for p in indices], True, IGNORE)
        columns[prefix + "labels"] = torch.nn.functional.pad(targets, (1, 0), value=IGNORE)
    return {**columns, "prompt_attention_mask": prompt_mask(columns["labels"], columns["rejected_labels"])}


def prompt_mask(labels: Tensor, rejected_labels: Tensor) -> Tensor:
    """1 on the tokens before either response starts, shaped as `labels`: [pairs, tokens]."""
    starts = [(side != IGNORE).int().argmax(1, keepdim=True) for side in (labels, rejected_labels)]
    return (torch.arange(labels.shape[1], device=labels.device) < torch.minimum(*starts)).long()


def group_keys(batch: Batch) -> list[int]:
    """A hash of each group's tokens and images, and of its responses' targets. The rows must be whole."""
    ids, positions, targets, roles, owners = (
        batch[name].flatten().cpu().numpy()
        for name in ("input_ids", "position_ids", "shift_labels", "pair_roles", "sample_ids")
    )
    columns = [ids, positions, np.where(roles > 0, targets, IGNORE), roles]
    if batch.has_images:
        columns += np.divmod(batch["image_ids"].flatten().cpu().numpy(), 2**32)
    content = np.stack(columns, 1).astype("<i4")[owners >= 0]
    parts = np.split(content, np.flatnonzero(np.diff(owners[owners >= 0])) + 1)
    return [xxhash.xxh3_64_intdigest(part.tobytes()) for part in parts if len(part)]
