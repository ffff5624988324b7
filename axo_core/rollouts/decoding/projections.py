"""Runs projections as bare matmuls while decoding, when each has so few rows that PEFT's own Python would show."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional

from axo_core.model.hooks import is_wrapped, users_global_hooks, wrap_forward
from axo_core.model.patches.fused_layers import Unfusable, is_projection, projection_of
from axo_core.model.structure import is_sharded
from axo_core.rollouts.decoding.thin_linear import ThinLinear, suits_thin_linear
from axo_kernels.cpu_matmul import onednn_matmul, suits_onednn
from axo_kernels.projection import Projection

Route = Callable[[Tensor], Tensor]  # from [rows, in_features] to [rows, out_features]


@contextmanager
def direct_projections(model: nn.Module) -> Iterator[None]:
    """Within it, weights and adapters must not change. A layer with a hook or another kind of adapter is left alone."""
    is_split = any("_hf_hook" in vars(module) for module in model.modules())
    may_patch = not (is_split or is_sharded(model) or any(users_global_hooks()))
    projections = dict(_plain_projections(model)) if may_patch else {}
    before = {layer: vars(layer).get("forward") for layer in projections}
    try:
        for layer, projection in projections.items():
            wrap_forward(layer, _Direct(projection))
        yield
    finally:
        for layer, forward in before.items():
            if forward is None:
                vars(layer).pop("forward", None)
            else:
                layer.forward = forward


def _plain_projections(module: nn.Module) -> Iterator[tuple[nn.Module, Projection]]:
    for child in module.children():
        if not is_projection(child):
            yield from _plain_projections(child)
            continue
        try:
            projection = Projection(child.weight, child.bias) if _is_idle_head(child) else projection_of(child)
        except Unfusable:
            continue
        if isinstance(projection.weight, Tensor):  # bitsandbytes has kernels of its own for a few rows
            yield child, projection


def _is_idle_head(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it is a plain Linear but for the fused head, which acts only when a loss asks it to."""
    head, forward = vars(layer).get("_axo_head"), vars(layer).get("forward")
    if head is None or not isinstance(forward, partial) or not is_wrapped(forward, head._forward):
        return False
    return getattr(forward.args[0], "__func__", None) is nn.Linear.forward and type(layer.weight) is nn.Parameter


class _Direct:
    """Stands in for one layer's `forward`."""

    def __init__(self, projection: Projection) -> None:
        self.projection = projection
        self._routes: dict[tuple[torch.Size, torch.dtype], Route] = {}

    def __call__(self, own: Callable[..., Tensor], /, *args: Tensor, **kwargs: object) -> Tensor:
        if kwargs or len(args) != 1:
            return own(*args, **kwargs)
        *leading, width = args[0].shape
        x = args[0].reshape(-1, width)
        kind = x.shape, x.dtype
        if kind not in self._routes:
            self._routes[kind] = _fastest_route(x, self.projection)
        output = self._routes[kind](x)
        return output.view(*leading, output.shape[1])


def _fastest_route(x: Tensor, projection: Projection) -> Route:
    weight, bias, a, b, scale = projection[:5]
    assert isinstance(weight, Tensor)
    is_as_given = x.is_cpu and x.dtype == weight.dtype and not torch.is_autocast_enabled("cpu")
    if is_as_given and suits_thin_linear(x, weight, a, b):
        return ThinLinear(weight, bias, a, b, scale)
    by_onednn = is_as_given and suits_onednn(x, weight.T)

    def route(x: Tensor) -> Tensor:
        output = onednn_matmul(x, weight.T, bias) if by_onednn else functional.linear(x, weight, bias)
        if a is None or b is None:
            return output
        if x.dtype == output.dtype == a.dtype == b.dtype:
            return output.addmm_(functional.linear(x, a), b.T, alpha=scale)
        # A float32 adapter on a half-precision base, or autocast.
        update = functional.linear(functional.linear(x.to(a.dtype), a), b)
        return torch.add(output, update, alpha=scale).to(output.dtype)

    return route
