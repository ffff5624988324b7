"""The two ways for ranks that each hold part of a row to attend over all of it."""

import math
from itertools import chain

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from axo_core.attention.blocks import Block, Span
from axo_core.attention.segments import Attend, Segments
from axo_core.devices import to_device
from axo_core.parallel.collectives import all_gather, all_to_all

SCHEMES = ("auto", "ulysses", "allgather")


def choose_scheme(scheme: str, degree: int, heads: int, key_heads: int) -> str:
    """Resolve `auto` to the scheme that moves fewer bytes, among those that fit the model's heads."""
    if heads % degree == 0:
        ulysses_cost = (2 * heads + 2 * math.lcm(key_heads, degree)) / degree
        cheaper = "ulysses" if ulysses_cost <= 2 * key_heads else "allgather"
        return cheaper if scheme == "auto" else scheme
    if scheme == "ulysses":
        raise ValueError(
            f"sequence_parallel_scheme='ulysses' deals attention heads to ranks, but the model's {heads} heads do not "
            f"divide by sequence_parallel_degree={degree}. Use 'allgather' or 'auto'."
        )
    return "allgather"


class Ulysses:
    """Each rank trades its tokens of all heads for all tokens of its share of the heads, and back."""

    def __init__(self, segments: Segments, group: ProcessGroup) -> None:
        self.group, self.degree, self.rank = group, group.size(), group.rank()
        share = segments.tokens // self.degree
        self.indices = torch.arange(self.rank * share, (self.rank + 1) * share)
        self.blocks = segments.blocks

    def __call__(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        copies = math.lcm(key.shape[1], self.degree) // key.shape[1]
        if copies > 1:
            key, value = (x.repeat_interleave(copies, dim=1) for x in (key, value))
        query, key, value = (
            all_to_all(x.unflatten(1, (self.degree, -1)).transpose(0, 1), self.group).flatten(0, 1)
            for x in (query, key, value)
        )
        output = attend(query, key, value, None if sinks is None else sinks.chunk(self.degree)[self.rank])
        return all_to_all(output.unflatten(0, (self.degree, -1)), self.group).transpose(0, 1).flatten(1, 2)


class AllGather:
    """Each rank keeps its queries and gathers all keys and values, for the forward pass and again for the backward."""

    def __init__(self, segments: Segments, group: ProcessGroup) -> None:
        self.group, self.segments = group, segments
        hands = deal_queries(segments.blocks, group.size())
        indices = [torch.cat([torch.arange(*span) for span, _ in hand]) for hand in hands]
        self.indices = indices[group.rank()]
        self.blocks = [block for _, block in hands[group.rank()]]
        self._row_order = torch.cat(indices).argsort()

    def __call__(self, attend: Attend, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        return attend(query, key, value, sinks, gather_keys=self._gather)

    def _gather(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        order = self.segments.once(("row order", key.device), lambda: to_device(self._row_order, key.device))
        both = all_gather(torch.cat([key, value], -1), self.group).index_select(0, order)
        key, value = both.split([key.shape[-1], value.shape[-1]], -1)
        return key, value


def deal_queries(blocks: list[Block], degree: int) -> list[list[tuple[Span, Block]]]:
    """Give each rank as many queries, and about as much causal work: its spans of the row, each with its block.

    A long block is cut into 2 × degree parts, and a rank takes one part from the start and its mirror from the end.
    Short blocks cost little attention, so they and the long blocks' remainders only even out the counts.
    """
    total = sum(block.queries for block in blocks)
    hands: list[list[tuple[Span, Block]]] = [[] for _ in range(degree)]
    leftovers, start = [], 0
    for block in blocks:
        part = block.queries // (2 * degree) if block.queries * 8 * degree >= total else 0
        rest = block.queries - 2 * degree * part
        leftovers.append((start, block, rest))
        for number, rank in enumerate(chain(range(degree), reversed(range(degree))) if part else ()):
            first = rest + number * part
            hands[rank].append(((start + first, start + first + part), block.part(first, first + part)))
        start += block.queries
    share = sum(rest for _, _, rest in leftovers) // degree
    dealt = 0
    for start, block, rest in leftovers:
        first = 0
        while first < rest:
            last = min(rest, first + share - dealt % share)
            hands[dealt // share].append(((start + first, start + last), block.part(first, last)))
            dealt, first = dealt + last - first, last
    return [sorted(hand) for hand in hands]
