"""Models that are only read: a teacher or a reference."""

import torch
from torch import nn

from axo_core.checkpoint.tensors import gather
from axo_core.model.patches.right_padding import allow_right_padding
from axo_core.model.shared_tokens import check_same_tokens
from axo_core.model.structure import base_model


def frozen(model: object, student: nn.Module, device: torch.device, name: str) -> nn.Module:
    """`model`, whole on this rank's device and in evaluation mode. `name` is its argument's."""
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise ValueError(f"{name} must be a transformers model, not a {type(model).__name__}. Load it first.")
    if {id(p) for p in model.parameters()} & {id(p) for p in student.parameters() if p.requires_grad}:
        raise ValueError(f"{name} shares weights that are trained, so it would change with the model. Pass a copy.")
    check_same_tokens(base_model(student).config, base_model(model).config, name)
    allow_right_padding(model)
    for key, parameter in list(model.named_parameters()):
        if hasattr(parameter, "ds_id"):  # ZeRO 3 partitions whatever is loaded while it is configured
            whole = nn.Parameter(gather(model, [key])[key])
            for module in model.modules():
                module._parameters.update({k: whole for k, p in module._parameters.items() if p is parameter})
    is_placed = getattr(model, "hf_device_map", None) or getattr(model, "is_quantized", False)
    return (model if is_placed else model.to(device)).eval()
