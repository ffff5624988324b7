import ctypes
import platform

import pytest
import torch

from axo_core.trainer.allocator import keeping_freed_memory

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it tunes only glibc")


class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t * count) for name, count in (("size", 1), ("a", 2), ("mapped", 1), ("b", 6))]


def glibc():
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype, libc.malloc.restype, libc.free.argtypes = Heap, ctypes.c_void_p, [ctypes.c_void_p]
    return libc


def keeps_what_is_freed():
    """It grows the heap by 256 MiB, and touches none of those pages."""
    libc, blocks = glibc(), (ctypes.c_void_p * 4096)()
    goal = libc.mallinfo2().size[0] + 2**28
    for at in range(len(blocks)):
        if libc.mallinfo2().size[0] < goal:
            blocks[at] = libc.malloc(2**24)
    for block in blocks:
        libc.free(block)
    return libc.mallinfo2().size[0] > goal - 2**27


def test_freed_memory_stays_on_the_heap_only_during_a_run_on_a_cpu():
    with pytest.raises(KeyboardInterrupt), keeping_freed_memory(torch.device("cpu")):  # noqa: PT012
        assert keeps_what_is_freed()
        raise KeyboardInterrupt
    assert not keeps_what_is_freed()
    with keeping_freed_memory(torch.device("cuda")):
        assert not keeps_what_is_freed()


def test_a_large_block_stays_outside_the_heap_where_it_leaves_no_hole():
    with keeping_freed_memory(torch.device("cpu")):
        before, block = glibc().mallinfo2().mapped[0], torch.empty(2**32, dtype=torch.uint8)
        assert glibc().mallinfo2().mapped[0] > before
        del block


def test_the_users_own_setting_stands(monkeypatch):
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000")
    with keeping_freed_memory(torch.device("cpu")):
        assert not keeps_what_is_freed()
