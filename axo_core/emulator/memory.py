"""The emulated device's memory: host memory under another device's name, counted by storage."""

import ctypes
import weakref
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch import Tensor

_EXTENSION_DEVICE = 12  # DLPack's device type for what torch calls PrivateUse1
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    """The first fields of DLPack's description of a tensor."""

    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


@dataclass
class Memory:
    """Bytes in use on all emulated devices together, and the most since `reset_peak`. A view takes none.

    Attributes:
        live_by_maker, peak_by_maker: the same bytes, by the operation that made each storage and its result's shape.
    """

    live: int = 0
    peak: int = 0
    live_by_maker: Counter[str] = field(default_factory=Counter)
    peak_by_maker: dict[str, int] = field(default_factory=dict)

    def reset_peak(self) -> None:
        self.peak, self.peak_by_maker = self.live, dict(self.live_by_maker)

    def adopt(self, host: Tensor, device: torch.device, operation: str) -> Tensor:
        """`host`, which must be new, as a plain tensor of `device`. DLPack changes its device without a copy."""
        capsule = torch._C._to_dlpack(host)
        description = _DLTensor.from_address(_pointer_in(capsule, b"dltensor"))
        description.device_type, description.device_id = _EXTENSION_DEVICE, device.index or 0
        tensor = torch._C._from_dlpack(capsule)
        storage, maker = tensor.untyped_storage(), f"{operation} {list(host.shape)} {host.dtype}"
        self._add(maker, storage.nbytes())
        weakref.finalize(storage, self._add, maker, -storage.nbytes())
        return tensor

    def _add(self, maker: str, size: int) -> None:
        self.live += size
        self.live_by_maker[maker] += size
        if self.live > self.peak:
            self.reset_peak()


def on_host(tensor: Tensor) -> Tensor:
    """The same memory as a CPU tensor, which is valid only while `tensor` lives."""
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return host.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())
