"""The head, a chunk of positions at a time: project, run the back end's row kernel, form the gradients.

A summed loss takes three matrix products, as plain torch does, because its gradients are formed while each
chunk is at hand. Per-position values do not know their weights until the backward pass. They keep their last
chunk of logits and project the others again, unless the head is frozen.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from axo_kernels.products import product_into
from axo_kernels.rows import RowKernel, new_logits

CHUNK_BYTES = 384 * 2**20
# A CPU's products reach their full rate by this many rows, and a larger chunk only costs page faults.
_CPU_ROWS = 512
# float16 would flush the small probabilities of a large vocabulary to zero, and the loss scale that prevents
# it arrives only in the backward pass. So logit gradients are stored with this for their largest weight.
_FLOAT16_PEAK = 2.0**15


@dataclass(frozen=True)
class Plan:
    """How one call is computed."""

    rows: RowKernel
    dtype: torch.dtype  # of the products' operands and of the logits
    scale: float = 1.0
    softcap: float | None = None

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)


def chunked_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor | None,
    plan: Plan,
) -> tuple[Tensor, Tensor]:
    """Return -sum(weights * logprobs), or without `weights` the log-probabilities; and the count of argmax hits.

    `hidden` is [positions, width]; `targets` and `weights` are [positions]. Every position has a target.
    """
    needs = tuple(torch.is_grad_enabled() and t is not None and t.requires_grad for t in (hidden, weight, bias))
    head: Any = _ChunkedHead  # `apply` has no annotations
    values, correct = head.apply(hidden, weight, bias, targets, weights, plan, needs)
    return values, correct


@dataclass
class _Sweep:
    """What one pass over the chunks leaves."""

    logprobs: Tensor
    hits: Tensor
    gradients: list[Tensor | None]  # of hidden, weight and bias, still to be multiplied by `factor`
    factor: Tensor | float
    logits: Tensor | None  # of the last chunk, if they are to be kept


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        weights: Tensor | None,
        plan: Plan,
        needs: tuple[bool, ...],
    ) -> tuple[Tensor, Tensor]:
        known = weights
        if weights is None and not any(needs[1:]):
            # A position's own gradient can be weighted afterwards; only the head's mixes positions.
            known = hidden.new_full(targets.shape, -1.0, dtype=plan.wide)
        sweep = _sweep(hidden, weight, bias, targets, known if any(needs) else None, plan, needs)
        correct = sweep.hits.sum()
        ctx.mark_non_differentiable(correct)
        ctx.save_for_backward(hidden, weight, bias, targets, weights)
        ctx.plan, ctx.needs, ctx.dtypes = plan, needs, [t if t is None else t.dtype for t in (hidden, weight, bias)]
        # Not the sweep itself: it holds the output, which would close a reference cycle.
        ctx.formed = None if known is None else (sweep.gradients, sweep.factor)
        ctx.logits = sweep.logits
        return (sweep.logprobs if weights is None else (sweep.logprobs * -weights).sum()), correct

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # The buffers are scaled in place and handed on, so a second backward pass computes them anew.
        formed, logits, ctx.formed, ctx.logits = ctx.formed, ctx.logits, None, None
        if formed is None:
            hidden, weight, bias, targets, weights = ctx.saved_tensors
            weights = -upstream if weights is None else weights * upstream
            sweep = _sweep(hidden, weight, bias, targets, weights, ctx.plan, ctx.needs, logits)
            gradients, factor = sweep.gradients, sweep.factor
        else:
            gradients, factor = formed
            factor = factor * (upstream[:, None] if upstream.ndim else upstream)
        del logits
        scaled = [g if g is None else g.mul_(factor).to(dtype) for g, dtype in zip(gradients, ctx.dtypes, strict=True)]
        return *scaled, None, None, None, None


def _sweep(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor | None,
    plan: Plan,
    needs: tuple[bool, ...],
    kept: Tensor | None = None,
) -> _Sweep:
    """Visit every chunk. With `weights`, form the gradients in `needs` of -sum(weights * logprobs).

    `kept` is the last chunk's logits from an earlier pass; it is used first, and then serves as the buffer.
    """
    count, words = len(targets), len(weight)
    keep = weights is None and any(needs)
    logprobs = hidden.new_empty(count, dtype=plan.wide)
    hits = hidden.new_empty(count, dtype=torch.bool)
    allocate = torch.empty if count else torch.zeros
    gradients = [
        allocate(t.shape, dtype=plan.wide, device=t.device) if need and t is not None and not keep else None
        for t, need in zip((hidden, weight, bias), needs, strict=True)
    ]
    factor: Tensor | float = plan.scale
    if not count:
        return _Sweep(logprobs, hits, gradients, factor, None)
    if weights is not None and plan.dtype == torch.float16:
        largest = weights.abs().amax().clamp_min(1e-30)
        weights, factor = weights / largest * _FLOAT16_PEAK, largest * (plan.scale / _FLOAT16_PEAK)

    size = _chunk_rows(count, words, plan.dtype, hidden.is_cpu and not keep) if kept is None else len(kept)
    buffer = new_logits(size, words, plan.dtype, hidden.device) if kept is None else kept
    parts = [slice(start, start + size) for start in range(0, count, size)]
    if keep:
        parts.reverse()  # end on a full chunk, the one that the backward pass starts with
    d_hidden, d_weight, d_bias = gradients

    with torch.autocast(hidden.device.type, enabled=False):
        weight = weight.to(plan.dtype)
        for i, part in enumerate(parts):
            states = hidden[part].to(plan.dtype)
            logits = buffer[: len(states)]
            if i > 0 or kept is None:
                if bias is None:
                    torch.mm(states, weight.T, out=logits)
                else:
                    torch.addmm(bias.to(plan.dtype), states, weight.T, out=logits)
            share = None if weights is None else weights[part].contiguous()
            logprobs[part], hits[part] = plan.rows(logits, targets[part], share, plan.scale, plan.softcap)
            if d_hidden is not None:
                product_into(d_hidden[part], logits, weight)
            if d_weight is not None:
                product_into(d_weight, logits.T, states, add=i > 0)
            if d_bias is not None:
                product_into(d_bias[:, None], logits.T, logits.new_ones((len(states), 1)), add=i > 0)
    return _Sweep(logprobs, hits, gradients, factor, buffer if keep else None)


def _chunk_rows(count: int, words: int, dtype: torch.dtype, small: bool) -> int:
    """Rows in a chunk: as many as `CHUNK_BYTES` allows or, if `small`, equal chunks of the size a CPU needs."""
    most = max(1, CHUNK_BYTES // (words * dtype.itemsize))
    if small:
        chunks = -(-count // min(most, _CPU_ROWS))
        return -(-count // chunks)
    return min(count, most - most % 128 or most)  # whole tiles of a GPU's products
