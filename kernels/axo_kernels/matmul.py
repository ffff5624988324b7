"""The matmuls of the fused layers and the head, each by the fastest route that its device has."""

from functools import cache

import torch
from torch import Tensor

from axo_kernels.cpu_matmul import compute_dtype, onednn_matmul, suits_onednn

_SLICE_ELEMENTS = 2**23
# A BLAS may add the terms of each output one by one. Over a whole vocabulary that is off by 4e-5 in float32, so
# partial sums are formed apart.
_LONGEST_SUM = 2048
_ONEDNN_COLUMNS = 4096


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """`left` [m, k] @ `right` [k, n]."""
    if suits_onednn(left, right):
        return onednn_matmul(left, right)
    dtype = compute_dtype(left.dtype) if left.is_cpu else left.dtype
    return (left.to(dtype) @ right.to(dtype)).to(left.dtype)


def linear_into(out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None = None, *, add: bool = False) -> None:
    """Set `out` [m, n] to `left` [m, k] @ `right` [k, n] + `bias` [n], or add a matmul without a bias to it."""
    dtype = compute_dtype(left.dtype) if left.is_cpu else left.dtype
    left, right, bias = left.to(dtype), right.to(dtype), None if bias is None else bias.to(dtype)
    store = out.add_ if add else out.copy_
    if suits_onednn(left, right):
        store(onednn_matmul(left, right, bias))
    elif out.dtype != dtype:
        store(left @ right if bias is None else torch.addmm(bias, left, right))
    elif bias is None:
        out.addmm_(left, right, beta=int(add))
    else:
        torch.addmm(bias, left, right, out=out)


def logits_into(out: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Set `out` [rows, vocab_size]. oneDNN's own result is kept small, by slices of the vocabulary."""
    step = _ONEDNN_COLUMNS if suits_onednn(hidden, weight.T) else len(weight)
    for start in range(0, len(weight), step):
        part = slice(start, start + step)
        linear_into(out[:, part], hidden, weight[part].T, None if bias is None else bias[part])


def matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool = False) -> None:
    """As `linear_into`, but accumulated in the dtype of `out`, and with the vocabulary as one of the sides."""
    if left.dtype != out.dtype and not out.is_cpu and has_mixed_matmul(out.device, left.dtype):
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)
    else:
        _sliced_matmul_into(out, left, right, add)


@cache
def has_mixed_matmul(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `device` can add a matmul of `dtype` operands to a float32 matrix in place. Recent GPUs can."""
    operand = torch.full((16, 16), 256.0, device=device, dtype=dtype)
    out = torch.full((16, 16), torch.nan, device=device, dtype=torch.float32)
    try:
        torch.addmm(out, operand, operand, out_dtype=out.dtype, beta=0, out=out)
        torch.addmm(out.add_(1), operand.T, operand, out_dtype=out.dtype, beta=1, out=out)
    except (RuntimeError, TypeError):
        return False
    return bool((out == 2**21 + 1).all())  # no half-precision type holds this number


def _sliced_matmul_into(out: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """Work in slices of the longer side of `left`, the vocabulary, so that widened copies stay small."""
    m, k = left.shape
    step = max(1, _SLICE_ELEMENTS // max(min(m, k), right.shape[1]))
    if m >= k:
        right = right.to(out.dtype)
        for rows, part in zip(out.split(step), left.split(step), strict=True):
            linear_into(rows, part.to(out.dtype), right, add=add)
    else:
        step = min(step, _LONGEST_SUM)
        if not add:
            out.zero_()
        for a, b in zip(left.split(step, dim=1), right.split(step), strict=True):
            out += matmul(a.to(out.dtype), b.to(out.dtype))
