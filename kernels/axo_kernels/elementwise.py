"""The elementwise work of a decoder layer, in torch operations. Tensors are [tokens, features]."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

_aten = torch.ops.aten
# name: the function, and its backward pass from the output's gradient and the input
ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "silu": (functional.silu, _aten.silu_backward),
    "gelu": (functional.gelu, _aten.gelu_backward),
    "gelu_tanh": (partial(functional.gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")),
}


def norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor) -> Tensor:
    """Write x / rms(x) · (offset + weight) into `out`, and return 1 / rms(x): [tokens, 1], in at least float32."""
    wide = torch.promote_types(x.dtype, torch.float32)
    inverse: Tensor = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=wide)
    inverse.square_().div_(x.shape[1]).add_(eps).rsqrt_()
    torch.mul(torch.mul(x, inverse, out=out if out.dtype == wide else None), weight.to(wide) + offset, out=out)
    return inverse


def norm_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, offset: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    scale, unit = weight.to(inverse.dtype) + offset, x * inverse
    products = grad_output * unit
    grad_weight = products.sum(0).to(weight.dtype) if trains else None
    mean = (products @ scale).div_(-x.shape[1])
    grad_input = torch.mul(grad_output, scale, out=products).addcmul_(unit, mean[:, None])
    return grad_input.mul_(inverse).to(x.dtype), grad_weight


def gate_forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation][0](gate).mul_(up)


def gate_backward(grad_output: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`. It overwrites `grad_output`."""
    function, derivative = ACTIVATIONS[activation]
    grad_up = function(gate).mul_(grad_output)
    return derivative(grad_output.mul_(up), gate), grad_up
