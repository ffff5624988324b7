"""RMSNorm, whose output remembers what it was made from. A projection then keeps that, and not the output."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from axo_kernels.backends import elementwise_for
from axo_kernels.tiles import tiles_of

_RECIPE = "_axo_recipe"


class Recipe(NamedTuple):
    """`rebuild(*kept)` gives a tensor again. The first of `kept` has its tokens, and may be cut to a tile of them."""

    kept: tuple[Tensor, ...]
    rebuild: Callable[..., Tensor]


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, offset: float = 0.0, dtype: torch.dtype | None = None, backend: str = "auto"
) -> Tensor:
    """x / rms(x) · (offset + weight) over the last dimension, as `dtype` or else as `x`."""
    kernels = elementwise_for(backend, x, is_norm=True)
    with torch.autocast(x.device.type, enabled=False):
        out: Tensor = _Norm.apply(x, weight, kernels, eps, offset, dtype or x.dtype)  # type: ignore[no-untyped-call]
    normalise = partial(_normalise, kernels=kernels, eps=eps, offset=offset, dtype=out.dtype)
    recipe = Recipe((x, weight), lambda *kept: normalise(*kept)[0])
    setattr(out, _RECIPE, (recipe, (out._version, x._version)))
    return out


def recipe_of(x: Tensor) -> Recipe:
    """The norm that made `x`. If none did, or either side has been written to since, `x` itself is kept."""
    recipe, versions = vars(x).get(_RECIPE, (None, None))
    if isinstance(recipe, Recipe) and versions == (x._version, recipe.kept[0]._version):
        return recipe
    return Recipe((x,), lambda kept: kept)


def flat(x: Tensor) -> Tensor:
    """[tokens, features]."""
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _normalise(
    x: Tensor, weight: Tensor, kernels: ModuleType, eps: float, offset: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The norm's output, and 1 / rms(x)."""
    out, rows = x.new_empty(x.shape, dtype=dtype), flat(x)
    inverses = [kernels.norm_forward(rows[tile], weight, eps, offset, flat(out)[tile]) for tile in tiles_of(x)]
    return out, inverses[0] if len(inverses) == 1 else torch.cat(inverses)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, kernels: ModuleType, eps: float, offset: float, dtype: torch.dtype
    ) -> Tensor:
        out, inverse = _normalise(x, weight, kernels, eps, offset, dtype)
        ctx.save_for_backward(x, weight, inverse)
        ctx.kernels, ctx.offset = kernels, offset
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse = ctx.saved_tensors
        rows, grad_rows, tiles, trains = flat(x), flat(grad_output), tiles_of(x), ctx.needs_input_grad[1]
        backward = ctx.kernels.norm_backward
        with torch.autocast(x.device.type, enabled=False):
            if len(tiles) == 1:
                grad_input, grad_weight = backward(grad_rows, rows, weight, inverse, ctx.offset, trains)
                return grad_input.view(x.shape), grad_weight, None, None, None, None

            grad_input, parts = rows.new_empty(rows.shape), []
            for tile in tiles:
                grad_tile, part = backward(grad_rows[tile], rows[tile], weight, inverse[tile], ctx.offset, trains)
                grad_input[tile] = grad_tile
                parts.append(part)
        grad_weight = torch.stack(parts).sum(0) if trains else None
        return grad_input.view(x.shape), grad_weight, None, None, None, None
