"""What attention works from: runs of queries with the keys that they see, and each layer's rule."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeVar, cast

Span = tuple[int, int]
T = TypeVar("T")


class Block(NamedTuple):
    """The next `queries` tokens, and the spans of keys that they see.

    In a causal block the queries are the last of the keys, and each sees the keys up to itself. In any other, each
    sees all the keys. There, the queries need be among the keys only under a window, which still limits how far a
    query looks back, or under a chunk rule. They are then the last but for `later_keys`.
    """

    queries: int
    keys: tuple[Span, ...]
    causal: bool = True
    later_keys: int = 0

    @property
    def key_count(self) -> int:
        return sum(end - start for start, end in self.keys)

    @property
    def earlier_keys(self) -> int:
        """The number of keys before the first query."""
        return self.key_count - self.later_keys - self.queries

    @property
    def is_whole(self) -> bool:
        """Whether it is causal and sees nothing but itself, as a sample does."""
        return self.causal and self.queries == self.key_count

    def is_narrowed_by(self, window: int | None) -> bool:
        return window is not None and self.key_count - self.later_keys > window

    def keys_between(self, first: int, last: int) -> tuple[Span, ...]:
        """The spans of its keys number `first` to `last`."""
        spans, seen = [], 0
        for start, end in self.keys:
            low, high = max(start, start + first - seen), min(end, start + last - seen)
            if low < high:
                spans.append((low, high))
            seen += end - start
        return tuple(spans)

    def part(self, first: int, last: int, skipped_keys: int = 0, key_limit: int | None = None) -> "Block":
        """The block of queries `first` to `last`, with its keys from number `skipped_keys` up to `key_limit`."""
        end_of_queries = self.earlier_keys + last
        stop = end_of_queries if self.causal else min(self.key_count, key_limit or self.key_count)
        return Block(last - first, self.keys_between(skipped_keys, stop), self.causal, stop - end_of_queries)

    def part_in_window(self, first: int, last: int, window: int | None) -> "Block":
        """The block of queries `first` to `last`, without the keys that `window` hides from them all."""
        return self.part(first, last, max(0, self.earlier_keys + first + 1 - window) if window else 0)


class Blocks:
    """The blocks of one forward pass. Layers that are given the same object share the plans that are made from it.

    Attributes:
        backends: a description of each backend that has attended over them.
    """

    def __init__(self, blocks: Iterable[Block]) -> None:
        self._blocks = [block for block in blocks if block.queries]
        for block in self._blocks:
            is_ordered = all(0 <= start <= end for start, end in block.keys)
            if not is_ordered or block.key_count < (block.queries if block.causal else 1):
                raise ValueError(
                    f"{block} has too few keys. A block needs a span (start, end) of at least one key, and a causal "
                    "block's keys end with one for each of its queries."
                )
        self.queries = sum(block.queries for block in self._blocks)
        self.end_of_keys = max((end for block in self._blocks for _, end in block.keys), default=0)
        self.reach = max((block.key_count - block.later_keys for block in self._blocks), default=0)
        self.are_whole = all(block.is_whole for block in self._blocks)
        self.backends: set[str] = set()
        self._derived: dict[Hashable, object] = {}

    def __iter__(self) -> Iterator[Block]:
        return iter(self._blocks)

    def once(self, key: Hashable, derive: Callable[[], T]) -> T:
        """`derive()`, computed by the first layer that asks for `key`."""
        if key not in self._derived:
            self._derived[key] = derive()
        return cast(T, self._derived[key])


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
        first = block.earlier_keys
        last = first + block.queries
        for start, end in pairwise([first, *range((first // chunk + 1) * chunk, last, chunk), last]):
            chunk_start = start // chunk * chunk
            parts.append(block.part(start - first, end - first, chunk_start, chunk_start + chunk))
    return parts


def cover_in_order(spans: Iterable[Span], tokens: int) -> bool:
    """Whether the spans take each of so many tokens once, just as they lie."""
    position = 0
    for start, end in spans:
        if start != position:
            return False
        position = end
    return position == tokens
