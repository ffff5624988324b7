"""Lays prompts out in one row, with each distinct prefix once."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from axo_core.attention.segments import Segments
from axo_core.data.layouts import common_length

Prompt = tuple[int, ...]
Indices = NDArray[np.int64]


class Node(NamedTuple):
    """A run of the row's tokens, and the prompts that hold it."""

    tokens: range
    prompts: range


class PrefixTree:
    """The tree of some sorted prompts, depth first. So a subtree's tokens lie together, as its prompts do.

    Attributes:
        token_ids, positions: the row.
        last_tokens: for each prompt, where its last token lies in the row.
    """

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self.prompts = prompts
        self.nodes: list[Node] = []
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self.last_tokens = [0] * len(prompts)
        self._parents: list[int] = []
        self._add_children(range(len(prompts)), depth=0, parent=-1)
        self.segments = Segments([len(node.tokens) for node in self.nodes], self._parents)

    def path(self, prompt: int) -> Indices:
        """Where this prompt's tokens lie in the row."""
        own = (node.tokens for node in self.nodes if int(prompt) in node.prompts)
        return np.concatenate([np.arange(tokens.start, tokens.stop) for tokens in own])

    def _add_children(self, members: Sequence[int], depth: int, parent: int) -> None:
        """`members` are prompts that share their first `depth` tokens, and go on after them."""
        for _, group in groupby(members, key=lambda index: self.prompts[index][depth]):
            indices = list(group)
            first, last = indices[0], indices[-1]
            end = common_length(self.prompts[first], self.prompts[last])
            start = len(self.token_ids)
            self.token_ids += self.prompts[first][depth:end]
            self.positions += range(depth, end)
            self.nodes.append(Node(range(start, len(self.token_ids)), range(first, last + 1)))
            self._parents.append(parent)
            for index in indices:
                self.last_tokens[index] = len(self.token_ids) - 1
            longer = [index for index in indices if len(self.prompts[index]) > end]
            self._add_children(longer, end, len(self.nodes) - 1)
