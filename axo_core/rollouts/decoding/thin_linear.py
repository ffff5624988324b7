"""Runs the kernel of `thin_kernel.py` on torch's own threads, where it is faster than torch's matmul.

It is about twice as fast as MKL at 32 rows, on AMD's CPUs and on Intel's. A second pool of threads would compete with
torch's, whose threads spin between operations, so the work goes to the OpenMP runtime that torch has loaded.
"""

import ctypes
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numba
import numpy as np
import torch
from torch import Tensor

from axo_core.rollouts.decoding.thin_kernel import plan_job, work
from axo_kernels.cpu_matmul import is_exact_float32

_MOST_ROWS = 128
_FEWEST_WEIGHTS = 2**16


class ThinLinear:
    """x Wᵀ + bias + scale · x Aᵀ Bᵀ, for tensors that `suits_thin_linear` has accepted."""

    def __init__(self, weight: Tensor, bias: Tensor | None, a: Tensor | None, b: Tensor | None, scale: float) -> None:
        if a is None or b is None:
            a, b = weight[:0], weight[:0]
        self._weight, self._a, self._b = (x.detach().numpy() for x in (weight, a, b))
        self._bias, self._scale = bias, float(scale)

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is [rows, in_features]."""
        inputs = np.ascontiguousarray(x.numpy())
        out = np.empty((len(inputs), len(self._weight)), np.float32)
        address, *_memory = plan_job(inputs, self._weight, self._a, self._b, self._scale, out, torch.get_num_threads())
        on_all_threads(work)(address)
        output = torch.from_numpy(out)
        return output if self._bias is None else output.add_(self._bias)


def suits_thin_linear(x: Tensor, weight: Tensor, a: Tensor | None, b: Tensor | None) -> bool:
    """The kernel reads raw memory, so shapes that do not fit are left for torch to refuse."""
    factors = [] if a is None or b is None else [a, b]
    is_plain = all(is_exact_float32(each) and each.is_contiguous() for each in (weight, *factors))
    if not (is_plain and is_exact_float32(x) and len(x) <= _MOST_ROWS and weight.numel() >= _FEWEST_WEIGHTS):
        return False
    factors_fit = a is None or b is None or (a.shape[1], *b.shape) == (x.shape[1], len(weight), len(a))
    return x.shape[1] == weight.shape[1] and factors_fit and suits_this_cpu() and _agrees_with_torch()


@cache
def suits_this_cpu() -> bool:
    return torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and _library().exists()


def _library() -> Path:
    return Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"


@cache
def on_all_threads(work: Callable[[int], None]) -> Callable[[int], None]:
    """A function that has each of torch's threads `work` on the job at an address, and waits for them."""
    parallel = ctypes.CDLL(str(_library())).GOMP_parallel  # found in the runtime that this library links to
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    entry = numba.cfunc("void(int64)")(lambda address: work(address))
    return lambda address: parallel(entry.address, address, torch.get_num_threads(), 0)


@cache
def _agrees_with_torch() -> bool:
    generator = torch.Generator().manual_seed(0)
    x, weight, a, b = torch.randn(4, 53, 53, generator=generator, dtype=torch.float32, device="cpu")
    expected = x @ (weight + 0.5 * b @ a).T
    try:
        for rows in (5, 16, 53):
            found = ThinLinear(weight, None, a, b, 0.5)(x[:rows])
            torch.testing.assert_close(found, expected[:rows], atol=1e-3, rtol=1e-4)
    except Exception as error:  # a compiler may raise anything
        message = f"The matmul for decoding failed its check, so the slower one of torch is used: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True
