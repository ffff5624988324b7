"""Computes only the shapes of large tensors, so that a step of any model runs in seconds and in little host memory.

Their values are zeros that are never written, and the operating system gives such pages no memory. Small tensors and
integers, such as positions and a router's counts, are computed as usual.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from axo_core.emulator.arguments import map_tensors, tensors_in
from axo_core.emulator.device import GPU_ATTENTION, compute_values

aten = torch.ops.aten
_MATMULS = (aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten._grouped_mm)
_FEW, _MOST_INTEGERS, _MOST_BYTES = 2**12, 2**21, 2**30


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


def _zeros_like(meta: Tensor) -> Tensor:
    pages = _unwritten_bytes(meta.untyped_storage().nbytes() or meta.itemsize)
    return pages.view(meta.dtype).as_strided(meta.shape, meta.stride())


def _unwritten_bytes(count: int) -> Tensor:
    if count < _MOST_BYTES:
        return torch.from_numpy(np.zeros(count, np.uint8))
    with NamedTemporaryFile() as sparse:  # the system may refuse to promise more memory than it has
        return torch.from_file(sparse.name, shared=True, size=count, dtype=torch.uint8)


class Hollow:
    """Runs an operation for `device.install`."""

    def __init__(self) -> None:
        self._most_values = _FEW  # in a tensor that is computed
        self._results: dict[str, Any] = {}  # most of torch's meta kernels are slow, and every layer repeats them

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Within it, short rows get the results of a model whose weights are zeros, so that the probes accept it."""
        self._most_values = _MOST_INTEGERS
        try:
            yield
        finally:
            self._most_values = _FEW

    def __call__(self, operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_allocation = operation.overloadpacket in (aten.empty, aten.empty_strided)
        is_large = any(self._is_large(operation, each) for each in tensors_in((args, kwargs)))
        if not (is_allocation or is_large or operation in GPU_ATTENTION):
            return compute_values(operation, args, kwargs)
        if operation is aten._grouped_mm.default:
            return _zeros_like(_grouped_on_meta(*args[:3]))
        if operation._schema.is_mutable:
            return _written_to(operation, args, kwargs)
        if is_allocation:
            kwargs = kwargs | {"device": "meta"}
        call = repr((str(operation), map_tensors(_layout, (args, kwargs))))
        if call not in self._results:
            try:
                self._results[call] = _on_meta(operation, args, kwargs)
            except NotImplementedError:  # the result depends on the values
                return operation(*args, **kwargs)
        return map_tensors(_zeros_like, self._results[call])

    def _is_large(self, operation: OpOverload, tensor: Tensor) -> bool:
        most = _FEW if operation.overloadpacket in _MATMULS else self._most_values
        return tensor.numel() > (most if tensor.is_floating_point() else _MOST_INTEGERS)


def _on_meta(operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def without_data(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    return operation(*map_tensors(without_data, args), **map_tensors(without_data, kwargs))


def _grouped_on_meta(left: Tensor, right: Tensor, offsets: Tensor | None = None) -> Tensor:
    """The experts' matmul, for which torch's function for shapes takes only bfloat16."""
    groups = len(left if offsets is None else offsets)
    shape = (left.shape[-2], right.shape[-1])
    return left.new_empty((groups, *shape) if left.ndim == right.ndim else shape, device="meta")


def _written_to(operation: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What an operation returns that works in place or has `out` arguments. An empty one of those gets its shape."""
    schema = operation._schema
    outputs = [kwargs[argument.name] for argument in schema.arguments if argument.is_out] or args[:1]
    if not schema.returns:
        return None
    if not all(output.numel() for output in outputs):
        for output, meta in zip(outputs, tensors_in(_on_meta(operation, args, kwargs)), strict=True):
            output.set_(_zeros_like(meta))
    return outputs[0] if len(outputs) == 1 else tuple(outputs)
