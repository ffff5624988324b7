"""Models that are only read: a teacher, a reference, and the trained model as it was at the start."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from axo_core.checkpoint.tensors import gather, local_part
from axo_core.model.patches.right_padding import allow_right_padding
from axo_core.model.shared_tokens import check_same_tokens


def frozen(model: Any, student: Any, device: torch.device, name: str) -> Any:
    """`model`, whole on this rank's device and in evaluation mode. `name` is its argument's."""
    if not isinstance(model, nn.Module) or not hasattr(model, "config"):
        raise ValueError(f"{name} must be a transformers model, not a {type(model).__name__}. Load it first.")
    if {id(p) for p in model.parameters()} & {id(p) for p in student.parameters() if p.requires_grad}:
        raise ValueError(f"{name} shares weights that are trained, so it would change with the model. Pass a copy.")
    check_same_tokens(student.config, cast(Any, model).config, name)
    allow_right_padding(model)
    for key, parameter in list(model.named_parameters()):
        if hasattr(parameter, "ds_id"):  # ZeRO 3 partitions whatever is loaded while it is configured
            whole = nn.Parameter(gather(model, [key])[key])
            for module in model.modules():
                module._parameters.update({k: whole for k, p in module._parameters.items() if p is parameter})
    is_placed = getattr(model, "hf_device_map", None) or getattr(model, "is_quantized", False)
    return (model if is_placed else model.to(device)).eval()


class StartingWeights:
    """A copy of this rank's part of what is trained."""

    def __init__(self, model: nn.Module) -> None:
        self._copies = [local_part(p).clone() for p in _at_rest(model, None)]

    @contextmanager
    def restored(self, model: nn.Module, engine: Any) -> Iterator[None]:
        self._exchange(model, engine)
        try:
            yield
        finally:
            self._exchange(model, engine)

    def _exchange(self, model: nn.Module, engine: Any) -> None:
        for index, parameter in enumerate(_at_rest(model, engine)):
            current = local_part(parameter).clone()
            local_part(parameter).copy_(self._copies[index])
            self._copies[index] = current


def _at_rest(model: nn.Module, engine: Any) -> list[nn.Parameter]:
    """The trained parameters, once FSDP2 and ZeRO 3 have dropped the whole copies that a forward pass leaves."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    if hasattr(engine, "empty_partition_cache"):
        engine.empty_partition_cache()
    return [parameter for parameter in model.parameters() if parameter.requires_grad]
