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
from axo_kernels.cpu_matmul import onednn_matmul, suits_onednn, suits_transposed_onednn
from axo_kernels.projection import Projection

Route = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # as `functional.linear`, on [rows, in_features]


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
            vars(layer).pop("forward", None)
            if forward is not None:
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
        weight, bias, a, b, scale, _ = self.projection
        assert isinstance(weight, Tensor)
        *leading, width = args[0].shape
        x = args[0].reshape(-1, width)
        kind = x.shape, x.dtype
        if kind not in self._routes:
            self._routes[kind] = _fastest_route(x, weight)
        output = self._routes[kind](x, weight, bias)
        if a is not None and b is not None:
            if x.dtype == output.dtype == a.dtype == b.dtype:
                output.addmm_(functional.linear(x, a), b.T, alpha=scale)
            else:  # a float32 adapter on a half-precision base, or autocast
                update = functional.linear(functional.linear(x.to(a.dtype), a), b)
                output = torch.add(output, update, alpha=scale).to(output.dtype)
        return output.view(*leading, output.shape[1])


def _fastest_route(x: Tensor, weight: Tensor) -> Route:
    if x.is_cpu and x.dtype == weight.dtype and not torch.is_autocast_enabled("cpu"):
        if suits_transposed_onednn(x, weight.T):
            return _by_transposed_onednn
        if suits_onednn(x, weight.T):
            return _by_onednn
    return functional.linear


def _by_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return onednn_matmul(x, weight.T, bias)


def _by_transposed_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output = onednn_matmul(weight, x.contiguous().T).T.contiguous()
    return output if bias is None else output.add_(bias)
