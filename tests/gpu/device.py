"""Where the tests marked `cuda` run: on a GPU, or on the CPU when gpu/check.py rehearses them."""

import os
from contextlib import contextmanager

import torch

REHEARSES = os.environ.get("AXO_GPU_CHECK") == "rehearsal"
DEVICE = "cpu" if REHEARSES else "cuda"


@contextmanager
def host_syncs(mode):
    """Within it, a host sync is an `error` or gives a warning (`warn`)."""
    setter = (lambda _: None) if REHEARSES else torch.cuda.set_sync_debug_mode
    setter(mode)
    try:
        yield
    finally:
        setter("default")
