"""What a backend of attention provides, and the one autograd function that all of them run under.

That function keeps the query, key, value, output and log-sum-exp, and nothing else. Whatever a kernel needs beyond
them, such as gathered keys or padded heads, is made again in the backward pass.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from axo_core.attention.blocks import Blocks, Rule
from axo_core.devices import forked_rng

Pair = tuple[Tensor, Tensor]
Gradients = tuple[Tensor, Tensor, Tensor]  # of the query, the key and the value
# A differentiable function from the keys and values that are kept to those that the blocks refer to.
GatherKeys = Callable[[Tensor, Tensor], Pair]


class Outcome(NamedTuple):
    """What the backward pass knows of each query. The log-sum-exp is [tokens, heads], and the rest have a size too."""

    grad_output: Tensor
    output: Tensor
    log_sum_exp: Tensor


class Backend(ABC):
    """A way to attend over blocks. Tensors are [tokens, heads, size], and the rule has its scale filled in."""

    name: str

    @abstractmethod
    def obstacle(self, query: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> str | None:
        """Why it cannot take this call, as words that follow its name, or None if it can."""

    def head_sizes(self, key_size: int, value_size: int) -> tuple[int, int]:
        """The sizes to which the heads of queries and keys, and of values, must be padded with zeros."""
        return key_size, value_size

    @abstractmethod
    def forward(self, query: Tensor, key: Tensor, value: Tensor, blocks: Blocks, rule: Rule) -> Pair:
        """The output, and the log-sum-exp of each query's scores."""

    @abstractmethod
    def backward(
        self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome, blocks: Blocks, rule: Rule
    ) -> Gradients:
        """The gradients. `outcome` may be that of a softmax over more than these keys, such as one with a sink."""


@dataclass(frozen=True)
class Attention:
    """One differentiable call of a backend."""

    backend: Backend
    blocks: Blocks
    rule: Rule
    gather_keys: GatherKeys | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Pair:
        result: Pair = _Function.apply(query, key, value, sinks, self)  # type: ignore[no-untyped-call]
        return result

    def gathered(self, key: Tensor, value: Tensor) -> Pair:
        return (key, value) if self.gather_keys is None else self.gather_keys(key, value)

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Pair:
        if self.blocks.queries != len(query) or self.blocks.end_of_keys > len(key):
            raise ValueError(
                f"The blocks have {self.blocks.queries} queries and keys up to {self.blocks.end_of_keys}, but "
                f"attention got {len(query)} queries and {len(key)} keys."
            )
        output, log_sum_exp = self.backend.forward(*self._padded(query, key, value), self.blocks, self.rule)
        return _resized(output, value.shape[-1]), log_sum_exp

    def backward(self, query: Tensor, key: Tensor, value: Tensor, outcome: Outcome) -> list[Tensor]:
        inputs = self._padded(query, key, value)
        grad_output, output = (_resized(x, inputs[2].shape[-1]) for x in outcome[:2])
        outcome = Outcome(grad_output, output, outcome.log_sum_exp)
        gradients = self.backend.backward(*inputs, outcome, self.blocks, self.rule)
        return [_resized(gradient, x.shape[-1]) for gradient, x in zip(gradients, (query, key, value), strict=True)]

    def _padded(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        key_size, value_size = self.backend.head_sizes(key.shape[-1], value.shape[-1])
        return _resized(query, key_size), _resized(key, key_size), _resized(value, value_size)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, call: Attention) -> Pair:
        ctx.call = call
        ctx.random_state = _random_state(query.device) if call.rule.dropout else None
        ctx.set_materialize_grads(False)
        with without_autocast(query.device):
            output, log_sum_exp = call.forward(query, *call.gathered(key, value))
            if sinks is not None:  # a sink is one more score, whose value is zero
                output = output * torch.sigmoid(log_sum_exp - sinks).unsqueeze(-1)
                log_sum_exp = torch.logaddexp(log_sum_exp, sinks.to(log_sum_exp.dtype))
        output = output.to(query.dtype).contiguous()
        ctx.save_for_backward(query, key, value, sinks, output, log_sum_exp)
        return output, log_sum_exp

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor | None, grad_log_sum_exp: Tensor | None) -> tuple[Tensor | None, ...]:
        query, kept_key, kept_value, sinks, output, log_sum_exp = ctx.saved_tensors
        call: Attention = ctx.call
        grad_output = torch.zeros_like(output) if grad_output is None else grad_output
        key, value = kept_key, kept_value
        if call.gather_keys is not None:
            kept_key, kept_value = (x.detach().requires_grad_() for x in (kept_key, kept_value))
            with torch.enable_grad():
                key, value = call.gather_keys(kept_key, kept_value)

        with without_autocast(query.device), _replayed(ctx.random_state, query.device):
            outcome = Outcome(grad_output, output, log_sum_exp)
            grad_query, grad_key, grad_value = call.backward(query, key, value, outcome)
            if grad_log_sum_exp is not None:
                outcome = _outcome_for_log_sum_exp(grad_log_sum_exp, output, log_sum_exp)
                more_query, more_key, _ = call.backward(query, key, torch.zeros_like(value), outcome)
                grad_query, grad_key = grad_query + more_query, grad_key + more_key

        grad_key, grad_value = grad_key.to(key.dtype), grad_value.to(value.dtype)
        if call.gather_keys is not None:
            grad_key, grad_value = torch.autograd.grad((key, value), (kept_key, kept_value), (grad_key, grad_value))
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            grad_scores = -(grad_output.to(log_sum_exp.dtype) * output).sum(-1)
            if grad_log_sum_exp is not None:
                grad_scores += grad_log_sum_exp
            grad_sinks = (torch.exp(sinks - log_sum_exp) * grad_scores).sum(0).to(sinks.dtype)
        return grad_query.to(query.dtype), grad_key, grad_value, grad_sinks, None


def _outcome_for_log_sum_exp(gradient: Tensor, output: Tensor, log_sum_exp: Tensor) -> Outcome:
    """Kernels take no gradient of the log-sum-exp. With values of zero, this outcome has the same effect.

    A score's gradient is its weight × (grad_output · value - grad_output · output), which is then weight × `gradient`.
    """
    grad_output = pad(gradient.unsqueeze(-1), (0, output.shape[-1] - 1)).to(output.dtype)
    return Outcome(grad_output, torch.full_like(output, -1), log_sum_exp)


def _resized(x: Tensor, size: int) -> Tensor:
    """`x` with heads of `size`, and with the dense last dimension that all kernels need."""
    if x.shape[-1] != size:
        x = pad(x, (0, size - x.shape[-1]))
    return x if x.stride(-1) == 1 else x.contiguous()


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if is_autocasting(device) else nullcontext()


def is_autocasting(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _random_state(device: torch.device) -> Tensor | None:
    if device.type == "meta":
        return None
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


@contextmanager
def _replayed(random_state: Tensor | None, device: torch.device) -> Iterator[None]:
    """Within it, dropout drops what it did in the forward pass, so that no mask need be kept."""
    if random_state is None:
        yield
        return
    with forked_rng(device):
        if device.type == "cpu":
            torch.set_rng_state(random_state)
        else:
            torch.get_device_module(device).set_rng_state(random_state, device)
        yield
