"""Chooses the library for a CPU's matmuls. The choice follows from the CPU and the shapes, so a resume repeats it.

torch sends float32 to MKL, which leaves AVX-512 unused on AMD's CPUs: oneDNN is twice as fast there. And a CPU
without instructions for half precision emulates it, at a fifth to a thirtieth of float32's rate.
"""

import warnings
from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

# oneDNN returns a new tensor, and prepares a kernel for each shape. Thin and small matmuls do not repay that.
_NARROWEST = 64
_FEWEST_PRODUCTS = 2**21


def has_native_bfloat16() -> bool:
    """Whether this CPU has instructions for bfloat16 matmuls, and torch may use them."""
    features = torch.cpu.get_capabilities()
    return _uses_avx512() and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


@cache
def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which this CPU multiplies operands of `dtype` fastest. Widening them loses nothing."""
    if dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_f") and not has_native_bfloat16():
        return torch.float32  # oneDNN has a kernel for any CPU with AVX-512, which only emulates it
    kernels = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}
    if dtype not in kernels or (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, kernels[dtype])()):
        return dtype
    return torch.float32


def is_exact_float32(x: Tensor) -> bool:
    """Whether matmuls with `x` run on a CPU in full float32, which the user has not traded for speed."""
    if not x.is_cpu or x.dtype != torch.float32:
        return False
    return torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    is_large = min(right.shape) >= _NARROWEST and len(left) * right.numel() >= _FEWEST_PRODUCTS
    is_wanted = is_large and is_exact_float32(left) and bool(torch.backends.mkldnn.enabled)
    return is_wanted and mkl_is_slow() and _onednn_agrees()


def onednn_matmul(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left` [m, k] @ `right` [k, n] + `bias` [n]."""
    weight = right.T if right.is_contiguous() else right.T.contiguous()  # any other strides get a reference kernel
    bias = None if bias is None else bias.contiguous()  # its strides would be ignored
    product: Tensor = torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")
    return product


@cache
def mkl_is_slow() -> bool:
    return has_mkl_on_amd() and _uses_avx512()


def has_mkl_on_amd() -> bool:
    return "AMD" in torch.cpu.get_capabilities().get("cpu_name", "") and torch.backends.mkl.is_available()


def _uses_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"  # the variable ATEN_CPU_CAPABILITY lowers it


@cache
def _onednn_agrees() -> bool:
    # Selective gradient checkpointing expects the same operations on its second pass, so these are hidden from it.
    with _disable_current_modes(), torch.no_grad():
        generator = torch.Generator().manual_seed(0)
        left, right = torch.randn(2, 80, 80, generator=generator, dtype=torch.float32, device="cpu")
        try:
            for a, b in ((left, right), (left, right.T), (left.T, right), (left[:, :70], right[:70])):
                torch.testing.assert_close(onednn_matmul(a, b, b[0]), a @ b + b[0], atol=1e-4, rtol=1e-5)
        except (AssertionError, AttributeError, RuntimeError) as error:
            message = f"oneDNN's matmul failed its check, so the slower one of MKL is used: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            return False
    return True
