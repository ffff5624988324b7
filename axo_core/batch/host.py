"""Reads a batch's token tensors on the host, without a host sync wherever the batch came from there unchanged."""

from collections.abc import Mapping

import torch
from torch import Tensor

from axo_core.batch.batch import Batch

_NAMES = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels", "sample_ids", "image_ids")
_COPY = "_axo_host_copy"


def remember_host_copies(on_host: Mapping[str, object], on_device: Mapping[str, object]) -> None:
    """Call it just after a batch has been moved."""
    for name in () if torch.is_inference_mode_enabled() else _NAMES:  # in which tensors have no version
        before, after = on_host.get(name), on_device.get(name)
        if isinstance(before, Tensor) and isinstance(after, Tensor) and before.is_cpu and not after.is_cpu:
            setattr(after, _COPY, (before, after._version))


def on_host(batch: Mapping[str, object]) -> Batch:
    """The token tensors that have been replaced or written to since are fetched, all in one transfer."""
    tensors = {name: values for name, values in batch.items() if name in _NAMES and isinstance(values, Tensor)}
    found = Batch({name: _host_copy(values) for name, values in tensors.items()})
    missing = {name: values for name, values in tensors.items() if found[name] is None}
    if missing:
        fetched = torch.cat([values.flatten().long() for values in missing.values()]).cpu()
        parts = fetched.split([values.numel() for values in missing.values()])
        found.update({name: part.view(missing[name].shape) for name, part in zip(missing, parts, strict=True)})
    found.update({name: batch[name] for name in ("segments", "images") if name in batch})
    return found


def _host_copy(tensor: Tensor) -> Tensor | None:
    if tensor.is_cpu:
        return tensor
    copy, version = getattr(tensor, _COPY, (None, None))
    return copy if copy is not None and version == tensor._version else None
