"""`elementwise.py` as Triton kernels: each reads its inputs once, computes in float32 and rounds once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from axo_kernels.elementwise import ACTIVATIONS
from axo_kernels.rows_triton import _tanh, launching_on

_GATE_BLOCK = 1024
_MOST_PARTIAL_SUMS = 512  # of a norm's weight gradient; they are added in a fixed order, so no atomics are needed


def norm_forward(x: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor) -> Tensor:
    inverse = x.new_empty(len(x), 1, dtype=torch.float32)
    with launching_on(x):
        norm_kernel[(len(x),)](
            x.contiguous(), weight, out, inverse, float(eps), float(offset), **norm_shape(x.shape[1])
        )
    return inverse


def norm_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, offset: float, trains: bool
) -> tuple[Tensor, Tensor | None]:
    programs = min(len(x), _MOST_PARTIAL_SUMS) if trains else len(x)
    grad_input, sums = x.new_empty(x.shape), inverse.new_empty(programs if trains else 1, x.shape[1])
    tensors = grad_output.contiguous(), x.contiguous(), weight, inverse, grad_input, sums
    with launching_on(x):
        norm_backward_kernel[(programs,)](*tensors, len(x), float(offset), TRAINS=trains, **norm_shape(x.shape[1]))
    return grad_input, sums.sum(0).to(weight.dtype) if trains else None


def gate_forward(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _gate(None, gate, up, activation)[0]


def gate_backward(grad_output: Tensor, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    return _gate(grad_output, gate, up, activation)


def _gate(grad_output: Tensor | None, gate: Tensor, up: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    """`gate` and `up` may be the two halves of one matmul's rows."""
    out, (rows, size) = gate.new_empty(gate.shape), gate.shape
    other = out if grad_output is None else grad_output
    constants = {"KIND": list(ACTIVATIONS).index(activation), "BACKWARD": grad_output is not None, "BLOCK": _GATE_BLOCK}
    with launching_on(gate):
        grid = rows, triton.cdiv(size, _GATE_BLOCK)
        gate_kernel[grid](gate, up, out, other, gate.stride(0), up.stride(0), SIZE=size, **constants)
    return out, other


def norm_shape(size: int) -> dict[str, int]:
    block = triton.next_power_of_2(size)
    return {"SIZE": size, "BLOCK": block, "num_warps": min(16, max(1, block // 256))}


@triton.jit
def norm_kernel(x, weight, out, inverses, eps, offset, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < SIZE
    values = tl.load(x + row * SIZE + columns, mask=inside, other=0.0).to(tl.float32)
    scale = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32) + offset
    inverse = 1 / tl.sqrt(tl.sum(values * values, axis=0) / SIZE + eps)
    tl.store(inverses + row, inverse)
    tl.store(out + row * SIZE + columns, (values * inverse * scale).to(out.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    grad_output,
    x,
    weight,
    inverses,
    grad_input,
    sums,
    rows,
    offset,
    TRAINS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    program, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < SIZE
    scale = tl.load(weight + columns, mask=inside, other=0.0).to(tl.float32) + offset
    total = tl.zeros((BLOCK,), tl.float32)
    row = program
    while row < rows:
        inverse = tl.load(inverses + row)
        unit = tl.load(x + row * SIZE + columns, mask=inside, other=0.0).to(tl.float32) * inverse
        gradient = tl.load(grad_output + row * SIZE + columns, mask=inside, other=0.0).to(tl.float32)
        total += gradient * unit
        gradient = (gradient * scale - unit * (tl.sum(gradient * scale * unit, axis=0) / SIZE)) * inverse
        tl.store(grad_input + row * SIZE + columns, gradient.to(grad_input.dtype.element_ty), mask=inside)
        row += tl.num_programs(0)
    if TRAINS:
        tl.store(sums + program * SIZE + columns, total, mask=inside)


@triton.jit
def gate_kernel(
    gate,
    up,
    out,
    grad_output,
    gate_stride,
    up_stride,
    SIZE: tl.constexpr,
    KIND: tl.constexpr,
    BACKWARD: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Each activation is g · share(g). `KIND` counts through `ACTIVATIONS`."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    g = tl.load(gate + row * gate_stride + columns, mask=inside, other=0.0).to(tl.float32)
    u = tl.load(up + row * up_stride + columns, mask=inside, other=0.0).to(tl.float32)
    if KIND == 0:
        share = tl.sigmoid(g)
        slope = share * (1 - share)
    elif KIND == 1:
        share = 0.5 + 0.5 * tl.erf(g * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * g * g)
    else:
        share = 0.5 + 0.5 * _tanh(0.7978845608028654 * g * (1 + 0.044715 * g * g))
        slope = 1.5957691216057308 * share * (1 - share) * (1 + 0.134145 * g * g)
    if BACKWARD:
        gradient = tl.load(grad_output + row * SIZE + columns, mask=inside, other=0.0).to(tl.float32)
        tl.store(grad_output + row * SIZE + columns, (gradient * g * share).to(out.dtype.element_ty), mask=inside)
        result = gradient * u * (share + g * slope)
    else:
        result = g * share * u
    tl.store(out + row * SIZE + columns, result.to(out.dtype.element_ty), mask=inside)
