"""Chooses the row kernel and the precision of a call, and checks the Triton kernel before it is trusted."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from axo_kernels import elementwise
from axo_kernels.head_pass import Plan
from axo_kernels.rows import RowKernel, new_logits, torch_rows
from axo_kernels.soft_rows import RowSettings, SoftRowKernel, torch_soft_rows


def plan_for(backend: str, hidden: Tensor, weight: Tensor, scale: float, softcap: float | None) -> Plan:
    """How the `auto`, `torch` or `triton` backend computes a call with these tensors."""
    device = hidden.device
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    if backend == "triton":
        _require_triton(device, dtype)
    if backend == "triton" or (backend == "auto" and device.type == "cuda" and dtype != torch.float64):
        return Plan(_checked_triton(device, dtype, len(weight), softcap is not None), dtype, scale, softcap)
    if device.type == "cpu":
        # torch has no CPU matmul of half operands into float32, and most CPUs are slower in half anyway.
        dtype = torch.promote_types(dtype, torch.float32)
    return Plan(torch_rows, dtype, scale, softcap)


def _require_triton(device: torch.device, dtype: torch.dtype) -> None:
    if dtype == torch.float64:
        raise ValueError('backend="triton" computes in float32 at most, but the input is float64. Use backend="auto".')
    if find_spec("triton") is None:
        raise ValueError('backend="triton" needs the triton package. Install it, or use backend="auto".')
    if device.type != "cuda":
        from axo_kernels.rows_triton import is_interpreted

        if not is_interpreted():
            raise ValueError(f'backend="triton" needs CUDA tensors, but these are on {device}. Use backend="auto".')


def soft_kernel_for(
    backend: str, device: torch.device, dtype: torch.dtype, size: int, settings: RowSettings
) -> SoftRowKernel:
    """The row kernel of `soft.py`, for a vocabulary of this size."""
    if backend == "torch" or (backend == "auto" and (device.type != "cuda" or dtype == torch.float64)):
        return torch_soft_rows
    caps = settings.softcap and 5.0, settings.teacher_softcap and 4.0  # all that selects a variant of the kernel
    return _checked_soft(device, dtype, size, RowSettings(0.75, caps[0], 1.5, True, settings.divergence, 0.5, caps[1]))


def elementwise_for(backend: str, x: Tensor, is_norm: bool) -> ModuleType:
    """The module with the elementwise work of `layers.py`, for a norm or a gated MLP of this width."""
    if backend == "torch" or (backend == "auto" and (not x.is_cuda or x.dtype == torch.float64)):
        return elementwise
    return _checked_elementwise(x.device, x.dtype, x.shape[-1], is_norm)


@cache
def _checked_elementwise(device: torch.device, dtype: torch.dtype, size: int, is_norm: bool) -> ModuleType:
    def results(kernels: ModuleType) -> list[Tensor]:
        x, grad_output, up, weight = _sample(device, dtype, 3 * size)[0].view(4, 3, size) / 3
        if is_norm:  # it holds a row in registers, so at an MLP's width it would take long to compile
            out = torch.empty_like(x)
            inverse = kernels.norm_forward(x, weight[0], 1e-3, 1.0, out)
            return [out, inverse, *kernels.norm_backward(grad_output, x, weight[0], inverse, 1.0, True)]
        found = []
        for name in elementwise.ACTIVATIONS:
            found += [kernels.gate_forward(x, up, name), *kernels.gate_backward(grad_output.clone(), x, up, name)]
        return found

    # Selective gradient checkpointing expects the same operations on its second pass, so these are hidden from it.
    with _falling_back(device, dtype, "layer"), _disable_current_modes(), torch.autocast(device.type, enabled=False):
        from axo_kernels import elementwise_triton

        allowed = max(1e-4, 4 * torch.finfo(dtype).eps)
        torch.testing.assert_close(results(elementwise_triton), results(elementwise), atol=allowed, rtol=allowed)
        return elementwise_triton
    return elementwise


@cache
def _checked_triton(device: torch.device, dtype: torch.dtype, vocab_size: int, capped: bool) -> RowKernel:
    with _falling_back(device, dtype):
        from axo_kernels.rows_triton import triton_rows

        logits, targets = _sample(device, dtype, vocab_size)
        # Large enough that float16 holds the gradient of every token.
        for weights in (None, 2**13 * torch.tensor([1.0, -2.0, 0.5, 3.0], device=device, dtype=torch.float32)):
            _assert_agree(triton_rows, torch_rows, logits, targets, weights, 0.75, 5.0 if capped else None)
        return triton_rows
    return torch_rows


@cache
def _checked_soft(device: torch.device, dtype: torch.dtype, vocab_size: int, settings: RowSettings) -> SoftRowKernel:
    with _falling_back(device, dtype):
        from axo_kernels.soft_rows_triton import triton_soft_rows

        logits, targets = _sample(device, dtype, vocab_size)
        teacher = new_logits(4, vocab_size, dtype, device).copy_(logits.roll(1, 0)) if settings.divergence else None
        for weights in (None, 2**8 * torch.linspace(-1, 2, 16, device=device, dtype=torch.float32).view(4, 4)):
            _assert_agree(triton_soft_rows, torch_soft_rows, logits, teacher, targets, weights, settings)
        return triton_soft_rows
    return torch_soft_rows


@contextmanager
def _falling_back(device: torch.device, dtype: torch.dtype, kind: str = "loss") -> Iterator[None]:
    """A Triton kernel is used only if this variant of it builds, and agrees with torch on `device`."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise  # no fault of the kernel, and a retry with a smaller batch should still get it
    except Exception as error:  # Triton's compiler, its launcher and the driver share no base class
        warnings.warn(
            f"The Triton {kind} kernel failed its check on {device} in {dtype}, so the slower torch backend is "
            f"used. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )


def _sample(device: torch.device, dtype: torch.dtype, vocab_size: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)  # its own, so that the check leaves a run's random state alone
    logits = (3 * torch.randn(4, vocab_size, generator=generator, device="cpu")).to(device, dtype)
    return logits, torch.tensor([0, vocab_size - 1, vocab_size // 2, int(logits[3].argmax())], device=device)


def _assert_agree(kernel: Callable[..., object], plain: Callable[..., object], logits: Tensor, *args: object) -> None:
    """Two row kernels must return the same values, and leave the same gradient in place of the logits."""
    found, expected = (
        new_logits(len(logits), logits.shape[1], logits.dtype, logits.device).copy_(logits),
        logits.clone(),
    )
    torch.testing.assert_close(kernel(found, *args), plain(expected, *args), atol=1e-4, rtol=1e-5)
    torch.testing.assert_close(found, expected, atol=0.02, rtol=max(1e-3, 2 * torch.finfo(logits.dtype).eps))
