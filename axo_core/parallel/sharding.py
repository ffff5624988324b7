"""Cuts a packed batch into the parts that the ranks of a group hold."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from axo_core.attention.segments import VARLEN_KEYS, Block, Segments
from axo_core.labels import IGNORE
from axo_core.parallel.schemes import AllGather, Ulysses

_FILLS = {"shift_labels": IGNORE, "sample_ids": -1}
# These describe whole rows. A shard's `labels` could not be shifted, and stock isolation would be wrong on it.
_WHOLE_ROW_KEYS = ("labels", "attention_mask", *VARLEN_KEYS)


def shard_batch(batch: Mapping[str, Any], group: Any, scheme: str, tree: Any = None) -> dict[str, Any]:
    """This rank's share of `batch`, as one row. Per-sample columns stay whole.

    With `tree`, a `SharedRow`, the ranks share its tokens. Each gets the batch's tokens that its own stand for.
    """
    whole: Segments = batch["segments"]
    degree, rank, computed = group.size(), group.rank(), whole if tree is None else tree.segments
    # Two tokens a rank at least: one would look like a decoding step to a model.
    padding = max(2, -(-computed.tokens // degree)) * degree - computed.tokens
    extra = [padding] if padding else []
    padded = Segments(
        whole.lengths + extra, whole.parents + [-1] * len(extra), samples=whole.samples, scores=whole.scores
    )
    end = computed.tokens + padding
    padded = padded.relaid([*computed.blocks, *(Block(size, ((end - size, end),)) for size in extra)], end)
    exchange = (Ulysses if scheme == "ulysses" else AllGather)(padded, group)

    def share(name: str, places: Tensor) -> Tensor:
        """A place past the end is padding."""
        flat = batch[name].flatten(0, 1)
        fill = flat.new_full((1, *flat.shape[1:]), _FILLS.get(name, 0))
        return torch.cat([flat, fill])[places.clamp(max=len(flat)).to(flat.device)].unsqueeze(0)

    places = exchange.places
    facts: dict[str, Any] = {}
    if tree is not None:
        origins = pad(torch.from_numpy(tree.tokens), (0, padding), value=whole.tokens)[places]
        own = torch.full((end,), -1).index_copy(0, places, torch.arange(len(places)))[tree.places]
        real = (batch["sample_ids"].flatten().cpu() >= 0).nonzero()[:, 0]
        places, own = pad(real[own >= 0], (0, 1), value=whole.tokens), own[own >= 0]
        inputs = {name: share(name, origins) for name in ("input_ids", "position_ids")}
        facts = {"is_tree": True, "saved_tokens": len(own) - len(own.unique()), "shared": (inputs, own.numpy())}
    shape = batch["input_ids"].shape
    shard = {
        # A subclass of the collator may have added columns, which are known by their shape alone.
        name: share(name, places) if _is_per_token(name, values, shape, whole) else values
        for name, values in batch.items()
        if name not in _WHOLE_ROW_KEYS
    }
    facts["capacity"] = whole.capacity // degree + (rank < whole.capacity % degree)
    facts["real_tokens"] = int((shard["sample_ids"] >= 0).sum())
    facts["columns"] = whole.columns
    return {**shard, "segments": padded.relaid(exchange.blocks, len(exchange.places), exchange=exchange, **facts)}


def _is_per_token(name: str, values: Any, shape: torch.Size, segments: Segments) -> bool:
    return isinstance(values, Tensor) and values.shape[:2] == shape and segments.columns.get(name, True)
