"""Keys and values for decoding: the prompts' are held once, as a tree, and each sequence holds only its new tokens'.

A query attends to its own keys and to each piece of the tree apart, and the results are joined by their log-sum-exp.
All the sequences under a prefix read it in one matmul. On a CPU, a kernel of our own takes what few of them share.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from axo_core.attention.blocks import Rule
from axo_core.devices import to_device
from axo_core.rollouts.decoding.narrow_attention import (
    Part,
    attend_narrowly,
    is_narrow,
    spans_of_rows,
    suits_narrow_attention,
)
from axo_core.rollouts.decoding.prefix_tree import Indices, PrefixTree

# A further call of attention costs about as much as this many masked pairs of a sequence and a key.
_CALL_IN_PAIRS = {"cpu": 6144}
_CALL_ON_ACCELERATOR = 2**18
_FEWEST_SAVED_CALLS = 2  # for our own kernel, which does less arithmetic a second than torch's
_HIDDEN = -1e30  # finite, so that a query that sees nothing of a piece gives that piece no weight, and not NaN


class Piece(NamedTuple):
    """One call of attention: some sequences, some of the tree's keys, and which sees which (None: each sees all)."""

    rows: slice
    keys: slice
    visible: Tensor | None


class _Narrow(NamedTuple):
    """Another way over the same keys: each sequence's `spans` of those that few share, and pieces for the rest."""

    spans: Tensor
    pieces: list[Piece]


class _Layer(NamedTuple):
    """The tree's tensors are [1, key heads, tokens, size], and the sequences' own [rows, key heads, steps, size]."""

    tree_keys: Tensor
    tree_values: Tensor
    own_keys: Tensor
    own_values: Tensor


