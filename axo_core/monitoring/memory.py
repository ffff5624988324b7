"""Memory figures. None of these calls causes a host sync."""

import sys

import psutil
import torch

GIB = 2**30


def peak_bytes(device: torch.device) -> int:
    """The most that the device's allocator has reserved; on a CPU, the process's peak resident size."""
    backend = getattr(torch, device.type, None)
    if backend is not None and hasattr(backend, "max_memory_reserved"):
        return int(backend.max_memory_reserved(device))
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def total_bytes(device: torch.device) -> int:
    """The size of the memory that `peak_bytes` measures."""
    backend = getattr(torch, device.type, None)
    if backend is not None and hasattr(backend, "max_memory_reserved"):
        return int(backend.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)
