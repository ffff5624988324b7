"""Keeps the memory that a step on a CPU frees for the next step, as CUDA's caching allocator does.

glibc hands the top of its heap back to the system, so each step would fault its activations in again. Blocks of over
32 MiB stay outside the heap: glibc cannot put an aligned block into the hole that one of the same size has left, and
with such holes a long sample takes twice the memory.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # parameters of mallopt(3)
_NEVER = -1
# They cannot be read. These are where glibc's own adjustment ends in a process that frees large tensors.
_USUAL_TRIM, _USUAL_MMAP = 64 * 2**20, 32 * 2**20
_USERS_SETTINGS = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "GLIBC_TUNABLES")


@contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """It hands the memory back at the end, and leaves an allocator that the user has tuned alone."""
    is_tuned = any(name in os.environ for name in _USERS_SETTINGS)
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or is_tuned:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, _USUAL_MMAP)
    libc.mallopt(_TRIM_THRESHOLD, _NEVER)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, _USUAL_TRIM)
        libc.malloc_trim(0)
