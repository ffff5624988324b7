"""Prefix sharing: lays a batch out again with only the tokens that its targets depend on.

Samples with a common prefix, such as a system prompt, have the same hidden states there, so it is computed once.
Tokens after a sample's last target affect no target, and are left out.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from axo_core.attention.blocks import Block, Span
from axo_core.attention.segments import Segments
from axo_core.batch.batch import Batch
from axo_core.data.example import Ints
from axo_core.data.layouts import common_length

# A shorter common prefix saves less than the masked attention and the copied keys cost.
_SHORTEST_SHARED = 8
_LEAST_SAVING = 0.02


class SharedRow(NamedTuple):
    """`tokens` are the old indices of the new row's tokens, and `indices` the new ones of those that are needed."""

    segments: Segments
    tokens: Ints
    indices: Ints


def share_prefixes(segments: Segments, ids: Ints, positions: Ints, needed: NDArray[np.bool_]) -> SharedRow | None:
    """The shorter layout, or None where it would save next to nothing, as a tree never does. Arrays are [tokens]."""
    content = np.stack([ids, positions], axis=1).astype(np.int64)
    sequences, start = [], 0
    for block in segments.blocks:
        own = np.flatnonzero(needed[start : start + block.queries])
        start += block.queries
        if len(own):
            keys = np.concatenate([np.arange(*span) for span in block.keys])
            sequences.append(keys[: len(keys) - block.queries + own[-1] + 1])
    # In sorted order, a sequence has its longest common prefix with the one before it.
    sequences.sort(key=lambda sequence: content[sequence].tobytes())

    new_index = np.empty(len(ids), dtype=np.int64)
    tokens, blocks, count = [], [], 0
    before = path = np.empty(0, dtype=np.int64)
    for sequence in sequences:
        shared = common_length(content[before], content[sequence])
        shared = shared if shared >= _SHORTEST_SHARED or segments.is_tree else 0
        fresh = len(sequence) - shared
        before, path = sequence, np.concatenate([path[:shared], np.arange(count, count + fresh)])
        new_index[sequence] = path
        if fresh:
            tokens.append(sequence[shared:])
            blocks.append(Block(fresh, _spans(path)))
            count += fresh
    if not (segments.is_tree or 2 <= count <= (1 - _LEAST_SAVING) * len(ids)):
        return None
    while count < 2:  # one token would look like a decoding step
        tokens.append(np.zeros(1, np.int64))
        blocks.append(Block(1, ((count, count + 1),)))
        count += 1
    return SharedRow(segments.relaid(blocks, count), np.concatenate(tokens), new_index[needed])


def share_real_tokens(batch: Batch) -> SharedRow:
    """A tree's distinct prefixes, which are what the sampler counts. The batch is on the host."""
    columns = (batch.keyed_ids, batch["position_ids"], batch["sample_ids"])
    ids, positions, owners = (column.flatten().cpu().numpy() for column in columns)
    shared = share_prefixes(batch.segments, ids, positions, owners >= 0)
    assert shared is not None
    return shared


def _spans(indices: Ints) -> tuple[Span, ...]:
    runs = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return tuple((int(run[0]), int(run[-1]) + 1) for run in runs)
