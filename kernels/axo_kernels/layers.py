"""RMSNorm, projections with LoRA, and the gated MLP, with backward passes that recompute their elementwise values.

A projection does not keep its input where that is a norm's output or a gated product. It keeps what those were made
from, which the backward pass needs anyway. So a layer keeps its norms' inputs, `gate`, `up` and attention's own.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from axo_kernels.backends import elementwise_for

_RECIPE = "_axo_recipe"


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
    form, dtype = elementwise_for(backend, x, is_norm=True), dtype or x.dtype

    def normed(x: Tensor, weight: Tensor, out: Tensor) -> Tensor:
        inverse: Tensor = form.norm_forward(_flat(x), weight, eps, offset, _flat(out))
        return inverse

    function: Any = _Norm  # `apply` has no annotations
    with torch.autocast(x.device.type, enabled=False):
        out: Tensor = function.apply(x, weight, normed, form, offset, dtype)
    setattr(out, _RECIPE, (x, weight, normed, (out._version, x._version)))
    return out


def project(x: Tensor, projections: Sequence[Projection]) -> tuple[Tensor, ...]:
    """Each projection of the one input `x`, in the dtype that autocast would give."""
    recipe: Any = getattr(x, _RECIPE, (x, None, None, None))
    source, weight, normed, versions = recipe
    if versions != (x._version, source._version):
        return _projected(x, (x,), projections, lambda kept: kept, None)
    shape, dtype = x.shape, x.dtype

    def again(source: Tensor, weight: Tensor) -> Tensor:
        normed(source, weight, out := source.new_empty(shape, dtype=dtype))
        return out

    return _projected(x, (source, weight), projections, again, None)


def gated_mlp(
    x: Tensor, inner: Sequence[Projection], down: Projection, activation: str, backend: str = "auto"
) -> Tensor:
    """down(activation(gate(x)) · up(x)). `inner` is gate and up, or one projection that gives both, gate first."""
    parts = project(x, inner)
    form = elementwise_for(backend, parts[0], is_norm=False)

    def halves(*kept: Tensor) -> Any:
        return map(_flat, kept) if len(kept) == 2 else _flat(kept[0]).chunk(2, 1)

    def gradients(upstream: Tensor, *kept: Tensor) -> Sequence[Tensor]:
        both = form.gate_backward(upstream, *halves(*kept), activation)
        return both if len(kept) == 2 else [torch.cat(both, 1)]

    return _projected(None, parts, [down], lambda *kept: form.gate_forward(*halves(*kept), activation), gradients)[0]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, normed: Any, form: Any, offset: float, dtype: Any) -> Tensor:
        out = x.new_empty(x.shape, dtype=dtype)
        ctx.save_for_backward(x, weight, normed(x, weight, out))
        ctx.form, ctx.offset = form, offset
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, inverse), trains = ctx.saved_tensors, ctx.needs_input_grad[1]
        with torch.autocast(x.device.type, enabled=False):
            of_x, of_weight = ctx.form.norm_backward(_flat(upstream), _flat(x), weight, inverse, ctx.offset, trains)
        return of_x.view(x.shape), of_weight, None, None, None, None


class _Call(NamedTuple):
    """What is no tensor about one call. `rebuild` gives the input from the kept tensors.

    With `gradients`, which takes the input's gradient back to those, the input itself is no part of the graph.
    """

    settings: list[tuple[Any, float, float]]  # each projection's dequantiser, scale and dropout
    rebuild: Callable[..., Tensor]
    gradients: Any
    like: tuple[torch.Size, torch.dtype]
    autocast: torch.dtype | None


def _projected(
    x: Tensor | None, kept: Sequence[Tensor], projections: Sequence[Projection], rebuild: Any, gradients: Any
) -> tuple[Tensor, ...]:
    """The graph is made first, on empty outputs. Gradient checkpointing then stops before a layer's last matmul."""
    like = kept[0] if x is None else x
    shape = like.shape if x is not None or len(kept) == 2 else like.chunk(2, -1)[0].shape
    is_cast = torch.is_autocast_enabled(like.device.type) and like.dtype != torch.float64
    autocast = torch.get_autocast_dtype(like.device.type) if is_cast else None
    tensors, settings, outputs, weights = [], [], [], []
    for weight, bias, a, b, scale, dropout in projections:
        unpack = None if isinstance(weight, Tensor) else weight
        weights.append(whole := weight if isinstance(weight, Tensor) else weight())
        outputs.append(((*shape[:-1], len(whole)), like.dtype if unpack else autocast or whole.dtype))
        mask = like.new_empty(shape[:-1].numel(), shape[-1], dtype=torch.bool) if dropout and a is not None else None
        tensors += [None if unpack else whole, bias, a, b, None if mask is None else mask.bernoulli_(1 - dropout)]
        settings.append((unpack, scale / (1 - dropout), dropout))
    call, function = _Call(settings, rebuild, gradients, (shape, like.dtype), autocast), _Project
    sources = [each if gradients else each.detach() for each in kept]
    results: tuple[Tensor, ...] = function.apply(call, outputs, x, *sources, *tensors)  # type: ignore[no-untyped-call]
    with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
        inputs = _Casts(_flat(rebuild(*kept) if x is None else x))
        for number, (result, weight) in enumerate(zip(results, weights, strict=True)):
            _, bias, a, b, mask = tensors[5 * number : 5 * number + 5]
            out, dtype = _flat(result.data), autocast or weight.dtype
            _matmul(out, inputs[dtype], weight.to(dtype).T, bias=bias)
            if a is not None and b is not None:
                dropped = inputs[dtype := autocast or a.dtype]
                low = _low_rank(dropped if mask is None else dropped * mask, a, settings[number][1])
                _matmul(out, low, b.to(dtype).T, add=True)
    return results


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, outputs: Any, x: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.call = call
        return tuple(tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        call, saved, needs = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[3:]
        first, (shape, dtype) = len(saved) - 5 * len(upstreams), call.like
        kept, found = saved[:first], [None] * len(saved)
        passes_on = ctx.needs_input_grad[2] or any(needs[:first])
        of_x = kept[0].new_empty(shape[:-1].numel(), shape[-1], dtype=dtype) if passes_on else None
        with torch.autocast(kept[0].device.type, enabled=False):
            inputs, is_first = _Casts(_flat(call.rebuild(*kept))) if any(needs[first:]) else None, True
            for number, upstream in enumerate(upstreams):
                if upstream is not None:
                    own = slice(first + 5 * number, first + 5 * number + 5)
                    layer = saved[own], needs[own], call.settings[number], call.autocast
                    found[own] = _differentiate(_flat(upstream), inputs, of_x, not is_first, *layer)
                    is_first = False
            del inputs
            if of_x is None or is_first:
                return None, None, None, *found
            if call.gradients is None:
                return None, None, of_x.view(shape), *found
            of_kept = (each.view(like.shape) for each, like in zip(call.gradients(of_x, *kept), kept, strict=True))
            return None, None, None, *of_kept, *found[first:]


def _differentiate(
    upstream: Tensor,
    inputs: Any,
    of_x: Tensor | None,
    add: bool,
    tensors: Any,
    needs: Any,
    settings: Any,
    autocast: Any,
) -> list[Any]:
    """One projection's gradients. That of its input goes into `of_x`."""
    (weight, bias, a, b, mask), (unpack, scale, _), upstreams = tensors, settings, _Casts(upstream)
    weight = unpack() if unpack else weight
    found: list[Any] = [None] * 5
    dtype = autocast or weight.dtype
    if of_x is not None:
        _matmul(of_x, upstreams[dtype], weight.to(dtype), add=add)
    if needs[0]:
        found[0] = (upstreams[dtype].T @ inputs[dtype]).to(weight.dtype)
    if needs[1]:
        found[1] = upstream.sum(0, dtype=torch.promote_types(upstream.dtype, torch.float32)).to(bias.dtype)
    if a is None:
        return found
    dtype = autocast or a.dtype
    of_low = _low_rank(upstreams[dtype], b.T, scale)
    if needs[2] or needs[3]:
        dropped = inputs[dtype] if mask is None else inputs[dtype] * mask
        found[2] = (of_low.T @ dropped).to(a.dtype) if needs[2] else None
        found[3] = (upstreams[dtype].T @ _low_rank(dropped, a, scale)).to(b.dtype) if needs[3] else None
    if of_x is not None and mask is None:
        _matmul(of_x, of_low, a.to(dtype), add=True)
    elif of_x is not None:
        of_x.add_((of_low @ a.to(dtype)).mul_(mask))
    return found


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
