"""Faster forms of the operations in which a frozen vision tower spends its time on a CPU. They record no graph."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from axo_kernels.cpu_matmul import onednn_matmul, suits_onednn

_VALUES_IN_CACHE = 2**18
_LINEAR_TERM = 2 * math.sqrt(2 / math.pi)
_CUBIC_TERM = 0.044715 * _LINEAR_TERM


class FrozenOnCpu(TorchFunctionMode):
    """Any other operation, and any call that does not suit, runs as it is."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is functional.linear and not kwargs:
            return _linear(*args)
        if function is functional.gelu and kwargs == {"approximate": "tanh"} and args[0].dtype == torch.float32:
            return _gelu_tanh(*args)
        result = function(*args, **(kwargs or {}))
        # Patch embeddings are a convolution's output, transposed. Each sum would hand that layout to the next layer.
        return result.contiguous() if function is Tensor.add and result.ndim == 3 else result


def _linear(hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """By the library that the fused layers use on this CPU."""
    if type(weight.data) is Tensor and hidden.ndim > 1 and weight.dtype == hidden.dtype:
        rows = hidden.flatten(0, -2)
        if suits_onednn(rows, weight.T):
            return torch.unflatten(onednn_matmul(rows.contiguous(), weight.T, bias), 0, hidden.shape[:-1])
    return functional.linear(hidden, weight, bias)


def _gelu_tanh(x: Tensor) -> Tensor:
    """x (1 + tanh u) / 2 is x sigmoid(2u), and torch's sigmoid is several times as fast as its tanh."""
    output, linear_term = x.new_empty(x.shape), x.new_tensor(_LINEAR_TERM)
    for part, out in zip(x.reshape(-1).split(_VALUES_IN_CACHE), output.view(-1).split(_VALUES_IN_CACHE), strict=True):
        torch.addcmul(linear_term, part, part, value=_CUBIC_TERM, out=out).mul_(part).sigmoid_().mul_(part)
    return output
