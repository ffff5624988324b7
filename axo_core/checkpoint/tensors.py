"""A model's trained tensors by name, whichever engine has wrapped or sharded them."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from axo_core.names import plain_name

_NAMES_SHOWN = 4


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """A tied parameter appears once."""
    return {plain_name(name): parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and persistent buffers, under all their names. Unlike `state_dict`, this never communicates."""
    return {
        plain_name(f"{prefix}.{name}".lstrip(".")): tensor
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def non_finite_weights(model: nn.Module) -> str:
    """The trained parameters that hold a NaN or an infinity on any rank, for a message. All must ask together."""
    parameters = trained_parameters(model)
    # A sum is finite if all its terms are, and needs no temporary of the weight's size.
    sums = [local_part(p).sum(dtype=torch.promote_types(p.dtype, torch.float32)) for p in parameters.values()]
    here = [name for name, total in zip(parameters, sums, strict=True) if not total.isfinite()]
    return listed(dict.fromkeys(gather_object(here)))


def local_part(parameter: Tensor) -> Tensor:
    """What this rank holds of a parameter that ZeRO 3 or FSDP2 may have sharded."""
    local: Tensor = getattr(parameter, "ds_tensor", parameter).detach()
    return local.to_local() if isinstance(local, DTensor) else local


def gather(model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    """Whole copies of these tensors on the CPU. All ranks must call this together."""
    with _unsharded(model, names):
        tensors = named_tensors(model)
        return {name: _whole_copy(tensors[name].detach()) for name in names}


def _whole_copy(tensor: Tensor) -> Tensor:
    whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return whole.to("cpu", copy=True).contiguous()


@torch.no_grad()
def scatter(model: nn.Module, values: Mapping[str, Tensor]) -> None:
    """Copy whole tensors into the model. All ranks must call this together."""
    with _unsharded(model, values):
        tensors = named_tensors(model)
        for name, value in values.items():
            own = tensors[name]
            if isinstance(own, DTensor):
                value = distribute_tensor(value.to(own.dtype), own.device_mesh, own.placements)
            own.copy_(value)


def is_flattened(model: nn.Module) -> bool:
    """Whether FSDP 1 wraps the model, so that its tensors are flat slices."""
    return type(model).__name__ == "FullyShardedDataParallel"


def _unsharded(model: Any, names: Collection[str]) -> AbstractContextManager[object]:
    """ZeRO 3 and FSDP 1 keep flat slices, where FSDP2 has DTensors."""
    gathering: AbstractContextManager[object] = nullcontext()
    sliced = [tensor for name, tensor in named_tensors(model).items() if name in names and hasattr(tensor, "ds_id")]
    if names and is_flattened(model):
        gathering = model.summon_full_params(model)
    elif sliced:
        from deepspeed import zero

        gathering = zero.GatheredParameters(sliced, modifier_rank=0)
    return gathering


def listed(names: Collection[str]) -> str:
    """The first few of `names`, for a message."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(list(names)[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
