"""The row-wise work on one chunk of logits, as one Triton kernel: a program a row, two reads and one write."""

from contextlib import AbstractContextManager, nullcontext

import torch
import triton
import triton.language as tl
from torch import Tensor


def triton_rows(
    logits: Tensor, targets: Tensor, weights: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    """A `RowKernel` for CUDA. It launches and returns, with no host sync."""
    rows, vocab_size = logits.shape
    logprobs = logits.new_empty(rows, dtype=torch.float32)
    hits = logits.new_empty(rows, dtype=torch.int32)
    with launching_on(logits):
        row_kernel[(rows,)](
            logits,
            targets,
            logprobs if weights is None else weights,
            logprobs,
            hits,
            float(scale),
            float(softcap or 1),
            STRIDE=logits.stride(0),
            CAPPED=softcap is not None,
            GRADIENT=weights is not None,
            **launch_shape(vocab_size),
        )
    return logprobs, hits.bool()


def launching_on(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current device, which in a split model need not be the tensor's."""
    return torch.cuda.device(tensor.device) if tensor.is_cuda else nullcontext()


def launch_shape(vocab_size: int) -> dict[str, int]:
    """Sixteen logits a thread. The vocabulary is a constant of the kernel, and the number of rows is not."""
    block = min(8192, max(512, triton.next_power_of_2(vocab_size)))
    return {"VOCAB_SIZE": vocab_size, "BLOCK": block, "num_warps": block // 512}


def is_interpreted() -> bool:
    """Whether TRITON_INTERPRET was set when the kernel was defined, so that it runs on CPU tensors."""
    return not isinstance(row_kernel, triton.JITFunction)


@triton.jit
def _tanh(x):
    """libdevice's tanh does not run in the interpreter. Near zero, where 1 - e cancels, this uses the series."""
    e = tl.exp(-2 * tl.abs(x))
    far = (1 - e) / (1 + e)
    square = x * x
    near = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.0625, near, tl.where(x < 0, -far, far))


@triton.jit
def _transform(raw, scale, softcap, CAPPED: tl.constexpr):
    z = raw.to(tl.float32) * scale
    if CAPPED:
        z = softcap * _tanh(z * (1 / softcap))
    return z


@triton.jit
def row_kernel(
    logits,
    targets,
    weights,
    logprobs,
    hits,
    scale,
    softcap,
    STRIDE: tl.constexpr,
    CAPPED: tl.constexpr,
    GRADIENT: tl.constexpr,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * STRIDE
    target = tl.load(targets + row)
    # The host may not have checked the targets. One outside the vocabulary gives NaN, never a stray read.
    valid = (target >= 0) & (target < VOCAB_SIZE)
    picked = _transform(tl.load(logits + target, mask=valid, other=0.0), scale, softcap, CAPPED)
    token = target.to(tl.int32)

    peak = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    top = tl.zeros((), tl.int32)
    for start in range(0, VOCAB_SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = _transform(tl.load(logits + columns, mask=columns < VOCAB_SIZE, other=0.0), scale, softcap, CAPPED)
        z = tl.where(columns < VOCAB_SIZE, z, float("-inf"))
        block_peak, block_top = tl.max(z, axis=0, return_indices=True)
        top = tl.where(block_peak > peak, start + block_top, top)
        new_peak = tl.maximum(peak, block_peak)
        shift = tl.where(new_peak == float("-inf"), 0.0, new_peak)  # a bias can ban every token so far
        total = total * tl.exp(peak - shift) + tl.sum(tl.exp(z - shift), axis=0)
        peak = new_peak
    total = tl.where(valid, total, float("nan"))
    tl.store(logprobs + row, (picked - peak) - tl.log(total))
    tl.store(hits + row, (top == token).to(tl.int32))

    if GRADIENT:
        tl.debug_barrier()  # every thread has read the target's logit before one of them overwrites it
        weight = tl.load(weights + row)
        share = weight / total
        for start in range(0, VOCAB_SIZE, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            z = _transform(tl.load(logits + columns, mask=columns < VOCAB_SIZE, other=0.0), scale, softcap, CAPPED)
            gradient = tl.exp(z - peak) * share - tl.where(columns == token, weight, 0.0)
            if CAPPED:
                ratio = z * (1 / softcap)
                gradient *= 1 - ratio * ratio
            tl.store(logits + columns, gradient.to(logits.dtype.element_ty), mask=columns < VOCAB_SIZE)
