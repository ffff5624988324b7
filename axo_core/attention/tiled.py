"""Attention one tile of queries at a time: with torch's flash kernel on a CPU, or with plain operations anywhere.

The masks of all tiles are views of one tile × keys tensor, so memory stays linear in the tokens. A long prefix
that neighbouring blocks share gets tiles of its own, which need no mask and no copy of its keys.
"""

from abc import abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from axo_core.attention.backend import Backend, Gradients, Outcome, Pair, at_least_float32
from axo_core.attention.blocks import Block, Blocks, Rule, Span, cut_at_chunks
from axo_kernels.cpu_matmul import compute_dtype

SMALL_TILE, LARGE_TILE = 96, 512
_FEW_KEYS = 768
_LONG_PREFIX = 256
_PREFIX_TILE = 1536  # from 768 queries on, torch's kernel multiplies them 256 at a time, and below that 64 or 32


class Tile(NamedTuple):
    """One call. Without an additive mask, it is either a causal square or sees all its keys.

    `is_further`: whether an earlier tile has taken these queries over their other keys.
    """

    queries: slice
    keys: tuple[Span, ...]
    mask: Tensor | None
    is_causal: bool
    is_further: bool = False


class Tiled(Backend):
    """The loop over tiles. A subclass attends within one, on tensors of [1, heads, tokens, size]."""

    takes_prefixes_apart = False

    @abstractmethod
    def tile_size(self, block: Block, window: int | None, device: torch.device) -> int | None:
        """The most queries in a call. None: the whole block, which then needs no mask."""

    @abstractmethod
    def forward_tile(self, query: Tensor, key: Tensor, value: Tensor, tile: Tile, rule: Rule) -> Pair: ...

    @abstractmethod
    def backward_tile(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, tile: Tile, rule: Rule
    ) -> Gradients: ...

    def forward(self, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> Pair:
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        log_sum_exp = query.new_empty(query.shape[:2], dtype=at_least_float32(query.dtype))
        queries, outputs, log_sums = map(_heads_first, (query, output, log_sum_exp))
        for tile in self._tiles(blocks, rule, query):
            part = self.forward_tile(queries[:, :, tile.queries], _take(key, tile), _take(value, tile), tile, rule)
            if tile.is_further:
                _join(outputs[:, :, tile.queries], log_sums[:, :, tile.queries], *part)
            else:
                outputs[:, :, tile.queries], log_sums[:, :, tile.queries] = part
        return output, log_sum_exp

    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, blocks: Blocks, rule: Rule
    ) -> Gradients:
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(x, dtype=at_least_float32(x.dtype)) for x in (key, value))
        by_query = [_heads_first(x) for x in (query, grad_query, *outcome)]
        for tile in self._tiles(blocks, rule, query):
            own_query, own_grad_query, *own_outcome = (x[:, :, tile.queries] for x in by_query)
            parts = self.backward_tile(
                own_query, _take(key, tile), _take(value, tile), Outcome(*own_outcome), tile, rule
            )
            store = own_grad_query.add_ if tile.is_further else own_grad_query.copy_
            store(parts[0])
            _add_to_spans(grad_key, tile.keys, parts[1])
            _add_to_spans(grad_value, tile.keys, parts[2])
        return grad_query, grad_key, grad_value

    def _tiles(self, blocks: Blocks, rule: Rule, like: Tensor) -> list[Tile]:
        layout = (self.name, rule.window, rule.chunk, like.dtype, like.device)
        return blocks.once(layout, lambda: self._plan(cut_at_chunks(blocks, rule.chunk), rule.window, like))

    def _plan(self, blocks: list[Block], window: int | None, like: Tensor) -> list[Tile]:
        prefix_tiles: list[Tile] = []
        if self.takes_prefixes_apart and window is None:
            blocks, prefix_tiles = _without_long_prefixes(blocks)
        parts: list[tuple[Block, bool]] = []  # each tile's block, and whether it needs a mask
        for block in blocks:
            size = self.tile_size(block, window, like.device)
            if size is None:
                parts.append((block, False))
                continue
            for first in range(0, block.queries, size):
                part = block.part_in_window(first, min(first + size, block.queries), window)
                parts.append((part, part.causal or part.is_narrowed_by(window)))

        masks = _Masks([part for part, is_masked in parts if is_masked], window, like)
        tiles, start = [], 0
        for part, is_masked in parts:
            mask = masks.of(part) if is_masked else None
            tiles.append(Tile(slice(start, start + part.queries), part.keys, mask, part.causal and not is_masked))
            start += part.queries
        return tiles + prefix_tiles


