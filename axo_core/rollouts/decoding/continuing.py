"""A decoder that goes on from earlier turns. It computes only the tokens whose keys it was not given."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from axo_core.attention.blocks import Block, Blocks, Rule
from axo_core.attention.dispatch import attend, in_autocast_dtype
from axo_core.attention.segments import Segments
from axo_core.data.layouts import common_length
from axo_core.devices import to_device
from axo_core.model.patches.attention_function import PackedCall
from axo_core.rollouts.decoding.decoders import SharedPrefixDecoder
from axo_core.rollouts.decoding.prefix_cache import PrefixCache
from axo_core.rollouts.decoding.prefix_tree import Indices, PrefixTree, Prompt


@dataclass(frozen=True)
class Trace:
    """Where a finished batch's `cache` holds the keys of one sequence's tokens. It holds until the weights change."""

    cache: PrefixCache
    token_ids: Prompt
    slots: Indices


class ContinuingDecoder(SharedPrefixDecoder):
    """`traces` has an entry for each sequence: that of its last turn, or None."""

    def __init__(
        self, model: nn.Module, prompts: Sequence[Prompt], owners: Indices, steps: int, traces: Sequence[Trace | None]
    ) -> None:
        super().__init__(model, prompts, owners, steps)
        self.tree, self._traces = PrefixTree(prompts), traces

    def prefill(self) -> Tensor:
        tree = self.tree
        self.cache = PrefixCache(tree, self.owners, self.steps, self.device)
        earlier, slots = self._known_slots()
        self._traces = ()
        is_new = slots < 0
        new = np.flatnonzero(is_new)
        # The new tokens' keys come after the earlier caches', in the one list from which the tree takes its own.
        slots[new] = sum(cache.slots for cache in earlier) + np.arange(len(new))
        token_ids, positions = (
            to_device(np.array(row)[None, new], self.device) for row in (tree.token_ids, tree.positions)
        )
        blocks = Blocks(_block(tree, node, int(is_new[each.tokens].sum())) for node, each in enumerate(tree.nodes))
        call = _Continue(blocks, self.cache, earlier, to_device(slots, self.device))
        logits = self._run(call, token_ids, positions, to_device(np.searchsorted(new, tree.last_tokens), self.device))
        call.earlier = []  # the model's hooks keep their last call
        return logits.index_select(0, to_device(self.owners, self.device))

    def trace(self, sequence: int, token_ids: Sequence[int]) -> Trace:
        """After the last step. The model has not seen the last of the sequence's new `token_ids`."""
        prompt, seen = int(self.owners[sequence]), token_ids[:-1]
        slots = np.concatenate([self.tree.path(prompt), self.cache.own_slots(sequence)[: len(seen)]])
        return Trace(self.cache, (*self.prompts[prompt], *seen), slots)

    def _known_slots(self) -> tuple[list[PrefixCache], Indices]:
        """The earlier caches, and each of the tree's tokens' slot in them laid end to end, or -1."""
        slots = np.full(len(self.tree.token_ids), -1)
        starts: dict[PrefixCache, int] = {}
        for prompt, trace in zip(self.owners, self._traces, strict=True):
            if trace is not None:
                start = starts.setdefault(trace.cache, sum(cache.slots for cache in starts))
                known = common_length(trace.token_ids, self.prompts[prompt])
                slots[self.tree.path(prompt)[:known]] = start + trace.slots[:known]
        slots[self.tree.last_tokens] = -1  # their logits are needed
        return list(starts), slots


def _block(tree: PrefixTree, node: int, queries: int) -> Block:
    """A node's last tokens, which see it and its ancestors."""
    spans = []
    while node >= 0:
        spans.append((tree.nodes[node].tokens.start, tree.nodes[node].tokens.stop))
        node = tree.segments.parents[node]
    return Block(queries, tuple(reversed(spans)))


class _Continue(PackedCall):
    """A call on the tree's new tokens, which leaves the keys and values of the whole tree in the cache."""

    def __init__(self, blocks: Blocks, cache: PrefixCache, earlier: list[PrefixCache], slots: Tensor) -> None:
        super().__init__(
            Segments([block.queries for block in blocks]), torch.Size([1, blocks.queries]), None, frozenset()
        )
        self.blocks, self.cache, self.earlier, self.slots = blocks, cache, earlier, slots

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: Rule, sinks: Tensor | None) -> Tensor:
        query, key, value = in_autocast_dtype(query, key, value)
        held = [cache.held(len(self.cache.layers)) for cache in self.earlier]
        slots = self.slots.to(key.device)
        key, value = (torch.cat(parts).index_select(0, slots) for parts in zip(*held, (key, value), strict=True))
        self.cache.add_layer(key, value)
        return attend(query, key, value, self.blocks, rule, sinks)[0]
