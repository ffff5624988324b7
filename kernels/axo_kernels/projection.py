"""The arithmetic of one projection with LoRA, forward and backward, on [tokens, features]. It records no graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from axo_kernels.cpu_matmul import compute_dtype, has_mkl_on_amd, is_exact_float32
from axo_kernels.matmul import linear_into, matmul

TENSORS = 5  # that a projection gives to autograd: its weight, its bias, LoRA's two factors and the dropout's mask
_TOKENS_TO_MERGE = 512  # from here on, a pass over the weight costs less than LoRA's passes over the activations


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


class Casts(dict[torch.dtype, Tensor]):
    """A tensor in each dtype that is asked for, cast once."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __missing__(self, dtype: torch.dtype) -> Tensor:
        return self.setdefault(dtype, self.tensor.to(dtype))


class Settings(NamedTuple):
    """What one call of a projection has besides tensors. Its `scale` makes up for dropout."""

    dequantise: Callable[[], Tensor] | None
    scale: float
    autocast: torch.dtype | None


class Linear(NamedTuple):
    """One call of a projection: its weight is dequantised, and its dropout `mask` [tokens, in_features] is drawn."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None
    b: Tensor | None
    mask: Tensor | None
    settings: Settings

    @classmethod
    def of(cls, projection: Projection, like: Tensor) -> "Linear":
        """For an input with the tokens, dtype and device of `like`."""
        stored, bias, a, b, scale, dropout = projection
        weight, dequantise = (stored, None) if isinstance(stored, Tensor) else (stored(), stored)
        mask = None
        if dropout and a is not None:
            mask = like.new_empty(like.shape[:-1].numel(), a.shape[1], dtype=torch.bool).bernoulli_(1 - dropout)
        is_cast = torch.is_autocast_enabled(like.device.type) and like.dtype != torch.float64
        autocast = torch.get_autocast_dtype(like.device.type) if is_cast else None
        return cls(weight, bias, a, b, mask, Settings(dequantise, scale / (1 - dropout), autocast))

    def to_save(self) -> tuple[Tensor | None, ...]:
        return None if self.settings.dequantise else self.weight, self.bias, self.a, self.b, self.mask

    @classmethod
    def from_saved(cls, saved: Sequence[Tensor], number: int, settings: Settings) -> "Linear":
        """Projection `number` of those whose `to_save` stand in a row."""
        weight, bias, a, b, mask = saved[TENSORS * number : TENSORS * (number + 1)]
        return cls(settings.dequantise() if settings.dequantise else weight, bias, a, b, mask, settings)

    def output_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        return input_dtype if self.settings.dequantise else self._dtype(self.weight)

    def on_tile(self, tokens: slice) -> "Linear":
        return self if self.mask is None else self._replace(mask=self.mask[tokens])

    def forward(self, inputs: Casts, out: Tensor) -> None:
        weight, is_merged = self._matmul_weight(len(out))
        linear_into(out, inputs[weight.dtype], weight.T, self.bias)
        if self.a is not None and self.b is not None and not is_merged:
            dtype = self._dtype(self.a)
            low = self._low_rank(self._dropped(inputs[dtype]), self.a)
            linear_into(out, low, self.b.to(dtype).T, add=True)

    def backward(
        self, grad_output: Tensor, inputs: Casts | None, needs: Sequence[bool], grad_input: Tensor | None, add: bool
    ) -> list[Tensor | None]:
        """The gradients of `to_save`, in the dtype of their matmuls.

        Args:
            inputs: None where `needs` asks for no gradient.
            grad_input: receives the input's gradient, or has it added.
        """
        grad_outputs, is_merged = Casts(grad_output), False
        grad_weight = grad_bias = grad_a = grad_b = None
        if grad_input is not None:
            weight, is_merged = self._matmul_weight(len(grad_output))
            linear_into(grad_input, grad_outputs[weight.dtype], weight, add=add)
        if needs[0] and inputs is not None:
            dtype = self._dtype(self.weight)
            grad_weight = matmul(grad_outputs[dtype].T, inputs[dtype])
        if needs[1]:
            grad_bias = grad_output.sum(0, dtype=torch.promote_types(grad_output.dtype, torch.float32))
        if self.a is None or self.b is None:
            return [grad_weight, grad_bias, None, None, None]

        dtype = self._dtype(self.a)
        grad_low = self._low_rank(grad_outputs[dtype], self.b.T)
        if inputs is not None and (needs[2] or needs[3]):
            dropped = self._dropped(inputs[dtype])
            grad_a = _sum_over_tokens(grad_low, dropped).contiguous() if needs[2] else None
            if needs[3]:
                grad_b = _sum_over_tokens(self._low_rank(dropped, self.a), grad_outputs[dtype]).T.contiguous()
        if grad_input is not None and self.mask is not None:
            grad_input.add_(self._dropped(matmul(grad_low, self.a.to(dtype))))
        elif grad_input is not None and not is_merged:
            linear_into(grad_input, grad_low, self.a.to(dtype), add=True)
        return [grad_weight, grad_bias, grad_a, grad_b, None]

    def _matmul_weight(self, tokens: int) -> tuple[Tensor, bool]:
        """The weight to multiply by, and whether it is a copy that has LoRA added. Only float32 holds that sum."""
        weight = self.weight.to(self._dtype(self.weight))
        if self.a is None or self.b is None or self.mask is not None or tokens < _TOKENS_TO_MERGE:
            return weight, False
        if not is_exact_float32(weight) or self.a.dtype != weight.dtype:
            return weight, False
        return torch.addmm(weight, self.b, self.a, alpha=self.settings.scale), True

    def _low_rank(self, x: Tensor, factor: Tensor) -> Tensor:
        """scale · x factorᵀ, rounded once."""
        factor = factor.to(x.dtype)
        dtype = compute_dtype(x.dtype) if x.is_cpu else x.dtype
        zero = x.new_empty((), dtype=dtype)
        return torch.addmm(zero, x.to(dtype), factor.to(dtype).T, beta=0, alpha=self.settings.scale).to(x.dtype)

    def _dropped(self, x: Tensor) -> Tensor:
        """A CPU takes six times as long to multiply by a boolean mask."""
        return x if self.mask is None else torch.where(self.mask, x, 0)

    def _dtype(self, weight: Tensor) -> torch.dtype:
        return self.settings.autocast or weight.dtype


def _sum_over_tokens(low: Tensor, wide: Tensor) -> Tensor:
    """lowᵀ wide, [rank, features]. MKL is a third faster with the rank last on AMD's CPUs, and first on Intel's."""
    return matmul(wide.T, low).T if wide.is_cpu and has_mkl_on_amd() else matmul(low.T, wide)
