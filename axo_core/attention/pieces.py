"""Lays blocks out for a variable-length kernel, which wants each sequence's queries and keys next to each other.

Samples lie so already. Where blocks share keys, something must be copied for the length of the call. Either each block
gets a copy of its keys, which suits a short prefix. Or all the queries that see a shared span are copied into one
sequence over it, which suits a long prefix with many branches. The plan that copies less is taken.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from axo_core.attention.blocks import Block, Span

_QUERY_COST = 4  # in keys: a query has more heads, and its outputs must be joined
_MOST_PADDING = 4  # for a kernel whose workspace is that of a padded batch: its size over the real tokens


class Piece(NamedTuple):
    """One sequence of a kernel's call. The causal rule and the window count from its last query and its last key."""

    queries: tuple[Span, ...]
    keys: tuple[Span, ...]
    causal: bool
    window: int | None

    @property
    def query_count(self) -> int:
        return sum(end - start for start, end in self.queries)

    @property
    def key_count(self) -> int:
        return sum(end - start for start, end in self.keys)


def plan_calls(blocks: list[Block], window: int | None, pads: bool) -> list[list[Piece]]:
    """The pieces of each call. With `pads`, pieces of very different lengths are kept apart."""
    placed, start = [], 0
    for block in blocks:
        placed.append(((start, start + block.queries), block.part_in_window(0, block.queries, window)))
        start += block.queries
    pieces = [_whole_piece(queries, block, window) for queries, block in placed]
    if not all(block.is_whole for block in blocks):
        pieces = min(pieces, _sharing_keys(placed, window), key=_cost)

    by_rule = defaultdict(list)
    for piece in pieces:
        by_rule[piece.causal, piece.window].append(piece)
    return [call for alike in by_rule.values() for call in (_by_length(alike) if pads else [alike])]


def _whole_piece(queries: Span, block: Block, window: int | None) -> Piece:
    if not block.causal:
        window = window + block.later_keys if window and block.is_narrowed_by(window) else None
    return Piece((queries,), block.keys, block.causal, window)


def _sharing_keys(placed: list[tuple[Span, Block]], window: int | None) -> list[Piece]:
    """A causal square for each block, and one piece for each span of keys that some blocks see in full."""
    pieces = []
    seen_in_full: list[tuple[Span, Span]] = []  # queries, and keys
    for queries, block in placed:
        if block.is_narrowed_by(window):
            pieces.append(_whole_piece(queries, block, window))
            continue
        shared = block.earlier_keys if block.causal else block.key_count
        seen_in_full += [(queries, keys) for keys in block.keys_between(0, shared)]
        if block.causal:
            pieces.append(Piece((queries,), block.keys_between(shared, block.key_count), True, window))

    cuts = sorted({bound for _, keys in seen_in_full for bound in keys})
    viewers = defaultdict(list)
    for queries, (start, end) in seen_in_full:
        for index in range(bisect_left(cuts, start), bisect_left(cuts, end)):
            viewers[cuts[index], cuts[index + 1]].append(queries)
    return pieces + [Piece(tuple(queries), (keys,), False, None) for keys, queries in viewers.items()]


def _cost(pieces: Iterable[Piece]) -> int:
    return sum(_QUERY_COST * piece.query_count + piece.key_count for piece in pieces)


def _by_length(pieces: list[Piece]) -> list[list[Piece]]:
    """Each call's longest piece is under a quarter of the last call's, so 8,192 tokens never take more than 7 calls."""
    lengths = [piece.query_count for piece in pieces]
    if len(lengths) * max(lengths) <= _MOST_PADDING * sum(lengths):
        return [pieces]  # in their own order, which may need no copy
    calls: list[list[Piece]] = []
    longest = real = 0
    for piece in sorted(pieces, key=lambda piece: -piece.query_count):
        real += piece.query_count
        if not calls or (len(calls[-1]) + 1) * longest > _MOST_PADDING * real:
            calls.append([])
            longest = real = piece.query_count
        calls[-1].append(piece)
    return calls
