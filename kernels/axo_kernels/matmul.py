"""Matmuls whose result is accumulated in float32, whatever the operands' precision."""

from functools import cache

import torch
from torch import Tensor

_SLICE_ELEMENTS = 2**23
# A BLAS may add the terms of each output one by one. Over a whole vocabulary that is off by 4e-5 in float32, so
# partial sums are formed apart.
_LONGEST_SUM = 2048


def matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool = False) -> None:
    """Set `out` [m, n] to `left` [m, k] @ `right` [k, n], or add the matmul to it."""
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
            rows.addmm_(part.to(out.dtype), right, beta=int(add))
    else:
        step = min(step, _LONGEST_SUM)
        if not add:
            out.zero_()
        for a, b in zip(left.split(step, dim=1), right.split(step), strict=True):
            out += a.to(out.dtype) @ b.to(out.dtype)
