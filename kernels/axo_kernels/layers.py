"""RMSNorm, projections with LoRA, and the gated MLP, with backward passes that recompute their elementwise values.

A projection does not keep its input where that is a norm's output or a gated product. It keeps what those were made
from, which the backward pass needs anyway. So a layer keeps its norms' inputs, `gate`, `up` and attention's own.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from axo_kernels.backends import elementwise_for

_RECIPE = "_axo_recipe"  # on a norm's output: what it was made from
_TENSORS = 5  # that each projection gives to autograd: its weight, its bias, LoRA's two factors and the dropout's mask


class Projection(NamedTuple):
    """x Wᵀ + bias + scale · dropout(x) Aᵀ Bᵀ.

    Attributes:
        weight: [out_features, in_features], or a function that dequantises it. The result then has the input's dtype.
        a, b: LoRA's factors, [rank, in_features] and [out_features, rank].
    """

    weight: Tensor | Callable[[], Tensor]
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    scale: float = 1.0
    dropout: float = 0.0


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, offset: float = 0.0, dtype: torch.dtype | None = None, backend: str = "auto"
) -> Tensor:
    """x / rms(x) · (offset + weight) over the last dimension, as `dtype` or else as `x`."""
    kernels = elementwise_for(backend, x, is_norm=True)
    with torch.autocast(x.device.type, enabled=False):
        out: Tensor = _Norm.apply(x, weight, kernels, eps, offset, dtype or x.dtype)  # type: ignore[no-untyped-call]
    rebuild = partial(_normalise, kernels=kernels, eps=eps, offset=offset, dtype=out.dtype)
    setattr(out, _RECIPE, (x, weight, rebuild, (out._version, x._version)))
    return out


def project(x: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, ...]:
    """Each projection of the one input `x`, in the dtype that autocast would give."""
    source, weight, normalise, versions = vars(x).get(_RECIPE, (x, None, None, None))
    if versions != (x._version, source._version):  # it is no norm's output, or has been written to since
        return _projected(x, (x,), projections, lambda kept: kept)
    return _projected(x, (source, weight), projections, lambda *kept: normalise(*kept)[0])


def gated_mlp(
    x: Tensor, inner: Sequence[Projection], down: Projection, activation: str, backend: str = "auto"
) -> Tensor:
    """down(activation(gate(x)) · up(x)). `inner` is gate and up, or one projection that gives both, gate first."""
    parts = project(x, inner)
    kernels = elementwise_for(backend, parts[0], is_norm=False)

    def gate_and_up(*kept: Tensor) -> Sequence[Tensor]:
        return [_flat(each) for each in kept] if len(kept) == 2 else _flat(kept[0]).chunk(2, 1)

    def chain_rule(grad_product: Tensor, *kept: Tensor) -> Sequence[Tensor]:
        both = kernels.gate_backward(grad_product, *gate_and_up(*kept), activation)
        return both if len(kept) == 2 else [torch.cat(both, 1)]

    return _projected(
        None, parts, [down], lambda *kept: kernels.gate_forward(*gate_and_up(*kept), activation), chain_rule
    )[0]


def _normalise(
    x: Tensor, weight: Tensor, kernels: ModuleType, eps: float, offset: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The norm's output, and 1 / rms(x)."""
    out = x.new_empty(x.shape, dtype=dtype)
    return out, kernels.norm_forward(_flat(x), weight, eps, offset, _flat(out))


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
        with torch.autocast(x.device.type, enabled=False):
            grad_input, grad_weight = ctx.kernels.norm_backward(
                _flat(grad_output), _flat(x), weight, inverse, ctx.offset, ctx.needs_input_grad[1]
            )
        return grad_input.view(x.shape), grad_weight, None, None, None, None


class _Call(NamedTuple):
    """What the backward pass needs of one call, besides tensors.

    Attributes:
        settings: each projection's dequantiser, if it has one, and its LoRA scale, which makes up for dropout.
        rebuild: gives the input from the kept tensors.
        chain_rule: takes the input's gradient back to those. With it, the input itself is no part of the graph.
        shape, dtype: the input's.
    """

    settings: list[tuple[Callable[[], Tensor] | None, float]]
    rebuild: Callable[..., Tensor]
    chain_rule: Callable[..., Sequence[Tensor]] | None
    shape: torch.Size
    dtype: torch.dtype
    autocast: torch.dtype | None


