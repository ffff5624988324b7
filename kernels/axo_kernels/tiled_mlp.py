"""The gated MLP of a long row, a tile of tokens at a time. It keeps only what its input was made from."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from axo_kernels.norm import flat, recipe_of
from axo_kernels.projection import TENSORS, Casts, Linear, Settings
from axo_kernels.tiles import tiles_of


class Gate(NamedTuple):
    """activation(gate) · up, where the `parts` are gate and up [tokens, width], or one tensor with both."""

    kernels: ModuleType
    activation: str

    def forward(self, *parts: Tensor) -> Tensor:
        product: Tensor = self.kernels.gate_forward(*_gate_and_up(parts), self.activation)
        return product

    def backward(self, grad_product: Tensor, *parts: Tensor) -> Sequence[Tensor]:
        """The gradients of `parts`. It overwrites `grad_product`."""
        both = self.kernels.gate_backward(grad_product, *_gate_and_up(parts), self.activation)
        return both if len(parts) == 2 else [torch.cat(both, 1)]


def _gate_and_up(parts: Sequence[Tensor]) -> Sequence[Tensor]:
    return [flat(each) for each in parts] if len(parts) == 2 else flat(parts[0]).chunk(2, 1)


class _Call(NamedTuple):
    """What the backward pass needs besides tensors. `dtype` is the input's."""

    settings: list[Settings]
    rebuild: Callable[..., Tensor]
    gate: Gate
    dtype: torch.dtype


def tiled_mlp(x: Tensor, linears: Sequence[Linear], gate: Gate) -> Tensor:
    """The last of `linears` is the down projection. As in `layers.py`, the graph is made before the values."""
    *inner, down = linears
    kept, rebuild = recipe_of(x)
    call = _Call([each.settings for each in linears], rebuild, gate, x.dtype)
    layout = (*x.shape[:-1], len(down.weight)), down.output_dtype(inner[0].output_dtype(x.dtype))
    tensors = [each.detach() for each in kept] + [tensor for each in linears for tensor in each.to_save()]
    output: Tensor = _TiledMlp.apply(call, layout, x, *tensors)  # type: ignore[no-untyped-call]
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        rows, out = flat(x), flat(output.data)
        for tile in tiles_of(x):
            parts = _project(Casts(rows[tile]), [each.on_tile(tile) for each in inner])
            down.on_tile(tile).forward(Casts(gate.forward(*parts)), out[tile])
    return output


def _project(inputs: Casts, inner: Sequence[Linear]) -> list[Tensor]:
    x = inputs.tensor
    parts = [x.new_empty(len(x), len(each.weight), dtype=each.output_dtype(x.dtype)) for each in inner]
    for linear, out in zip(inner, parts, strict=True):
        linear.forward(inputs, out)
    return parts


class _TiledMlp(torch.autograd.Function):
    """Its tensors are those kept for the input, and then each projection's. `tiled_mlp` fills in its output."""

    @staticmethod
    def forward(ctx: Any, call: _Call, layout: tuple[torch.Size, torch.dtype], x: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.call = call
        return x.new_empty(layout[0], dtype=layout[1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        call, saved = ctx.call, ctx.saved_tensors
        count = TENSORS * len(call.settings)
        source, *other_kept = saved[:-count]
        linears = [Linear.from_saved(saved[-count:], number, each) for number, each in enumerate(call.settings)]
        rows, grad_rows, needs = flat(source), flat(grad_output), ctx.needs_input_grad[-count:]
        grad_input = rows.new_empty(rows.shape, dtype=call.dtype) if ctx.needs_input_grad[2] else None
        totals: list[Tensor | None] = [None] * count
        with torch.autocast(source.device.type, enabled=False):
            for tile in tiles_of(source):
                inputs, on_tile = Casts(call.rebuild(rows[tile], *other_kept)), [each.on_tile(tile) for each in linears]
                grad_tile = None if grad_input is None else grad_input[tile]
                gradients = _differentiate(grad_rows[tile], inputs, on_tile, call.gate, needs, grad_tile)
                totals = list(map(_accumulate, totals, gradients))
        grad_kept = [None] * (1 + len(other_kept))
        return None, None, None if grad_input is None else grad_input.view(source.shape), *grad_kept, *totals


def _differentiate(
    grad_output: Tensor,
    inputs: Casts,
    linears: Sequence[Linear],
    gate: Gate,
    needs: Sequence[bool],
    grad_input: Tensor | None,
) -> list[Tensor | None]:
    """One tile's share of the gradients of the projections' tensors. That of its input goes into `grad_input`."""
    *inner, down = linears
    parts = _project(inputs, inner)
    product = gate.forward(*parts)
    grad_product = torch.empty_like(product)
    grad_down = down.backward(grad_output, Casts(product), needs[-TENSORS:], grad_product, add=False)
    del product
    gradients = []
    for number, grad_part in enumerate(gate.backward(grad_product, *parts)):
        own = needs[TENSORS * number : TENSORS * (number + 1)]
        gradients += inner[number].backward(grad_part, inputs, own, grad_input, add=number > 0)
    return gradients + grad_down


def _accumulate(total: Tensor | None, gradient: Tensor | None) -> Tensor | None:
    """In at least float32. Autograd rounds the sum to its tensor's dtype."""
    if gradient is None:
        return None
    return gradient.to(torch.promote_types(gradient.dtype, torch.float32)) if total is None else total.add_(gradient)
