"""A batch's targets."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from axo_core.devices import to_device
from axo_core.labels import IGNORE, shift


def has_targets(batch: Mapping[str, Any]) -> bool:
    return isinstance(batch.get("shift_labels", batch.get("labels")), Tensor)


def targets_of(batch: Mapping[str, Any]) -> Tensor:
    """Each position's target. An edit to either `labels` or `shift_labels` counts."""
    labels, collated = batch.get("labels"), getattr(batch.get("segments", batch), "collated_targets", None)
    targets: Tensor = batch["shift_labels"] if "shift_labels" in batch else shift(batch["labels"])
    if "shift_labels" not in batch or labels is None or collated is None or labels.shape != collated.shape:
        return targets
    edits, positions = shift(labels), batch["position_ids"]
    edited = torch.where(edits != to_device(collated, labels.device), edits, targets)
    # No sample is trained to predict the next one's first token, whatever its label.
    return torch.where(shift(positions) > positions, edited, IGNORE)


def target_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    """Each target's log-probability in at least float32, and 0 at -100. `logits` is [*targets.shape, vocab_size]."""
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32)).flatten(0, -2)
    flat = targets.flatten().to(logits.device)
    return -torch.nn.functional.cross_entropy(wide, flat, reduction="none").view(targets.shape)


def labels_are_tokens(batch: Mapping[str, Any]) -> bool:
    """Whether each label is its own position's token, and not one that the user has shifted or masked."""
    if "segments" in batch or "labels" not in batch:
        return True
    labels, ids = batch["labels"], batch.get("input_ids")
    return ids is not None and labels.shape == ids.shape and bool(((labels == ids) | (labels == IGNORE)).all())
