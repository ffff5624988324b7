"""Differentiable collectives. Every rank's loss counts, so a gradient goes back to whichever rank sent the value."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def all_to_all(x: Tensor, group: Any) -> Tensor:
    """Send `x[r]` to rank r, and return what each rank sent here: [ranks, ...]."""
    received: Tensor = _AllToAll.apply(x, group)  # type: ignore[no-untyped-call]
    return received


def all_gather(x: Tensor, group: Any) -> Tensor:
    """All ranks' `x`, joined along the first dimension."""
    gathered: Tensor = _AllGather.apply(x, group)  # type: ignore[no-untyped-call]
    return gathered


def all_sum(x: Tensor, group: Any) -> Tensor:
    total: Tensor = _AllSum.apply(x, group)  # type: ignore[no-untyped-call]
    return total


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_to_all(gradient, ctx.group), None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        gathered = x.new_empty(group.size(), *x.shape)
        dist.all_gather(list(gathered), x.contiguous(), group=group)
        return gathered.flatten(0, 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # As many bytes as a reduce-scatter, but the sum is taken here, so half precision is rounded once.
        return all_to_all(gradient.unflatten(0, (ctx.group.size(), -1)), ctx.group).sum(0).to(gradient.dtype), None


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_sum(gradient, ctx.group), None
