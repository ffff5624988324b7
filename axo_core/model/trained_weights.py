"""Two ways in which a model from Python would silently learn less than its user expects."""

import torch
from torch import nn

from axo_core.model.structure import base_model

_HALF = (torch.bfloat16, torch.float16)


def upcast_trained_weights(model: nn.Module, mixed_precision: bool, has_engine: bool) -> None:
    """Keep trained weights in float32. In bfloat16, an update below about 0.3% of its weight is rounded away."""
    weights = dict(model.named_parameters())
    half = {name: weight for name, weight in weights.items() if type(weight) is nn.Parameter and weight.dtype in _HALF}
    trained = {name: weight for name, weight in half.items() if weight.requires_grad}
    # The engines keep float32 master weights, except that accelerate makes none for FSDP on a 4-bit model.
    is_quantised = any(type(weight).__name__ == "Params4bit" for weight in weights.values())
    if not trained or (mixed_precision and has_engine and not is_quantised):
        return
    # Without autocast, only an adapter casts its own input. Any other module needs its neighbours in float32 too.
    stands_alone = mixed_precision or (not has_engine and all(".lora_" in name for name in trained))
    buffers = [buffer for buffer in model.buffers() if buffer.dtype in _HALF]
    for tensor in trained.values() if stands_alone else [*half.values(), *buffers]:
        tensor.data = tensor.data.float()


def frozen_additions(model: nn.Module) -> list[str]:
    """The names of modules, such as a value head, that a user has added to a model before peft froze all of it."""
    base = base_model(model)
    if base is model:
        return []
    return [
        name
        for name, child in base.named_children()
        if list(child.parameters())
        and not any(weight.requires_grad for weight in child.parameters())
        and not any(getattr(part, "_is_hf_initialized", False) for part in (*child.modules(), *child.parameters()))
    ]
