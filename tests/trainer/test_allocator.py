import ctypes
import platform

import pytest
import torch

from axo_core.trainer.allocator import keeping_freed_memory

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc")


class Heap(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 3), ("mapped_blocks", ctypes.c_size_t), ("more", ctypes.c_size_t * 6)]


def maps_a_large_block():
    """Such a block goes back to the system when it is freed. No page of it is touched."""
    read = ctypes.CDLL(None).mallinfo2
    read.restype = Heap
    before, block = read().mapped_blocks, torch.empty(2**32, dtype=torch.uint8)
    during = read().mapped_blocks
    del block
    return during > before


def test_large_blocks_stay_on_the_heap_only_during_a_run_on_a_cpu():
    with pytest.raises(KeyboardInterrupt), keeping_freed_memory(torch.device("cpu")):  # noqa: PT012
        assert not maps_a_large_block()
        raise KeyboardInterrupt
    assert maps_a_large_block()
    with keeping_freed_memory(torch.device("cuda")):
        assert maps_a_large_block()


def test_the_users_own_setting_stands(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000")
    with keeping_freed_memory(torch.device("cpu")):
        assert maps_a_large_block()