class PrefixCache:
    """The cache of all layers, for sequences that each gain one token a step.

    Args:
        owners: for each sequence, the index of its prompt in the tree. It never falls.
        steps: the most tokens that a sequence will add.
    """

    def __init__(self, tree: PrefixTree, owners: Indices, steps: int, device: torch.device) -> None:
        self.layers: list[_Layer] = []
        self.length = 0  # of each sequence's own keys
        self._tree, self._steps, self._device = tree, steps, device
        self._key_positions = to_device(tree.positions, device)
        self._longest_prompt = max(tree.positions) + 1
        self._order = np.arange(len(owners))  # the sequence in each row of the own keys, the dropped ones last
        self._masks: dict[object, list[Tensor | None]] = {}
        self._narrow: _Narrow | None = None
        self._lay_out(owners)

    @property
    def positions(self) -> Tensor:
        """Of the tokens of this step, [rows, 1]."""
        return self._prompt_lengths + (self.length - 1)

    def add_layer(self, key: Tensor, value: Tensor) -> None:
        """Take the tree's keys and values, [tokens, key heads, size], in the order in which the layers run."""
        of_tree = [x.transpose(0, 1).contiguous()[None] for x in (key, value)]
        own = [x.new_empty(len(self._owners), x.shape[1], self._steps, x.shape[2]) for x in (key, value)]
        self.layers.append(_Layer(*of_tree, *own))

    def begin_step(self) -> None:
        self.length += 1
        self._masks.clear()

    def keep(self, rows: Indices) -> None:
        """Drop all other sequences, whose keys move behind these. Those before the first gap stay where they are."""
        unmoved, live = int((rows == np.arange(len(rows))).sum()), len(self._owners)
        sources = np.concatenate([rows[unmoved:], np.setdiff1d(np.arange(live), rows)])
        self._order[unmoved:live] = self._order[sources]
        moved = to_device(sources, self._device)
        for layer in self.layers:
            for own in (layer.own_keys, layer.own_values):
                filled = own[:, :, : self.length]
                filled[unmoved:live] = filled.index_select(0, moved.to(own.device))
        self._lay_out(self._owners[rows])

    @property
    def slots(self) -> int:
        """The tokens in what `held` returns: the tree's, and then as many for each sequence."""
        return len(self._tree.token_ids) + len(self._order) * self.length

    def own_slots(self, sequence: int) -> Indices:
        """Those of a sequence, by its index before any was dropped. The ones after its last step mean nothing."""
        row = int(np.flatnonzero(self._order == sequence)[0])
        return len(self._tree.token_ids) + row * self.length + np.arange(self.length)

    def held(self, index: int) -> tuple[Tensor, Tensor]:
        """All keys and values of a layer, each [slots, key heads, size]."""

        def joined(of_tree: Tensor, own: Tensor) -> Tensor:
            return torch.cat([of_tree[0].transpose(0, 1), own[:, :, : self.length].transpose(1, 2).flatten(0, 1)])

        layer = self.layers[index]
        return joined(layer.tree_keys, layer.own_keys), joined(layer.tree_values, layer.own_values)

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule, sinks: Tensor | None) -> Tensor:
        """Store this step's keys and values in layer `index`, and attend. Tensors are [rows, heads, size]."""
        layer = self.layers[index]
        rows, key_heads, size = key.shape
        own_keys, own_values = layer.own_keys[:rows, :, : self.length], layer.own_values[:rows, :, : self.length]
        own_keys[:, :, -1] = key
        own_values[:, :, -1] = value
        # The heads that share a key head go as several queries of that head, so no key is repeated.
        query = query.reshape(rows, key_heads, -1, size)
        group = query.shape[2]
        narrow = self._narrow if self._narrow and suits_narrow_attention(query, layer, rule) else None
        pieces = narrow.pieces if narrow else self._pieces
        own_mask, *masks = self._masks_for(pieces, rule, group, query)
        if narrow:
            output, log_sum = attend_narrowly(query, layer, self.length, narrow.spans, rule.scale)
        else:
            output, log_sum = _attend_to_part(query, own_keys, own_values, own_mask, rule)
            output = output.transpose(0, 1).reshape(1, key_heads, rows * group, -1).to(log_sum.dtype)
            log_sum = log_sum.transpose(0, 1).reshape(1, key_heads, rows * group)

        by_head = query.transpose(0, 1).reshape(1, key_heads, rows * group, size)
        for piece, mask in zip(pieces, masks, strict=True):
            queries = slice(piece.rows.start * group, piece.rows.stop * group)
            keys, values = layer.tree_keys[:, :, piece.keys], layer.tree_values[:, :, piece.keys]
            part, part_log_sum = _attend_to_part(by_head[:, :, queries], keys, values, mask, rule)
            so_far = log_sum[:, :, queries]
            output[:, :, queries].lerp_(part.to(output.dtype), (part_log_sum - so_far).sigmoid_().unsqueeze(-1))
            so_far.copy_(torch.logaddexp(so_far, part_log_sum))

        output = output.reshape(key_heads, rows, group, -1)
        if sinks is not None:  # a key whose value is zero
            margin = log_sum.reshape(key_heads, rows, group, 1) - sinks.reshape(key_heads, 1, group, 1)
            output = output * margin.sigmoid()
        return output.transpose(0, 1).flatten(1, 2).to(value.dtype)

    def _lay_out(self, owners: Indices) -> None:
        self._owners = owners
        self._prompt_lengths = to_device([[len(self._tree.prompts[owner])] for owner in owners], self._device)
        slack = _CALL_IN_PAIRS.get(self._device.type, _CALL_ON_ACCELERATOR)
        nodes = self._tree.nodes
        bounds = np.searchsorted(owners, [(node.prompts.start, node.prompts.stop) for node in nodes]).tolist()
        parts = [(range(*rows), node.tokens) for rows, node in zip(bounds, nodes, strict=True) if rows[0] < rows[1]]
        self._pieces, self._narrow = _plan_pieces(parts, slack, self._device), None
        if self._device.type == "cpu" and any(len(rows) == 1 for rows, _ in parts):
            wide = _plan_pieces([part for part in parts if not is_narrow(part)], slack, self._device)
            if len(self._pieces) - len(wide) >= _FEWEST_SAVED_CALLS:
                self._narrow = _Narrow(spans_of_rows(list(filter(is_narrow, parts)), len(owners)), wide)

    def _masks_for(self, pieces: list[Piece], rule: Rule, group: int, like: Tensor) -> list[Tensor | None]:
        """The additive masks of the own keys and of each piece. The first layer of each kind makes them."""
        kind = (pieces is self._pieces, rule.window, rule.chunk, group, like.device, like.dtype)
        if kind not in self._masks:
            dtype = torch.promote_types(like.dtype, torch.float32)
            own, *others = self._visible(pieces, rule)
            shaped = [None if own is None else own[:, None, None]]
            shaped += [None if x is None else x[:, None].expand(-1, group, -1).flatten(0, 1) for x in others]
            self._masks[kind] = [None if x is None else (~x).to(like.device, dtype) * _HIDDEN for x in shaped]
        return self._masks[kind]

    def _visible(self, pieces: list[Piece], rule: Rule) -> list[Tensor | None]:
        """Which of its own keys each sequence sees, and which of each piece's, as [rows, keys]."""
        reach = rule.window or rule.chunk
        if not reach or self._longest_prompt + self.length <= reach:
            return [None, *(piece.visible for piece in pieces)]
        earliest = self.positions - (reach - 1) if rule.window else self.positions // reach * reach
        own_positions = self._prompt_lengths + torch.arange(self.length, device=self._device)
        visible: list[Tensor | None] = [own_positions >= earliest]
        for piece in pieces:
            in_reach = self._key_positions[piece.keys] >= earliest[piece.rows]
            visible.append(in_reach if piece.visible is None else in_reach & piece.visible)
        return visible


