"""Projections with LoRA and the gated MLP, with backward passes that recompute their elementwise values.

A projection does not keep its input where that is a norm's output or a gated product. It keeps what those were made
from, which the backward pass needs anyway. So a layer keeps its norms' inputs, `gate`, `up` and attention's own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from axo_kernels.backends import elementwise_for
from axo_kernels.norm import Recipe, flat, recipe_of
from axo_kernels.projection import TENSORS, Casts, Linear, Projection, Settings
from axo_kernels.tiled_mlp import Gate, tiled_mlp
from axo_kernels.tiles import tiles_of


def project(x: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, ...]:
    """Each projection of the one input `x`, in the dtype that autocast would give."""
    return _projected(x, recipe_of(x), projections)


def gated_mlp(
    x: Tensor, inner: Sequence[Projection], down: Projection, activation: str, backend: str = "auto"
) -> Tensor:
    """down(activation(gate(x)) · up(x)). `inner` is gate and up, or one projection that gives both, gate first."""
    if len(tiles_of(x)) > 1:
        linears = [Linear.of(each, x) for each in (*inner, down)]
        like_gate = x.new_empty(0, len(linears[0].weight), dtype=linears[0].output_dtype(x.dtype))
        return tiled_mlp(x, linears, Gate(elementwise_for(backend, like_gate, is_norm=False), activation))
    parts = project(x, inner)
    gate = Gate(elementwise_for(backend, parts[0], is_norm=False), activation)
    return _projected(None, Recipe(parts, gate.forward), [down], gate.backward)[0]


class _Call(NamedTuple):
    """What the backward pass needs of one call, besides tensors.

    Attributes:
        rebuild: gives the input from the kept tensors.
        chain_rule: takes the input's gradient back to those. With it, the input itself is no part of the graph.
        shape, dtype: the input's.
    """

    settings: list[Settings]
    rebuild: Callable[..., Tensor]
    chain_rule: Callable[..., Sequence[Tensor]] | None
    shape: tuple[int, ...]
    dtype: torch.dtype


def _projected(
    x: Tensor | None,
    recipe: Recipe,
    projections: Sequence[Projection],
    chain_rule: Callable[..., Sequence[Tensor]] | None = None,
) -> tuple[Tensor, ...]:
    """Project `x`, or without it what `recipe` makes, and save only the recipe for the backward pass.

    The graph is made first, on empty outputs. Gradient checkpointing then stops before a layer's last matmul.
    """
    kept, rebuild = recipe
    like = kept[0] if x is None else x
    linears = [Linear.of(each, like) for each in projections]
    tokens, features = like.shape[:-1], linears[0].weight.shape[1]
    call = _Call([each.settings for each in linears], rebuild, chain_rule, (*tokens, features), like.dtype)
    layouts = [((*tokens, len(each.weight)), each.output_dtype(like.dtype)) for each in linears]
    sources = [each if chain_rule else each.detach() for each in kept]
    tensors = [tensor for each in linears for tensor in each.to_save()]
    outputs: tuple[Tensor, ...] = _Project.apply(call, layouts, x, *sources, *tensors)  # type: ignore[no-untyped-call]

    with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
        inputs = Casts(flat(rebuild(*kept) if x is None else x))
        for linear, output in zip(linears, outputs, strict=True):
            linear.forward(inputs, flat(output.data))
    return outputs


class _Project(torch.autograd.Function):
    """Its tensors are those kept for the input, and then each projection's. `_projected` fills in its outputs."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, layouts: list[tuple[torch.Size, torch.dtype]], x: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.call = call
        return tuple(tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in layouts)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, count = ctx.call, ctx.saved_tensors, TENSORS * len(grad_outputs)
        kept, needs = saved[:-count], ctx.needs_input_grad[-count:]
        used = {number: gradient for number, gradient in enumerate(grad_outputs) if gradient is not None}
        passes_on = used and any(ctx.needs_input_grad[:-count])
        grad_input = kept[0].new_empty(call.shape, dtype=call.dtype) if passes_on else None
        grad_rows = None if grad_input is None else flat(grad_input)
        gradients: list[Tensor | None] = [None] * count
        with torch.autocast(kept[0].device.type, enabled=False):
            inputs = Casts(flat(call.rebuild(*kept))) if any(needs) else None
            for number, grad_output in used.items():
                own = slice(TENSORS * number, TENSORS * (number + 1))
                linear = Linear.from_saved(saved[-count:], number, call.settings[number])
                gradients[own] = linear.backward(flat(grad_output), inputs, needs[own], grad_rows, number > min(used))
            del inputs
            if grad_rows is not None and call.chain_rule is not None:
                grad_kept = map(Tensor.view_as, call.chain_rule(grad_rows, *kept), kept)
                return None, None, None, *grad_kept, *gradients
        return None, None, grad_input, *[None] * len(kept), *gradients
