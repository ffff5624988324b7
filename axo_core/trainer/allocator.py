"""Keeps the memory that a step on a CPU frees for the next step, as CUDA's caching allocator does.

glibc hands large blocks back to the system, so each step would fault its gradients and logits in again.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # parameters of mallopt(3)
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
# They cannot be read. These are where glibc's own adjustment ends in a process that frees large tensors.
_USUAL = {_TRIM_THRESHOLD: 64 * 2**20, _MMAP_THRESHOLD: 32 * 2**20, _MMAP_MAX: 65536}
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "GLIBC_TUNABLES")


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """It hands the memory back at the end, and leaves an allocator that the user has tuned alone."""
    is_tuned = any(name in os.environ for name in _USERS_SETTINGS)
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or is_tuned:
        yield
        return
    libc = ctypes.CDLL(None)
    for parameter, value in _KEEPING.items():
        libc.mallopt(parameter, value)
    try:
        yield
    finally:
        for parameter, value in _USUAL.items():
            libc.mallopt(parameter, value)
        libc.malloc_trim(0)
