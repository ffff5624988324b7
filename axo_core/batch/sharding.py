"""Cuts a packed batch into the parts that the ranks of a replica hold, under sequence parallelism."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from axo_core.attention.blocks import Block
from axo_core.attention.segments import VARLEN_KEYS, Segments
from axo_core.batch.batch import Batch, ColumnKind
from axo_core.batch.prefix_sharing import share_real_tokens
from axo_core.labels import IGNORE
from axo_core.parallel.ranks import Ranks
from axo_core.parallel.schemes import AllGather, Ulysses

_FILLS = {"shift_labels": IGNORE, "sample_ids": -1}
# These describe whole rows. A shard's `labels` could not be shifted, and stock isolation would be wrong on it.
_WHOLE_ROW_KEYS = ("labels", "attention_mask", *VARLEN_KEYS)


@dataclass(frozen=True)
class TreeShard:
    """In a tree's shard: the `inputs` that the model is given, and each of the shard's tokens' index in those."""

    inputs: dict[str, Tensor]
    indices: Tensor


def shard_batch(batch: Batch, ranks: Ranks) -> Batch:
    """This rank's share of `batch`, as one row. Per-sample columns stay whole.

    Of a tree, the ranks share the distinct tokens. Each gets the batch's tokens that its own stand for.
    """
    if ranks.sequence_degree == 1 or not batch.is_packed:
        return batch
    if batch.has_images:
        raise ValueError("Images cannot be split between ranks. Set sequence_parallel_degree=1.")
    batch, whole, group = Batch(batch, shift_labels=batch.targets), batch.segments, ranks.sequence_group
    tree = share_real_tokens(batch) if batch.is_tree else None
    computed = whole if tree is None else tree.segments
    padded = _padded(whole, computed, group.size())
    exchange = (Ulysses if ranks.scheme == "ulysses" else AllGather)(padded, group)
    segments = padded.relaid(
        exchange.blocks, len(exchange.indices), exchange=exchange, columns=whole.columns, whole=batch
    )

    indices = exchange.indices
    if tree is not None:
        origins = pad(torch.from_numpy(tree.tokens), (0, padded.tokens - computed.tokens), value=whole.tokens)[indices]
        local = torch.full((padded.tokens,), -1).index_copy(0, indices, torch.arange(len(indices)))[tree.indices]
        real = (batch["sample_ids"].flatten().cpu() >= 0).nonzero()[:, 0]
        indices, local = pad(real[local >= 0], (0, 1), value=whole.tokens), local[local >= 0]
        inputs = {name: tokens_at(batch, name, origins) for name in ("input_ids", "position_ids")}
        segments.is_tree, segments.shared = True, TreeShard(inputs, local)
        segments.saved_tokens = len(local) - len(local.unique())

    shard = batch.without(_WHOLE_ROW_KEYS)
    by_token = [name for name in shard if batch.kind_of(name) in (ColumnKind.TOKEN, ColumnKind.TARGET)]
    shard.update({name: tokens_at(batch, name, indices) for name in by_token}, segments=segments)
    segments.capacity = whole.capacity // group.size() + (group.rank() < whole.capacity % group.size())
    segments.real_tokens = int((shard["sample_ids"] >= 0).sum())
    return shard


def _padded(whole: Segments, computed: Segments, degree: int) -> Segments:
    """`computed` with a segment of padding, so that each rank gets as many tokens."""
    share = max(2, -(-computed.tokens // degree))  # one token would look like a decoding step to a model
    end = share * degree
    padding = [end - computed.tokens] if end > computed.tokens else []
    lengths, parents = whole.lengths + padding, whole.parents + [-1] * len(padding)
    blocks = [*computed.blocks, *(Block(size, ((end - size, end),)) for size in padding)]
    return Segments(lengths, parents, samples=whole.samples, scores=whole.scores).relaid(blocks, end)


def tokens_at(batch: Batch, name: str, indices: Tensor) -> Tensor:
    """A column at these flat indices, [1, indices, ...]. An index past the end gives padding."""
    flat = batch[name].flatten(0, 1)
    fill = flat.new_full((1, *flat.shape[1:]), _FILLS.get(name, 0))
    return torch.cat([flat, fill])[indices.clamp(max=len(flat)).to(flat.device)].unsqueeze(0)
