"""Runs LoRA layers as three matmuls while decoding, where PEFT's own Python costs as much as a fifth of a step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from axo_core.model.hooks import users_global_hooks, wrap_forward
from axo_core.model.patches.fused_layers import Unfusable, is_projection, projection_of
from axo_core.model.structure import is_sharded
from axo_kernels.layers import Projection


@contextmanager
def direct_projections(model: nn.Module) -> Iterator[None]:
    """Within it, weights and adapters must not change. A layer with a hook or another kind of adapter is left alone."""
    may_patch = not is_sharded(model) and not any(users_global_hooks())
    projections = dict(_plain_projections(model)) if may_patch else {}
    before = {layer: vars(layer).get("forward") for layer in projections}
    try:
        for layer, projection in projections.items():
            wrap_forward(layer, partial(_forward, projection))
        yield
    finally:
        for layer, forward in before.items():
            vars(layer).pop("forward", None)
            if forward is not None:
                layer.forward = forward


def _plain_projections(module: nn.Module) -> Iterator[tuple[nn.Module, Projection]]:
    for child in module.children():
        if not is_projection(child):
            yield from _plain_projections(child)
            continue
        try:
            projection = projection_of(child)
        except Unfusable:
            continue
        if isinstance(projection.weight, Tensor):  # bitsandbytes has kernels of its own for a few rows
            yield child, projection


def _forward(projection: Projection, own: Callable[..., Tensor], /, *args: Tensor, **kwargs: object) -> Tensor:
    if kwargs or len(args) != 1:
        return own(*args, **kwargs)
    weight, bias, a, b, scale, _ = projection
    assert isinstance(weight, Tensor)
    x = args[0].reshape(-1, args[0].shape[-1])
    output = functional.linear(x, weight, bias)
    if a is not None and b is not None:
        low_rank = functional.linear(x.to(a.dtype), a)
        if output.dtype == low_rank.dtype == b.dtype:
            output.addmm_(low_rank, b.T, alpha=scale)
        else:  # a float32 adapter on a half-precision base, or autocast
            output = torch.add(output, functional.linear(low_rank, b), alpha=scale).to(output.dtype)
    return output.view(*args[0].shape[:-1], len(weight))
