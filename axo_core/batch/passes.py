"""Cuts a micro-batch into smaller ones whose losses add up to its own, so that memory need not set the batch size."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from axo_core.attention.segments import Segments
from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.collator import SHORTEST_ROW, varlen_keys
from axo_core.batch.sharding import tokens_at
from axo_core.data.example import Ints
from axo_core.data.layouts import common_length, has_length
from axo_core.labels import IGNORE


@dataclass
class Pass:
    """Some of a micro-batch's samples, and the tokens that they make the model compute.

    `is_divisible`: whether it holds more than one sample, group, or set that is kept together.
    """

    samples: list[int]
    tokens: int = 0
    is_divisible: bool = False


def plan_passes(batch: Batch, limit: float, together: str | None = None, unpadded: bool = False) -> list[Pass]:
    """Consecutive samples share a pass of at most `limit` tokens, as do all with one value in the column `together`.

    With `unpadded`, the model will not compute a padded batch's padding.
    """
    ids = _ids_of_samples(batch)
    labels = range(len(ids)) if together is None else np.asarray(batch[together]).tolist()
    sets: dict[str, list[int]] = {}
    for sample, label in zip(range(len(ids)), labels, strict=False):
        sets.setdefault(str(label), []).append(sample)

    def tokens_with(start: Pass, samples: list[int]) -> int:
        if not (batch.is_packed or unpadded):
            width = max(start.tokens // max(len(start.samples), 1), *(len(ids[sample]) for sample in samples))
            return width * (len(start.samples) + len(samples))
        neighbours = pairwise(start.samples[-1:] + samples) if batch.is_tree else ()
        shared = sum(common_length(ids[before], ids[sample]) for before, sample in neighbours)
        return start.tokens + sum(len(ids[sample]) for sample in samples) - shared

    passes = [Pass([])]
    for samples in sets.values():
        if passes[-1].samples and tokens_with(passes[-1], samples) > limit:
            passes.append(Pass([]))
        last = passes[-1]
        last.tokens, last.is_divisible = tokens_with(last, samples), bool(last.samples)
        last.samples += samples
    return passes


def select(batch: Batch, samples: Sequence[int]) -> Batch:
    """A batch of these samples. With none it has no target, and only keeps this rank in step with the others."""
    count = batch.segments.samples if batch.is_packed else len(batch.input_ids)
    if len(samples) == count > 0:
        return batch
    return select_packed(batch, samples) if batch.is_packed else _select_padded(batch, samples)


def _ids_of_samples(batch: Batch) -> list[Ints]:
    """Each sample's tokens. Padding counts only where it comes before the sample's end."""
    ids = batch.keyed_ids.cpu().numpy()
    if not batch.is_packed:
        return [row[:end] for row, end in zip(ids, _ends(batch), strict=True)]
    owners = batch["sample_ids"].cpu().numpy()
    sizes = np.bincount(owners[owners >= 0])
    return np.split(ids[owners >= 0], sizes.cumsum())[:-1]


def _ends(batch: Batch) -> list[int]:
    rows, width = batch.input_ids.shape
    mask = batch.get("attention_mask")
    if mask is None or mask.shape != (rows, width):
        return [width] * rows
    ends: list[int] = ((mask != 0) * torch.arange(1, width + 1, device=mask.device)).amax(1).tolist()
    return ends


def _select_padded(batch: Batch, samples: Sequence[int]) -> Batch:
    ends, rows = _ends(batch), list(samples) or [0]
    width = max(SHORTEST_ROW, *(ends[row] for row in rows))
    part = Batch({name: _of_samples(name, values, rows, len(ends)) for name, values in batch.items()})
    for name in (name for name in batch if batch.kind_of(name) is ColumnKind.TOKEN):
        part[name] = part[name][:, :width].contiguous()
    if "sample_ids" in part:
        numbers = torch.arange(len(rows), device=part.input_ids.device)[:, None] if samples else -1
        part["sample_ids"] = torch.where(part["sample_ids"] >= 0, numbers, -1)
    for name in () if samples else {"labels", "shift_labels"} & part.keys():
        part[name] = torch.full_like(part[name], IGNORE)
    return part


def select_packed(batch: Batch, samples: Sequence[int], dropped: Collection[int] = ()) -> Batch:
    """One row of these samples, without the `dropped` segments, none of which may be another's parent."""
    whole, targets = batch.segments, batch.targets
    new_number = {sample: number for number, sample in enumerate(samples)}
    owners = batch["sample_ids"].flatten()[whole.bounds[:-1]].tolist()
    kept = [segment for segment, owner in enumerate(owners) if owner in new_number and segment not in dropped]
    kept.sort(key=lambda segment: new_number[owners[segment]])
    new_segment = {segment: number for number, segment in enumerate(kept)}
    lengths = [whole.lengths[segment] for segment in kept]
    parents = [new_segment.get(whole.parents[segment], -1) for segment in kept]
    real = sum(lengths)
    padding = [SHORTEST_ROW] if real < SHORTEST_ROW else []
    spans = [torch.arange(whole.bounds[segment], whole.bounds[segment + 1]) for segment in kept]
    indices = torch.cat([*spans, torch.full((sum(padding),), whole.tokens)])

    scores = [whole.scores[sample] for sample in samples] if whole.scores else []
    resolved, part = Batch(batch, shift_labels=targets), Batch()
    for name, values in resolved.without(varlen_keys(whole)).items():
        kind = batch.kind_of(name)
        if kind in (ColumnKind.TOKEN, ColumnKind.TARGET):
            part[name] = tokens_at(resolved, name, indices)
        else:
            part[name] = _of_samples(name, values, list(samples) or [0], max(whole.samples, 1))
        if kind is ColumnKind.RESPONSE:
            part[name] = part[name][:, : max(map(len, scores), default=2)]
    numbers = torch.tensor([new_number[owners[segment]] for segment in kept] + [-1] * len(padding))
    part["sample_ids"] = numbers.repeat_interleave(torch.tensor(lengths + padding))[None].to(targets.device)
    if "labels" in batch:
        part["labels"] = pad(part["shift_labels"][:, :-1], (1, 0), value=IGNORE)
    segments = Segments(
        lengths + padding,
        parents + [-1] * len(padding),
        samples=len(samples),
        real_tokens=real,
        columns=whole.columns,
        collated_targets=part["shift_labels"].clone(),
        scores=scores,
    )
    segments.is_tree = whole.is_tree
    return Batch(part, segments=segments, **varlen_keys(segments))


def _of_samples(name: str, values: object, samples: list[int], count: int) -> object:
    if not isinstance(values, Tensor | list) or getattr(values, "ndim", 1) == 0:
        return values
    if not has_length(values, count):
        raise ValueError(
            f"The batch has `{name}`, which has no entry for each of its {count} samples, so it cannot run in several "
            "passes. Leave out max_tokens_per_pass and auto_find_batch_size, and lower the batch size."
        )
    return values[samples] if isinstance(values, Tensor) else [values[sample] for sample in samples]
