"""What a layer's attention does beyond being causal, and how that narrows the blocks."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from axo_core.attention.segments import Block


@dataclass(frozen=True)
class Rule:
    """One layer's attention.

    Attributes:
        window: a token sees only the last `window` tokens, itself included.
        chunk: a token sees only tokens whose position // `chunk` equals its own.
    """

    scale: float | None = None
    window: int | None = None
    chunk: int | None = None
    softcap: float | None = None
    dropout: float = 0.0


def cut_at_chunks(blocks: Iterable[Block], chunk: int | None) -> list[Block]:
    """Blocks that need no chunk rule. A block's first key is at position 0, so a key's index is its position."""
    if chunk is None:
        return list(blocks)
    parts = []
    for block in blocks:
        keys = block.key_count
        first = keys - block.queries
        for start, end in pairwise([first, *range((first // chunk + 1) * chunk, keys, chunk), keys]):
            parts.append(block.part(start - first, end - first, skipped_keys=start // chunk * chunk))
    return parts


def cut_into_tiles(block: Block, tile: int, window: int | None) -> list[Block]:
    """Blocks of at most `tile` queries, each without the keys that `window` hides from all its queries."""
    earlier = block.key_count - block.queries
    return [
        block.part(start, min(start + tile, block.queries), max(0, earlier + start + 1 - window) if window else 0)
        for start in range(0, block.queries, tile)
    ]
