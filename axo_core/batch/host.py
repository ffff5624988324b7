"""Reads a batch's token tensors on the host, without a host sync wherever the batch came from there unchanged."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_NAMES = ("input_ids", "position_ids", "labels", "shift_labels", "sample_ids")
_COPY = "_axo_host_copy"


def remember_host_copies(on_host: Any, on_device: Any) -> None:
    """Call it just after a batch has been moved."""
    for name in _NAMES if isinstance(on_host, Mapping) and isinstance(on_device, Mapping) else ():
        before, after = on_host.get(name), on_device.get(name)
        if isinstance(before, Tensor) and isinstance(after, Tensor) and before.is_cpu and not after.is_cpu:
            setattr(after, _COPY, (before, after._version))


def on_host(batch: Mapping[str, Any]) -> dict[str, Any]:
    """The token tensors that have been replaced or written to since are fetched, all in one transfer."""
    found = {name: _host_copy(batch[name]) for name in _NAMES if isinstance(batch.get(name), Tensor)}
    if missing := [name for name, copy in found.items() if copy is None]:
        fetched = torch.cat([batch[name].flatten().long() for name in missing]).cpu()
        parts = fetched.split([batch[name].numel() for name in missing])
        found |= {name: part.view(batch[name].shape) for name, part in zip(missing, parts, strict=True)}
    return found | ({"segments": batch["segments"]} if "segments" in batch else {})


def _host_copy(tensor: Tensor) -> Tensor | None:
    if tensor.is_cpu:
        return tensor
    copy, version = getattr(tensor, _COPY, (None, None))
    return copy if copy is not None and version == tensor._version else None
