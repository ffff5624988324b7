"""Cuts a packed batch into the parts that the ranks of a group hold."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from axo_core.attention.segments import VARLEN_KEYS, Segments
from axo_core.labels import IGNORE
from axo_core.parallel.schemes import AllGather, Ulysses

_FILLS = {"shift_labels": IGNORE, "sample_ids": -1}
# These describe whole rows. A shard's `labels` could not be shifted, and stock isolation would be wrong on it.
_WHOLE_ROW_KEYS = ("labels", "attention_mask", *VARLEN_KEYS)


def shard_batch(batch: Mapping[str, Any], group: Any, scheme: str) -> dict[str, Any]:
    """This rank's share of `batch`, as one row. Per-sample columns stay whole."""
    whole: Segments = batch["segments"]
    degree, rank = group.size(), group.rank()
    # Two tokens a rank at least: one would look like a decoding step to a model.
    padding = max(2, -(-whole.tokens // degree)) * degree - whole.tokens
    extra = [padding] if padding else []
    padded = Segments(
        whole.lengths + extra, whole.parents + [-1] * len(extra), samples=whole.samples, scores=whole.scores
    )
    exchange = (Ulysses if scheme == "ulysses" else AllGather)(padded, group)

    def share(name: str, values: Tensor) -> Tensor:
        flat = values.flatten(0, 1)
        fill = flat.new_full((padding, *flat.shape[1:]), _FILLS.get(name, 0))
        return torch.cat([flat, fill])[exchange.places.to(flat.device)].unsqueeze(0)

    shape = batch["input_ids"].shape
    shard = {
        # A subclass of the collator may have added columns, which are known by their shape alone.
        name: share(name, values) if _is_per_token(name, values, shape, whole) else values
        for name, values in batch.items()
        if name not in _WHOLE_ROW_KEYS
    }
    capacity = whole.capacity // degree + (rank < whole.capacity % degree)
    real = int((shard["sample_ids"] >= 0).sum())
    part = padded.relaid(exchange.blocks, len(exchange.places), exchange=exchange, capacity=capacity, real_tokens=real)
    return {**shard, "segments": part}


def _is_per_token(name: str, values: Any, shape: torch.Size, segments: Segments) -> bool:
    return isinstance(values, Tensor) and values.shape[:2] == shape and segments.columns.get(name, True)
