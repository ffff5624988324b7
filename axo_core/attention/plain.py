"""Attention from matmuls in float32, on any device and under any rule. Every kernel is checked against it."""

import torch
from torch import Tensor

from axo_core.attention.backend import Gradients, Outcome, Pair, at_least_float32
from axo_core.attention.blocks import Block, Blocks, Rule
from axo_core.attention.tiled import LARGE_TILE, SMALL_TILE, Tile, Tiled


class Plain(Tiled):
    """A tile's scores are computed again in the backward pass. Heads that share a key are rows of one matmul."""

    name = "plain operations, a tile at a time"

    def obstacle(self, query: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> str | None:
        return None

    def tile_size(self, block: Block, window: int | None, device: torch.device) -> int:
        return SMALL_TILE if device.type == "cpu" else LARGE_TILE

    def forward_tile(self, query: Tensor, key: Tensor, value: Tensor, tile: Tile, rule: Rule) -> Pair:
        rows, key, value = (_grouped(x, key) for x in (query, key, value))
        scores = _masked(_scores(rows, key, rule), tile)
        peak = scores.amax(-1, keepdim=True)
        weights = scores.sub_(peak).exp_()
        total = weights.sum(-1, keepdim=True)
        if rule.dropout:
            weights *= _dropout_factors(weights, rule)
        output = (weights @ value).div_(total)
        return output.view(*query.shape[:3], -1), (peak + total.log()).view(query.shape[:3])

    def backward_tile(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, tile: Tile, rule: Rule
    ) -> Gradients:
        by_query = (query, outcome.grad_output, outcome.output, outcome.log_sum_exp.unsqueeze(-1))
        rows, grad_output, output, log_sum_exp, key, value = (_grouped(x, key) for x in (*by_query, key, value))
        scores = _scores(rows, key, rule)
        slope = None if rule.softcap is None else 1 - (scores / rule.softcap).square_()
        weights = _masked(scores, tile).sub_(log_sum_exp).exp_()

        grad_weights, kept_weights = grad_output @ value.mT, weights
        if rule.dropout:
            factors = _dropout_factors(weights, rule)
            grad_weights, kept_weights = grad_weights.mul_(factors), weights * factors
        grad_scores = grad_weights.sub_((grad_output * output).sum(-1, keepdim=True)).mul_(weights)
        if slope is not None:
            grad_scores *= slope
        assert rule.scale is not None
        grad_query = (grad_scores @ key).mul_(rule.scale).view(query.shape)
        return grad_query, (grad_scores.mT @ rows).mul_(rule.scale), kept_weights.mT @ grad_output


def _grouped(x: Tensor, key: Tensor) -> Tensor:
    """[1, heads, tokens, size] as [1, key heads, rows, size], in float32 or wider."""
    return x.to(at_least_float32(x.dtype)).reshape(1, key.shape[1], -1, x.shape[-1])


def _scores(rows: Tensor, key: Tensor, rule: Rule) -> Tensor:
    assert rule.scale is not None
    if rule.softcap is None:
        return (rows * rule.scale) @ key.mT
    return ((rows * (rule.scale / rule.softcap)) @ key.mT).tanh_().mul_(rule.softcap)


def _masked(scores: Tensor, tile: Tile) -> Tensor:
    if tile.mask is not None:
        scores.unflatten(2, (-1, len(tile.mask))).add_(tile.mask)
    return scores


def _dropout_factors(weights: Tensor, rule: Rule) -> Tensor:
    """0 for a dropped weight. On a CPU this takes half the time of torch's `dropout`."""
    is_kept = torch.rand_like(weights).ge_(rule.dropout)
    return is_kept.div_(1 - rule.dropout) if rule.dropout < 1 else is_kept


PLAIN = Plain()
