"""Attention on any device: one call of torch's SDPA for each block.

A whole sample needs no mask. Queries that follow other keys, or that a window restricts, go in tiles of 512, whose
masks are all views of one 512 × keys tensor, so memory stays linear in the tokens.
"""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from axo_core.attention.segments import Block, Rule, Segments, Span, cut_at_chunks, cut_into_tiles

TILE = 512
Plan = list[tuple[Block, Tensor | None]]  # the calls to make, each with its additive mask, or None if plainly causal


def per_segment_attention(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, segments: Segments, rule: Rule
) -> Tensor:
    """Attend over `segments`. Tensors are [tokens, heads, size]; `sinks` holds a logit for each head."""
    by_hand = rule.softcap is not None or sinks is not None
    layout = (rule.window, rule.chunk, by_hand, query.dtype, query.device)
    plan = segments.once(("tiles", *layout), lambda: _plan(segments.blocks, rule, by_hand, query))
    if query.is_cpu and not (by_hand or rule.dropout) and query.shape[-1] == value.shape[-1]:
        return cast(Tensor, _OnCpu.apply(query, key, value, plan, rule.scale))  # type: ignore[no-untyped-call]
    blocks = [block for block, _ in plan]
    if query.device.type != "cpu":
        # CUDA's memory-efficient kernel has no GQA, and for a mask or float32 the other choice is quadratic.
        key, value = (_repeat_heads(x, query.shape[1]) for x in (key, value))
    queries = query.split([block.queries for block in blocks])
    outputs = []
    for q, k, v, (_, mask) in zip(queries, _take(key, blocks), _take(value, blocks), plan, strict=True):
        q, k, v = (x.unsqueeze(0).transpose(1, 2) for x in (q, k, v))
        if by_hand:
            assert mask is not None
            output = _attend_by_hand(q, k, v, mask, sinks, rule)
        else:
            output = functional.scaled_dot_product_attention(
                q, k, v, mask, rule.dropout, mask is None, scale=rule.scale, enable_gqa=q.shape[1] != k.shape[1]
            )
        outputs.append(output.transpose(1, 2).squeeze(0))
    return _joined(outputs)


def _plan(blocks: list[Block], rule: Rule, by_hand: bool, like: Tensor) -> Plan:
    calls: list[tuple[Block, bool]] = []
    for block in cut_at_chunks(blocks, rule.chunk):
        if not by_hand and block.queries == block.key_count <= (rule.window or block.queries):
            calls.append((block, False))
        else:
            calls += [(tile, True) for tile in cut_into_tiles(block, TILE, rule.window)]
    rows = max((block.queries for block, masked in calls if masked), default=0)
    columns = max((block.key_count for block, masked in calls if masked), default=0)
    visible = torch.ones(rows, columns, dtype=torch.bool, device=like.device).tril_(columns - rows)
    if rule.window:
        visible.triu_(columns - rows - rule.window + 1)
    mask = like.new_zeros(rows, columns).masked_fill_(~visible, -torch.inf)
    return [(block, _corner(mask, block) if masked else None) for block, masked in calls]


def _corner(mask: Tensor, block: Block) -> Tensor:
    view = mask[-block.queries :, -block.key_count :]
    return view if mask.device.type == "cpu" else view.clone()  # CUDA kernels need an aligned start


def _attend_by_hand(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sinks: Tensor | None, rule: Rule) -> Tensor:
    """What SDPA cannot do: soft-capped scores and sinks. Tensors are [1, heads, tokens, size]."""
    k, v = (_repeat_heads(x, q.shape[1]) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if rule.scale is None else rule.scale)
    if rule.softcap is not None:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32)) + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)], -1)
    weights = scores.softmax(-1)[..., : k.shape[2]].to(v.dtype)
    return functional.dropout(weights, rule.dropout, training=rule.dropout > 0) @ v


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], dim=1)


def _take(x: Tensor, blocks: list[Block]) -> list[Tensor]:
    """Each block's keys or values."""
    parts = iter(_Spans.apply(x, [span for block in blocks for span in block.keys]))  # type: ignore[no-untyped-call]
    return [_joined([next(parts) for _ in block.keys]) for block in blocks]


class _Spans(torch.autograd.Function):
    """Views that may overlap. Plain slices would each allocate a whole tensor of zeros in the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, spans: Sequence[Span]) -> tuple[Tensor, ...]:
        ctx.spans, ctx.shape = spans, x.shape
        return tuple(x[start:end] for start, end in spans)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _add_to_spans(gradients[0].new_zeros(ctx.shape), ctx.spans, gradients), None


class _OnCpu(torch.autograd.Function):
    """SDPA's own CPU kernel, a call at a time. Autograd would keep each call's output, and its copy of shared keys."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, plan: Plan, scale: float | None) -> Tensor:
        output, log_sums = query.new_empty(query.shape), []
        for own, _, tensors, mask in _calls(plan, query, key, value):
            part, log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *tensors, 0.0, mask is None, attn_mask=mask, scale=scale
            )
            output[own] = part[0].transpose(0, 1)
            log_sums.append(log_sum[0].T)
        ctx.save_for_backward(query, key, value, output, torch.cat(log_sums))
        ctx.plan, ctx.scale = plan, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, log_sums = ctx.saved_tensors
        wide = torch.promote_types(key.dtype, torch.float32)
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(x, dtype=wide) for x in (key, value))
        for own, spans, tensors, mask in _calls(ctx.plan, query, key, value):
            grad_part, part, log_sum = (x[None, own].transpose(1, 2) for x in (grad_output, output, log_sums))
            gradients = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad_part, *tensors, part, log_sum, 0.0, mask is None, attn_mask=mask, scale=ctx.scale
            )
            grad_query[own] = gradients[0][0].transpose(0, 1)
            for total, gradient in zip((grad_key, grad_value), gradients[1:], strict=True):
                _add_to_spans(total, spans, gradient[0].transpose(0, 1).split([end - start for start, end in spans]))
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), None, None


def _add_to_spans(total: Tensor, spans: Sequence[Span], parts: Sequence[Tensor]) -> Tensor:
    for (start, end), part in zip(spans, parts, strict=True):
        total[start:end] += part
    return total


def _calls(
    plan: Plan, query: Tensor, key: Tensor, value: Tensor
) -> Iterator[tuple[slice, Sequence[Span], list[Tensor], Tensor | None]]:
    """Each call's queries and spans of keys, its three tensors as [1, heads, tokens, size], and its mask."""
    query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
    own = slice(0, 0)
    for block, mask in plan:
        own = slice(own.stop, own.stop + block.queries)
        keys, values = (_joined([x[start:end] for start, end in block.keys]) for x in (key, value))
        yield own, block.keys, [x[None].transpose(1, 2) for x in (query[own], keys, values)], mask


def _joined(parts: list[Tensor]) -> Tensor:
    """`torch.cat`, which would copy a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)
