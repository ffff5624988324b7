"""Chooses the back end and the precision of a call."""

import torch
from torch import Tensor

from axo_kernels.chunked import Plan
from axo_kernels.rows import torch_rows


def plan_for(backend: str, hidden: Tensor, weight: Tensor, scale: float, softcap: float | None) -> Plan:
    device = hidden.device
    dtype = torch.promote_types(hidden.dtype, weight.dtype)
    if dtype != torch.float64 and torch.is_autocast_enabled(device.type):
        dtype = torch.get_autocast_dtype(device.type)
    if device.type == "cpu":
        dtype = torch.promote_types(dtype, torch.float32)
    return Plan(torch_rows, dtype, scale, softcap)
