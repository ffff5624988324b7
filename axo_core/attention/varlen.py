"""Attention in a few calls of a variable-length kernel, however many samples there are.

A query that is in several pieces has its outputs joined by their log-sum-exp. In the backward pass each piece is given
the joined output and log-sum-exp, and so returns its exact share of the gradients.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from axo_core.attention.backend import Backend, Gradients, Outcome, Pair, at_least_float32
from axo_core.attention.blocks import Blocks, Rule, Span, cover_in_order, cut_at_chunks
from axo_core.attention.pieces import Piece, plan_calls
from axo_core.devices import to_device


class Call:
    """The sequences of one call of a kernel. What it needs on the device is made once, for all layers."""

    def __init__(self, pieces: Sequence[Piece], device: torch.device) -> None:
        self.causal, self.window, self.device = pieces[0].causal, pieces[0].window, device
        self.query_counts = np.array([piece.query_count for piece in pieces])
        self.key_counts = np.array([piece.key_count for piece in pieces])
        self.most_queries, self.most_keys = int(self.query_counts.max()), int(self.key_counts.max())
        self.derived: object = None  # a kernel's own description of the call

    @cached_property
    def offsets(self) -> Pair:
        """Where each sequence's queries and keys start, and where the last ones end, in int32."""
        queries, keys = (np.cumsum([0, *counts], dtype=np.int32) for counts in (self.query_counts, self.key_counts))
        return to_device(queries, self.device), to_device(keys, self.device)

    def query_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """For each query, its sequence and its number within that."""
        sequences = np.repeat(np.arange(len(self.query_counts)), self.query_counts)
        starts = self.query_counts.cumsum() - self.query_counts
        return sequences, np.arange(len(sequences)) - starts[sequences]


class _Copies:
    """The rows of a tensor that the calls take, laid end to end. A row may be taken several times, or not at all."""

    def __init__(self, spans: list[Span], rows: int, device: torch.device) -> None:
        self.rows = rows
        self.index: Tensor | None = None
        if not cover_in_order(spans, rows):
            index = np.concatenate([np.arange(*span) for span in spans])
            counts = np.bincount(index, minlength=rows)
            self.index = to_device(index, device)
            self._by_row = to_device(np.argsort(index, kind="stable"), device)
            self._row_starts = to_device(counts.cumsum() - counts, device)

    def take(self, x: Tensor) -> Tensor:
        return x if self.index is None else x.index_select(0, self.index)

    def sum(self, copies: Tensor) -> Tensor:
        """Each row's sum over its copies, in float32 and in a fixed order, which `index_add` does not keep."""
        if self.index is None:
            return copies
        flat = copies.flatten(1).to(at_least_float32(copies.dtype))
        return embedding_bag(self._by_row, flat, self._row_starts, mode="sum").view(self.rows, *copies.shape[1:])

    def join(self, outputs: Tensor, log_sums: Tensor) -> Pair:
        """Each query's output and log-sum-exp over all its keys, from those over the keys of each of its copies."""
        if self.index is None:
            return outputs, log_sums
        peak = log_sums.new_full((self.rows, log_sums.shape[1]), -torch.inf)
        peak.scatter_reduce_(0, self.index.unsqueeze(1).expand_as(log_sums), log_sums, "amax")
        weights = torch.exp(log_sums - self.take(peak))
        total = self.sum(weights)
        return self.sum(outputs * weights.unsqueeze(-1)) / total.unsqueeze(-1), peak + total.log()


class _Plan:
    def __init__(self, calls: list[list[Piece]], queries: int, keys: int, device: torch.device) -> None:
        pieces = [piece for call in calls for piece in call]
        self.calls = [Call(call, device) for call in calls]
        self.queries = _Copies([span for piece in pieces for span in piece.queries], queries, device)
        self.keys = _Copies([span for piece in pieces for span in piece.keys], keys, device)
        self._query_counts = [int(call.query_counts.sum()) for call in self.calls]
        self._key_counts = [int(call.key_counts.sum()) for call in self.calls]

    def deal(self, by_query: Sequence[Tensor], by_key: Sequence[Tensor]) -> Iterator[tuple[Call, list[Tensor]]]:
        """Each call, with its rows of these tensors."""
        shares = [_split(self.queries.take(x), self._query_counts) for x in by_query]
        shares += [_split(self.keys.take(x), self._key_counts) for x in by_key]
        for number, call in enumerate(self.calls):
            yield call, [share[number] for share in shares]


def _split(x: Tensor, counts: list[int]) -> Sequence[Tensor]:
    return [x] if len(counts) == 1 else x.split(counts)


def _concatenated(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


class Varlen(Backend):
    """The copies around a kernel. A subclass makes one call, on tensors of [tokens, heads, size]."""

    pads = False  # whether its workspace is as large as if each sequence were as long as the longest

    @abstractmethod
    def forward_call(self, query: Tensor, key: Tensor, value: Tensor, call: Call, rule: Rule) -> Pair: ...

    @abstractmethod
    def backward_call(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, call: Call, rule: Rule
    ) -> Gradients: ...

    def forward(self, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> Pair:
        plan = self._plan(blocks, rule, key)
        results = [self.forward_call(q, k, v, call, rule) for call, (q, k, v) in plan.deal([query], [key, value])]
        outputs, log_sums = map(_concatenated, zip(*results, strict=True))
        return plan.queries.join(outputs, log_sums)

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, blocks: Blocks, rule: Rule
    ) -> Gradients:
        plan = self._plan(blocks, rule, key)
        results = [
            self.backward_call(q, k, v, Outcome(*own_outcome), call, rule)
            for call, (q, *own_outcome, k, v) in plan.deal([query, *outcome], [key, value])
        ]
        grad_query, grad_key, grad_value = map(_concatenated, zip(*results, strict=True))
        return plan.queries.sum(grad_query), plan.keys.sum(grad_key), plan.keys.sum(grad_value)

    def _plan(self, blocks: Blocks, rule: Rule, key: Tensor) -> _Plan:
        def derive() -> _Plan:
            calls = plan_calls(cut_at_chunks(blocks, rule.chunk), rule.window, self.pads)
            return _Plan(calls, blocks.queries, len(key), key.device)

        return blocks.once((self.name, rule.window, rule.chunk, len(key), key.device), derive)
