"""Differentiable collectives. Every rank's loss counts, so a gradient goes back to whichever rank sent the value."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

Collective = Callable[[Tensor, ProcessGroup], Tensor]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup, collective: Collective, adjoint: Collective) -> Tensor:
        ctx.group, ctx.adjoint = group, adjoint
        return collective(x.contiguous(), group)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.adjoint(grad_output.contiguous(), ctx.group), None, None, None


def _with_adjoint(collective: Collective, adjoint: Collective) -> Collective:
    return lambda x, group: _Differentiable.apply(x, group, collective, adjoint)  # type: ignore[no-untyped-call]


def _all_to_all(x: Tensor, group: ProcessGroup) -> Tensor:
    received = x.new_empty(x.shape)
    dist.all_to_all_single(received, x, group=group)
    return received


def _all_gather(x: Tensor, group: ProcessGroup) -> Tensor:
    gathered = x.new_empty(group.size(), *x.shape)
    dist.all_gather(list(gathered), x, group=group)
    return gathered.flatten(0, 1)


def _reduce_scatter(x: Tensor, group: ProcessGroup) -> Tensor:
    """As many bytes as torch's own, but the sum is taken here, so half precision is rounded once."""
    return _all_to_all(x.unflatten(0, (group.size(), -1)), group).sum(0).to(x.dtype)


def _all_sum(x: Tensor, group: ProcessGroup) -> Tensor:
    total = x.clone()
    dist.all_reduce(total, group=group)
    return total


all_to_all = _with_adjoint(_all_to_all, _all_to_all)  # sends `x[r]` to rank r, and returns what each sent here
all_gather = _with_adjoint(_all_gather, _reduce_scatter)  # joins all ranks' `x` along the first dimension
all_sum = _with_adjoint(_all_sum, _all_sum)
# For a result that every rank goes on to use alike, and that counts once: each keeps the gradient of its own part.
shared_sum = _with_adjoint(_all_sum, lambda gradient, group: gradient)