def _projected(
    x: Tensor | None,
    kept: Sequence[Tensor],
    projections: Sequence[Projection],
    rebuild: Callable[..., Tensor],
    chain_rule: Callable[..., Sequence[Tensor]] | None = None,
) -> tuple[Tensor, ...]:
    """Project `x`, or without it `rebuild(*kept)`, and save only `kept` for the backward pass.

    The graph is made first, on empty outputs. Gradient checkpointing then stops before a layer's last matmul.
    """
    like = kept[0] if x is None else x
    shape = like.shape if x is not None or len(kept) == 2 else like.chunk(2, -1)[0].shape
    is_cast = torch.is_autocast_enabled(like.device.type) and like.dtype != torch.float64
    autocast = torch.get_autocast_dtype(like.device.type) if is_cast else None
    tensors, settings, layouts, weights = [], [], [], []
    for stored, bias, a, b, scale, dropout in projections:
        weight, dequantise = (stored, None) if isinstance(stored, Tensor) else (stored(), stored)
        mask = like.new_empty(shape[:-1].numel(), shape[-1], dtype=torch.bool) if dropout and a is not None else None
        weights.append(weight)
        layouts.append(((*shape[:-1], len(weight)), like.dtype if dequantise else autocast or weight.dtype))
        tensors += [None if dequantise else weight, bias, a, b, None if mask is None else mask.bernoulli_(1 - dropout)]
        settings.append((dequantise, scale / (1 - dropout)))
    call = _Call(settings, rebuild, chain_rule, shape, like.dtype, autocast)
    sources = [each if chain_rule else each.detach() for each in kept]
    outputs: tuple[Tensor, ...] = _Project.apply(call, layouts, x, *sources, *tensors)  # type: ignore[no-untyped-call]

    with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
        inputs = _Casts(_flat(rebuild(*kept) if x is None else x))
        for number, (output, weight) in enumerate(zip(outputs, weights, strict=True)):
            _, bias, a, b, mask = tensors[_TENSORS * number : _TENSORS * (number + 1)]
            out, dtype = _flat(output.data), autocast or weight.dtype
            _matmul(out, inputs[dtype], weight.to(dtype).T, bias=bias)
            if a is not None and b is not None:
                dtype = autocast or a.dtype
                dropped = inputs[dtype] if mask is None else inputs[dtype] * mask
                _matmul(out, _low_rank(dropped, a, settings[number][1]), b.to(dtype).T, add=True)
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
        call, saved, needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[3:]
        kept = saved[: len(saved) - _TENSORS * len(grad_outputs)]
        used = {number: gradient for number, gradient in enumerate(grad_outputs) if gradient is not None}
        passes_on = used and (ctx.needs_input_grad[2] or any(needs[: len(kept)]))
        grad_input = kept[0].new_empty(call.shape[:-1].numel(), call.shape[-1], dtype=call.dtype) if passes_on else None
        gradients: list[Tensor | None] = [None] * len(saved)
        with torch.autocast(kept[0].device.type, enabled=False):
            inputs = _Casts(_flat(call.rebuild(*kept))) if any(needs[len(kept) :]) else {}
            for number, grad_output in used.items():
                own = slice(len(kept) + _TENSORS * number, len(kept) + _TENSORS * (number + 1))
                projection = saved[own], needs[own], call.settings[number], call.autocast
                gradients[own] = _differentiate(_flat(grad_output), inputs, grad_input, number > min(used), *projection)
            del inputs
            if grad_input is not None and call.chain_rule is not None:
                gradients[: len(kept)] = map(Tensor.view_as, call.chain_rule(grad_input, *kept), kept)
                return None, None, None, *gradients
        return None, None, None if grad_input is None else grad_input.view(call.shape), *gradients


def _differentiate(
    grad_output: Tensor,
    inputs: Mapping[torch.dtype, Tensor],
    grad_input: Tensor | None,
    add: bool,
    tensors: Sequence[Any],
    needs: Sequence[bool],
    settings: tuple[Callable[[], Tensor] | None, float],
    autocast: torch.dtype | None,
) -> list[Tensor | None]:
    """The gradients of one projection's tensors. That of its input is written into `grad_input`, or added to it."""
    weight, bias, a, b, mask = tensors
    dequantise, scale = settings
    weight = dequantise() if dequantise else weight
    grad_outputs, dtype = _Casts(grad_output), autocast or weight.dtype
    if grad_input is not None:
        _matmul(grad_input, grad_outputs[dtype], weight.to(dtype), add=add)
    wide = torch.promote_types(grad_output.dtype, torch.float32)
    grad_weight = (grad_outputs[dtype].T @ inputs[dtype]).to(weight.dtype) if needs[0] else None
    grad_bias = grad_output.sum(0, dtype=wide).to(bias.dtype) if needs[1] else None
    if a is None:
        return [grad_weight, grad_bias, None, None, None]

    dtype, grad_a, grad_b = autocast or a.dtype, None, None
    grad_low = _low_rank(grad_outputs[dtype], b.T, scale)
    if needs[2] or needs[3]:
        dropped = inputs[dtype] if mask is None else inputs[dtype] * mask
        grad_a = (grad_low.T @ dropped).to(a.dtype) if needs[2] else None
        grad_b = (grad_outputs[dtype].T @ _low_rank(dropped, a, scale)).to(b.dtype) if needs[3] else None
    if grad_input is not None and mask is None:
        _matmul(grad_input, grad_low, a.to(dtype), add=True)
    elif grad_input is not None:
        grad_input.add_((grad_low @ a.to(dtype)).mul_(mask))
    return [grad_weight, grad_bias, grad_a, grad_b, None]


class _Casts(dict[torch.dtype, Tensor]):
    """A tensor in each dtype that is asked for, cast once."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __missing__(self, dtype: torch.dtype) -> Tensor:
        return self.setdefault(dtype, self.tensor.to(dtype))


def _low_rank(x: Tensor, factor: Tensor, scale: float) -> Tensor:
    return torch.addmm(x.new_empty(()), x, factor.to(x.dtype).T, beta=0, alpha=scale)


def _matmul(out: Tensor, left: Tensor, right: Tensor, add: bool = False, bias: Tensor | None = None) -> None:
    if out.dtype != left.dtype:
        product = left @ right if bias is None else torch.addmm(bias.to(left.dtype), left, right)
        out.add_(product) if add else out.copy_(product)
    elif bias is None:
        out.addmm_(left, right, beta=int(add))
    else:
        torch.addmm(bias.to(left.dtype), left, right, out=out)


def _flat(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])
