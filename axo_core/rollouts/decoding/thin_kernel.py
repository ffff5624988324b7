"""A float32 matmul of a few rows with a large weight and its LoRA factors, compiled for a CPU with AVX2 or AVX-512.

A BLAS first copies the weight into a layout of its own, which for a few rows costs as much as the products. Here only
the rows are transposed, so that each vector holds several of them, and the weight is read once, as it lies.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic
from numba.np.numpy_support import carray
from numpy.typing import NDArray

from axo_core.packing.compiled import compiled, helper, int64

Floats = NDArray[np.float32]
# numba keeps compiled code for each set of features. The width does not change the order of any sum.
_LANES = 16 if "+avx512f" in codegen.get_host_cpu_features() else 8
_REGISTERS = 3 * _LANES // 2  # the three in four that hold sums
_MOST_POINTERS = 12  # to rows of the weight, each in an integer register
_PANEL = 32  # the rows of the input that are multiplied together
_STRIP = 8
_BLOCK = 48  # the rows of the weight whose sums are held at a time
_JOB_FIELDS = 11
_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(_FLOAT, _LANES)


def _tile(vectors: int) -> Any:
    """The innermost loop, for a panel that fills so many vectors. numba would not keep its sums in registers.

    `sums[r] += weight[r] @ panel` for as many rows r as the registers hold. Those after `last_row` repeat it.
    """
    rows = min(_REGISTERS // vectors, _MOST_POINTERS)

    def emit(context: Any, builder: Any, signature: object, arguments: list[Any]) -> object:
        sums, weight, panel = (builder.inttoptr(address, _FLOAT.as_pointer()) for address in arguments[:3])
        depth, last_row = arguments[3:]

        def vector_at(start: object, offset: int) -> object:
            return builder.bitcast(builder.gep(start, [_INT64(offset)]), _VECTOR.as_pointer())

        def row_start(row: int) -> object:
            clamped = builder.select(builder.icmp_signed("<", last_row, _INT64(row)), last_row, _INT64(row))
            return builder.gep(weight, [builder.mul(clamped, depth)])

        def broadcast(address: object) -> object:
            first = builder.insert_element(_VECTOR(None), builder.load(address), _INT32(0))
            return builder.shuffle_vector(first, first, ir.VectorType(_INT32, _LANES)(None))

        places = {(r, v): vector_at(sums, r * _PANEL + v * _LANES) for r in range(rows) for v in range(vectors)}
        totals = {key: cgutils.alloca_once_value(builder, builder.load(at, align=4)) for key, at in places.items()}
        starts = [row_start(row) for row in range(rows)]
        later_rows = builder.gep(weight, [builder.mul(depth, _INT64(2 * rows))])
        prefetch_type = ir.FunctionType(ir.VoidType(), [_FLOAT.as_pointer(), _INT32, _INT32, _INT32])
        prefetch = cgutils.get_or_insert_function(builder.module, prefetch_type, "llvm.prefetch.p0")

        with cgutils.for_range(builder, depth) as loop:
            ahead = builder.gep(later_rows, [builder.mul(loop.index, _INT64(rows))])
            builder.call(prefetch, [ahead, _INT32(0), _INT32(2), _INT32(1)])  # data to be read, into level 2
            line = builder.gep(panel, [builder.mul(loop.index, _INT64(_PANEL))])
            inputs = [builder.load(vector_at(line, v * _LANES), align=4) for v in range(vectors)]
            factors = [broadcast(builder.gep(start, [loop.index])) for start in starts]
            # The operands that there are fewer of stay in the remaining registers.
            for r, v in sorted(totals, key=lambda key: key[1] if rows < vectors else key[0]):
                product = builder.fmul(factors[r], inputs[v], flags=["contract"])
                builder.store(builder.fadd(builder.load(totals[r, v]), product, flags=["contract"]), totals[r, v])

        for key, at in places.items():
            builder.store(builder.load(totals[key]), at, align=4)
        return context.get_dummy_value()

    def typed(context: object, sums: object, weight: object, panel: object, depth: object, last_row: object) -> object:
        return types.void(*[types.int64] * 5), emit

    return intrinsic(typed)


def _type_pointer(typing_context: object, address: object) -> tuple[object, object]:
    def emit(context: Any, builder: Any, signature: object, arguments: list[object]) -> object:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit


def _type_next_ticket(typing_context: object, address: object) -> tuple[object, object]:
    """Add one to the int64 at an address, and return what it was. No two threads get the same number."""

    def emit(context: Any, builder: Any, signature: object, arguments: list[object]) -> object:
        return builder.atomic_rmw("add", builder.inttoptr(arguments[0], _INT64.as_pointer()), _INT64(1), "monotonic")

    return types.int64(types.int64), emit


_tile_1, _tile_2, _tile_3, _tile_4 = map(_tile, (1, 2, 3, 4))
pointer: Any = intrinsic(_type_pointer)
next_ticket: Any = intrinsic(_type_next_ticket)
array_at: Any = carray
_unsigned: Any = np.uint64  # such an index needs no test for its sign


@helper
def _add_block(sums: Floats, weight: int, count: int, depth: int, panel: int, rows: int) -> None:
    """Add to `sums` [_BLOCK, _PANEL] the products of `count` rows of a weight with a panel of `rows` inputs."""
    vectors = (min(rows, _PANEL) + _LANES - 1) // _LANES
    for row in range(0, count, min(_REGISTERS // vectors, _MOST_POINTERS)):
        arguments = (int64(sums[row].ctypes.data), weight + 4 * row * depth, panel, depth, count - 1 - row)
        if vectors == 4:
            _tile_4(*arguments)
        elif vectors == 3:
            _tile_3(*arguments)
        elif vectors == 2:
            _tile_2(*arguments)
        else:
            _tile_1(*arguments)


@helper
def _transpose(source: Floats, target: Floats, rows: int, columns: int) -> None:
    """A few rows at a time, since many that lie far apart would evict each other from the cache."""
    for top in range(0, rows, _STRIP):
        bottom = min(top + _STRIP, rows)
        for column in range(_unsigned(columns)):
            if bottom - top == _STRIP:  # a fixed count, which the compiler unrolls
                for row in range(_STRIP):
                    target[column, _unsigned(top + row)] = source[_unsigned(top + row), column]
            else:
                for row in range(top, bottom):
                    target[column, row] = source[row, column]


@compiled
def plan_job(
    x: Floats, weight: Floats, a: Floats, b: Floats, scale: float, out: Floats, threads: int
) -> tuple[int, NDArray[np.int64], Floats, Floats]:
    """Describe `out = x weightᵀ + scale · x aᵀ bᵀ` for `work`. All are contiguous, and LoRA's rank may be 0.

    Returns the job's address, and the arrays that it consists of, which the caller must keep until the work is done.
    """
    rows, depth = x.shape
    rank, count = len(a), (rows + _PANEL - 1) // _PANEL
    panels = np.zeros((count, depth, _PANEL), np.float32)
    low_rank = np.zeros((count, (rank + _BLOCK - 1) // _BLOCK * _BLOCK, _PANEL), np.float32)
    for index in range(count):
        panel, inputs = panels[index], x[index * _PANEL : (index + 1) * _PANEL]
        _transpose(inputs, panel, len(inputs), depth)
        for first in range(0, rank, _BLOCK):
            factor, address = int64(a[first].ctypes.data), int64(panel.ctypes.data)
            _add_block(low_rank[index, first:], factor, min(_BLOCK, rank - first), depth, address, len(inputs))
    scaled = low_rank.reshape(-1)
    for index in range(len(scaled)):
        scaled[index] *= scale

    job = np.zeros(_JOB_FIELDS, np.int64)  # the first field counts the shares that threads have taken
    job[1], job[2], job[3], job[4] = rows, depth, len(weight), rank
    job[5], job[6], job[7] = panels.ctypes.data, low_rank.ctypes.data, out.ctypes.data
    job[8], job[9] = weight.ctypes.data, b.ctypes.data
    job[10] = -(-len(weight) // (threads * _BLOCK)) * _BLOCK
    return int64(job.ctypes.data), job, panels, low_rank


@compiled
def work(address: int) -> None:
    """Take shares of the job at this address until none is left. Any number of threads give the same result.

    A share is one run of the weight's rows, so that a thread prefetches what it will read itself.
    """
    job = array_at(pointer(address), _JOB_FIELDS, np.int64)
    _, rows, depth, width, rank, panels, low_rank, out_address, weight, b, share = job
    out = array_at(pointer(out_address), (rows, width), np.float32)
    padded_rank = (rank + _BLOCK - 1) // _BLOCK * _BLOCK
    sums = np.empty((_BLOCK, _PANEL), np.float32)
    start = next_ticket(address) * share
    while start < width:
        for first in range(start, min(start + share, width), _BLOCK):
            count = min(_BLOCK, width - first)
            for top in range(0, rows, _PANEL):
                sums.fill(0)
                _add_block(sums, weight + 4 * first * depth, count, depth, panels + 4 * top * depth, rows - top)
                _add_block(sums, b + 4 * first * rank, count, rank, low_rank + 4 * top * padded_rank, rows - top)
                _transpose(sums, out[top:, first:], count, min(_PANEL, rows - top))
        start = next_ticket(address) * share
