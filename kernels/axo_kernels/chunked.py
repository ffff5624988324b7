"""The chunked head as an autograd function, which decides when the gradients are formed.

A summed loss takes three matmuls, as plain torch does, because its gradients are formed while each chunk is at
hand. Per-position values do not know their weights until the backward pass. They keep one chunk of logits and project
the others again, unless the head is frozen or the caller forecasts the loss.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from axo_kernels.head_pass import HeadPass, Plan, needs_gradients

CHUNK_BYTES = 384 * 2**20
# A CPU's matmuls reach their full rate by this many rows, and a larger chunk only costs page faults.
_CPU_ROWS = 512


@dataclass(frozen=True)
class Forecast:
    """The loss that per-position values will go into, up to a factor, where that is a sum over groups of positions.

    A group's weights are known once its own values are, so its gradients are formed while its logits are at hand. The
    backward pass compares the weights that arrive with the forecast, so a wrong one costs only time.

    Attributes:
        ends: where each group ends, in order, among the positions that have a target.
        loss: takes the values of all those positions. Those of later groups are still 0.
    """

    ends: Sequence[int]
    loss: Callable[[Tensor], Tensor]

    def runs(self, count: int, rows: int) -> list[slice]:
        """Whole groups that cover `count` positions. A run has at most `rows`, unless it is one group."""
        cuts = [0]
        for start, end in pairwise(sorted({0, *self.ends, count})):
            if end - cuts[-1] > rows and start > cuts[-1]:
                cuts.append(start)
        return [slice(*run) for run in pairwise([*cuts, count])]

    def gradient(self, logprobs: Tensor) -> Tensor:
        with torch.enable_grad():
            leaf = logprobs.detach().requires_grad_()
            return torch.autograd.grad(self.loss(leaf), leaf)[0]


def chunked_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    plan: Plan,
    reduce: bool,
    forecast: Forecast | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the log-probabilities, or with `reduce` their negated sum; and the count of argmax hits.

    `hidden` is [positions, hidden_size] and `targets` [positions]. Every position has a target.
    """
    needs = needs_gradients(hidden, weight, bias)
    function: Any = _ChunkedHead  # `apply` has no annotations
    with torch.autocast(hidden.device.type, enabled=False):
        values, correct = function.apply(hidden, weight, bias, targets, plan, needs, reduce, forecast)
    return values, correct


class _ChunkedHead(torch.autograd.Function):
    """The forward pass leaves on `ctx` whatever spares the backward pass a matmul.

    `formed` are gradients that only need scaling, `expected` is the forecast of `grad_output` that they were formed
    under, and `logits` is the chunk that was kept where no gradient could be formed yet.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        plan: Plan,
        needs: tuple[bool, ...],
        reduce: bool,
        forecast: Forecast | None,
    ) -> tuple[Tensor, Tensor]:
        inputs, count = (hidden, weight, bias, targets), len(targets)
        everything, most = slice(0, count), _most_rows(weight, plan)
        ctx.formed = ctx.logits = ctx.expected = None
        if not any(needs):
            head = HeadPass(*inputs, plan, needs, chunk_rows(count, weight, plan))
            head.score(everything)
        elif reduce or not any(needs[1:]):  # a position's own gradient can be weighted afterwards
            head = HeadPass(*inputs, plan, needs, chunk_rows(count, weight, plan))
            head.differentiate(everything, torch.full_like(head.logprobs, 1.0 if reduce else -1.0))
            ctx.formed = head.gradients, head.factor  # not the pass: it holds the output, which would close a cycle
        elif forecast and plan.dtype != torch.float16 and count > _best_rows(weight, plan):
            runs = forecast.runs(count, _best_rows(weight, plan))
            head = HeadPass(*inputs, plan, needs, min(most, max(run.stop - run.start for run in runs)))
            ctx.expected = torch.zeros_like(head.logprobs)
            for run in runs:
                head.score(run)
                ctx.expected[run] = forecast.gradient(head.logprobs)[run]
                head.differentiate(run, -ctx.expected, scored=True)
            ctx.formed = head.gradients, head.factor
        else:
            head = HeadPass(*inputs, plan, (False,) * 3, max(1, min(count, most)))
            head.score(everything)
            ctx.logits = head.logits
        correct = head.hits.sum()
        ctx.mark_non_differentiable(correct)
        ctx.save_for_backward(*inputs)
        ctx.plan, ctx.needs, ctx.dtypes = plan, needs, [t if t is None else t.dtype for t in inputs[:3]]
        return (-head.logprobs).sum() if reduce else head.logprobs, correct

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # The buffers are scaled in place and handed on, so a second backward pass computes them anew.
        formed, ctx.formed = ctx.formed, None
        multiple: Tensor | None = grad_output[:, None] if grad_output.ndim else grad_output
        if ctx.expected is not None:
            multiple = _multiple(grad_output, ctx.expected)
        if formed is None or multiple is None:
            del formed
            gradients, factor = _differentiate(ctx, grad_output)
        else:
            gradients, factor = formed[0], formed[1] * multiple
        scaled = [g if g is None else g.mul_(factor).to(dtype) for g, dtype in zip(gradients, ctx.dtypes, strict=True)]
        return *scaled, None, None, None, None, None


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[list[Tensor | None], Tensor | float]:
    hidden, weight, bias, targets = ctx.saved_tensors
    kept, ctx.logits, count = ctx.logits, None, len(targets)
    with torch.autocast(hidden.device.type, enabled=False):
        logits = chunk_rows(count, weight, ctx.plan) if kept is None else kept
        head = HeadPass(hidden, weight, bias, targets, ctx.plan, ctx.needs, logits)
        head.differentiate(
            slice(0, count), -grad_output if grad_output.ndim else grad_output.expand(count), kept is not None
        )
    return head.gradients, head.factor


def _multiple(found: Tensor, expected: Tensor) -> Tensor | None:
    """The factor that turns `expected` into `found` but for rounding, if there is one. This is a host sync."""
    largest = expected.abs().argmax(0, keepdim=True)  # an index without dimensions would be read by the host
    factor = (found[largest] / expected[largest])[0]
    return factor if torch.allclose(found, factor * expected, rtol=16 * torch.finfo(found.dtype).eps, atol=0) else None


def _most_rows(weight: Tensor, plan: Plan) -> int:
    most = max(1, CHUNK_BYTES // (len(weight) * plan.dtype.itemsize))
    return most - most % 128 or most  # whole tiles of a GPU's matmuls


def _best_rows(weight: Tensor, plan: Plan) -> int:
    return min(_most_rows(weight, plan), _CPU_ROWS) if weight.is_cpu else _most_rows(weight, plan)


def chunk_rows(count: int, weight: Tensor, plan: Plan) -> int:
    """Rows in a chunk that is not kept. On a CPU the chunks are equal."""
    count, rows = max(count, 1), _best_rows(weight, plan)
    return math.ceil(count / math.ceil(count / rows)) if weight.is_cpu else min(count, rows)