def _without_long_prefixes(blocks: list[Block]) -> tuple[list[Block], list[Tile]]:
    """The blocks over the rest of their keys, and the tiles over the prefixes."""
    rests, tiles, start = [], [], 0
    for run, (first_key, end_key) in _runs(blocks):
        queries = sum(block.queries for block in run)
        if len(run) > 1:
            run = [block.part(0, block.queries, skipped_keys=end_key - first_key) for block in run]
            count = max(1, round(queries / _PREFIX_TILE))
            bounds = pairwise(start + queries * number // count for number in range(count + 1))
            tiles += [Tile(slice(*each), ((first_key, end_key),), None, False, is_further=True) for each in bounds]
        rests += run
        start += queries
    return rests, tiles


def _runs(blocks: list[Block]) -> list[tuple[list[Block], Span]]:
    """Neighbouring blocks, each run with the keys that begin all of them and that all their queries see."""
    runs: list[tuple[list[Block], Span]] = []
    for block in blocks:
        first, end = block.keys[0]
        length = min(end - first, block.earlier_keys) if block.causal else 0
        run, (run_first, run_end) = runs[-1] if runs else ([], (0, 0))
        shorter, longer = sorted([length, run_end - run_first])
        if first == run_first and shorter >= max(_LONG_PREFIX, longer / 2):
            run.append(block)
            runs[-1] = run, (first, first + shorter)
        else:
            runs.append(([block], (first, first + length)))
    return runs


def _join(output: Tensor, log_sum_exp: Tensor, further: Tensor, further_log_sum_exp: Tensor) -> None:
    """Make the first two those of one softmax over both parts' keys."""
    share = (further_log_sum_exp - log_sum_exp).sigmoid_().unsqueeze(-1)
    output.copy_(output.to(share.dtype).lerp_(further.to(share.dtype), share))
    log_sum_exp.copy_(torch.logaddexp(log_sum_exp, further_log_sum_exp))


class _Masks:
    """One additive mask for all causal tiles, and one for the others, which only a window narrows."""

    def __init__(self, tiles: list[Block], window: int | None, like: Tensor) -> None:
        self.window = window or 0
        rows, columns = _largest([tile for tile in tiles if tile.causal])
        visible = torch.ones(rows, columns, dtype=torch.bool, device=like.device).tril_(columns - rows)
        if window:
            visible.triu_(columns - rows - window + 1)
        self.causal = like.new_full((rows, columns), -torch.inf).masked_fill_(visible, 0)
        rows, columns = _largest([tile for tile in tiles if not tile.causal])
        self.other = like.new_full((rows, rows + columns), -torch.inf).tril_(-1)

    def of(self, tile: Block) -> Tensor:
        if tile.causal:
            return self.causal[-tile.queries :, -tile.key_count :]
        unused_window = self.window - 1 - tile.earlier_keys  # of the first query
        return self.other[: tile.queries, unused_window : unused_window + tile.key_count]


def _largest(tiles: list[Block]) -> tuple[int, int]:
    return max((tile.queries for tile in tiles), default=0), max((tile.key_count for tile in tiles), default=0)


def _heads_first(x: Tensor) -> Tensor:
    return x.unsqueeze(0).transpose(1, 2)


def _take(x: Tensor, tile: Tile) -> Tensor:
    """The tile's keys or values, which are a view where they lie in one span."""
    parts = [x[start:end] for start, end in tile.keys]
    return _heads_first(parts[0] if len(parts) == 1 else torch.cat(parts))


def _add_to_spans(total: Tensor, spans: Sequence[Span], gradient: Tensor) -> None:
    parts = gradient[0].transpose(0, 1).split([end - start for start, end in spans])
    for (start, end), part in zip(spans, parts, strict=True):
        total[start:end].add_(part)


class CpuFlash(Tiled):
    """The kernel behind SDPA on a CPU, called directly because SDPA hides its log-sum-exp."""

    name = "torch's flash kernel for CPUs"
    takes_prefixes_apart = True

    def obstacle(self, query: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> str | None:
        if rule.softcap is not None:
            return "has no soft-cap"
        return "has no dropout" if rule.dropout else None

    def tile_size(self, block: Block, window: int | None, device: torch.device) -> int | None:
        # The kernel skips hidden keys only 512 at a time, so over a few hundred keys small tiles save a fifth.
        is_short = min(block.key_count, window or block.key_count) <= _FEW_KEYS
        needs_mask = block.is_narrowed_by(window) or (block.causal and not block.is_whole)
        if is_short and (needs_mask or (block.causal and block.queries > SMALL_TILE)):
            return SMALL_TILE
        return LARGE_TILE if needs_mask else None

    def head_sizes(self, key_size: int, value_size: int) -> tuple[int, int]:
        size = max(key_size, value_size)
        return size, size

    def forward_tile(self, query: Tensor, key: Tensor, value: Tensor, tile: Tile, rule: Rule) -> Pair:
        result: Pair = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, tile.is_causal, attn_mask=tile.mask, scale=rule.scale
        )
        return result

    def backward_tile(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, tile: Tile, rule: Rule
    ) -> Gradients:
        # Half precision is six times slower on a CPU without matmuls for it. With them, it prepares a kernel for each
        # shape and repacks its operands, which only a large tile repays.
        dtype = compute_dtype(query.dtype) if query.shape[2] >= LARGE_TILE else at_least_float32(query.dtype)
        query, key, value, grad_output, output = (x.to(dtype) for x in (query, key, value, *outcome[:2]))
        mask = None if tile.mask is None else tile.mask.to(dtype)
        gradients: Gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(grad_output, query, key, value, output, outcome.log_sum_exp, 0.0, tile.is_causal),
            attn_mask=mask,
            scale=rule.scale,
        )
        return gradients


CPU_FLASH = CpuFlash()