def _plan_pieces(parts: list[Part], slack: int, device: torch.device) -> list[Piece]:
    """Neighbouring nodes share a piece while it has at most `slack` masked pairs."""
    groups: list[list[Part]] = []
    for part in parts:
        if groups and _masked_pairs([*groups[-1], part]) <= slack:
            groups[-1].append(part)
        else:
            groups.append([part])
    return [_piece(group, device) for group in groups]


def _bounds(parts: list[Part]) -> tuple[range, range]:
    """The rows and the keys that span these nodes' own, which are in the tree's order."""
    (first_rows, first_keys), (_, last_keys) = parts[0], parts[-1]
    return range(first_rows.start, max(rows.stop for rows, _ in parts)), range(first_keys.start, last_keys.stop)


def _masked_pairs(parts: list[Part]) -> int:
    all_rows, all_keys = _bounds(parts)
    return len(all_rows) * len(all_keys) - sum(len(rows) * len(keys) for rows, keys in parts)


def _piece(parts: list[Part], device: torch.device) -> Piece:
    all_rows, all_keys = _bounds(parts)
    visible = np.zeros((len(all_rows), len(all_keys)), dtype=bool)
    for rows, keys in parts:
        top, left = rows.start - all_rows.start, keys.start - all_keys.start
        visible[top : top + len(rows), left : left + len(keys)] = True
    mask = None if visible.all() else to_device(visible, device)
    return Piece(slice(all_rows.start, all_rows.stop), slice(all_keys.start, all_keys.stop), mask)


def _attend_to_part(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rule: Rule
) -> tuple[Tensor, Tensor]:
    """The output and the scores' log-sum-exp, with no causal rule. Tensors are [batch, heads, tokens, size]."""
    if query.is_cpu and rule.softcap is None and query.shape[-1] == value.shape[-1]:
        flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        result: tuple[Tensor, Tensor] = flash(query, key, value, attn_mask=mask, scale=rule.scale)
        return result
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    scores *= query.shape[-1] ** -0.5 if rule.scale is None else rule.scale
    if rule.softcap is not None:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    if mask is not None:
        scores += mask
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)
