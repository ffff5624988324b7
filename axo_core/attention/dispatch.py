"""The one attention function. It picks a backend for each call, and trusts a kernel only after checking it."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from axo_core.attention.per_segment import per_segment_attention
from axo_core.attention.segments import Rule, Segments
from axo_core.attention.varlen import TORCH_KERNEL, Kernel, varlen_attention

_verdicts: dict[Hashable, bool] = {}


def segment_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    rule: Rule,
    sinks: Tensor | None = None,
    kernel: Kernel = TORCH_KERNEL,
) -> Tensor:
    """Attend over `segments`. Tensors are [tokens, heads, size], and hold this rank's tokens."""
    query, key, value = in_autocast_dtype(query, key, value)

    def attend(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> Tensor:
        if sinks is None and kernel.handles(query, value, rule) and _is_sound(kernel, query, key, rule):
            return varlen_attention(query, key, value, segments, rule, kernel)
        return per_segment_attention(query, key, value, sinks, segments, rule)

    if segments.exchange is None:
        return attend(query, key, value, sinks)
    return segments.exchange(attend, query, key, value, sinks)


def in_autocast_dtype(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotary embeddings leave queries and keys in float32, beside half-precision values."""
    device = query.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device) and query.dtype != torch.float64:
        query, key, value = (x.to(torch.get_autocast_dtype(device)) for x in (query, key, value))
    return query, key, value


def _is_sound(kernel: Kernel, query: Tensor, key: Tensor, rule: Rule) -> bool:
    # A short window or chunk stands for any, so that the small input reaches past it.
    rule = replace(rule, window=rule.window and 5, chunk=rule.chunk and 7, dropout=0.0)
    case = (kernel.name, query.device, query.dtype, query.shape[1:], key.shape[1:], rule)
    if case not in _verdicts:
        try:
            fault = _fault(kernel, query, key, rule)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            fault = f"raised {type(error).__name__}: {error}"
        _verdicts[case] = fault is None
        if fault:
            warnings.warn(f"{kernel.name} {fault}. Attention falls back to one call a segment.", stacklevel=2)
    return _verdicts[case]


def _fault(kernel: Kernel, query: Tensor, key: Tensor, rule: Rule) -> str | None:
    """Compare the kernel's output and gradients with the per-segment backend's, on a sample and a pair."""
    segments = Segments([9, 11, 6, 13], [-1, -1, 1, 1])
    generator = torch.Generator().manual_seed(0)

    def run(attend: Callable[..., Tensor], dtype: torch.dtype, *tensors: Tensor) -> Tensor:
        *inputs, grad_output = (x.to(query.device, dtype, copy=True) for x in tensors)
        output = attend(*(x.requires_grad_() for x in inputs), segments=segments, rule=rule)
        return torch.cat([x.detach().flatten() for x in (output, *torch.autograd.grad(output, inputs, grad_output))])

    # Gradient checkpointing expects the same saved tensors and operations on its second pass, so hide these from it.
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(query.device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x),
    ):
        shapes = [(segments.tokens, *x.shape[1:]) for x in (query, key, key, query)]
        tensors = [torch.randn(shape, generator=generator, device="cpu").to(query.dtype) for shape in shapes]
        found = run(partial(varlen_attention, kernel=kernel), query.dtype, *tensors)
        expected = run(partial(per_segment_attention, sinks=None), torch.float32, *tensors)
    error = float((found - expected).norm() / expected.norm())
    return None if error < 0.03 else f"differs from the per-segment backend by {error:.0%}"
