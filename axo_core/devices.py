"""Two things that any code which runs on an accelerator needs."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def to_device(values: Any, device: torch.device) -> Tensor:
    """An array or a tensor on `device`. A plain `.to` from the host is a host sync on CUDA, and this is not."""
    tensor = values if isinstance(values, Tensor) else torch.as_tensor(values, device="cpu")
    if not (tensor.is_cpu and device.type == "cuda"):
        return tensor.to(device)
    # Always a new buffer: the caller may write to its own while the copy is still queued.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def forked_rng(device: torch.device) -> AbstractContextManager[None]:
    """Puts the generators of the CPU and of `device` back as they were."""
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)
