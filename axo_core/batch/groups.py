"""Converts a packed batch of groups to padded rows, one for each response with its prompt."""

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from axo_core.batch.batch import Batch
from axo_core.labels import IGNORE


def sequence_indices(batch: Batch) -> list[list[Tensor]]:
    """For each group, each sequence's flat indices in the batch. A batch with no group gives one filler sequence."""
    segments = batch.segments
    if batch.is_shard:
        raise ValueError("Padded pairs need whole rows, but sequence_parallel_degree splits them between ranks.")
    owners = batch["sample_ids"].flatten()[segments.bounds[:-1]].tolist()
    spans = torch.arange(segments.tokens, device=batch.input_ids.device).split(segments.lengths)
    groups: list[list[Tensor]] = [[] for _ in range(segments.samples)]
    for index, (owner, parent) in enumerate(zip(owners, segments.parents, strict=True)):
        if owner >= 0 and index not in segments.parents[index + 1 : index + 2]:
            groups[owner].append(spans[index] if parent < 0 else torch.cat([spans[parent], spans[index]]))
    return groups or [[spans[0]]]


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
    """A hash of each group's tokens and of its responses' targets. The rows must be whole."""
    ids, positions, targets, roles, owners = (
        batch[name].flatten().cpu().numpy()
        for name in ("input_ids", "position_ids", "shift_labels", "pair_roles", "sample_ids")
    )
    content = np.stack([ids, positions, np.where(roles > 0, targets, IGNORE), roles], 1).astype("<i4")[owners >= 0]
    parts = np.split(content, np.flatnonzero(np.diff(owners[owners >= 0])) + 1)
    return [xxhash.xxh3_64_intdigest(part.tobytes()) for part in parts if len(part)]
