"""Which modules get LoRA by default, and what that means for a MoE's experts."""

import logging
from copy import copy, deepcopy
from typing import Any

import torch
from torch import nn

from axo_core.loading.towers import tower_modules

logger = logging.getLogger(__name__)


def unsuited_modules(model: Any) -> list[str]:
    """The linear layers that `all-linear` must leave out."""
    towers = tuple(f"{name}." for name in tower_modules(model))
    names = []
    for name, module in model.named_modules():
        if f"{name}.".startswith(towers):
            names += [name] if isinstance(module, nn.Linear) else []
        elif isinstance(module, nn.Linear) and _is_special(module):
            names.append(name)
        elif hasattr(module, "A_log") and hasattr(module, "D"):
            # A Mamba mixer's kernels read the weights of all but its first projection, and would bypass an adapter.
            names += [f"{name}.{part}" for part, child in module.named_children() if isinstance(child, nn.Linear)][1:]
    return names


def _is_special(linear: nn.Linear) -> bool:
    """A model's own subclass that is more than a projection, such as a router that returns several tensors."""
    if not type(linear).forward.__module__.startswith(("transformers.models.", "transformers_modules.")):
        return False
    stand_in = copy(linear)
    stand_in._parameters = nn.Linear(linear.in_features, linear.out_features, device="meta")._parameters
    try:
        output = type(linear).forward(stand_in, torch.empty(2, linear.in_features, device="meta"))
    except (RuntimeError, TypeError, ValueError, AttributeError):  # the last, if it has further parameters
        return True
    return getattr(output, "shape", None) != (2, linear.out_features)


def without_dropout_on_experts(config: Any, model: Any, chosen: bool) -> None:
    """peft adapts fused experts by adding to their weights, where no input can be dropped."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    convert_peft_config_for_transformers(resolved := deepcopy(config), model, None)
    if not (resolved.target_parameters and config.lora_dropout):
        return
    if chosen:
        raise ValueError(
            f"lora_dropout is {config.lora_dropout}, but LoRA on fused experts cannot have dropout. Set it to 0, or "
            "name only attention projections in lora_target_modules."
        )
    logger.warning("lora_dropout is 0 and not %s, because LoRA on fused experts cannot have it.", config.lora_dropout)
    config.lora_dropout = 0.0


def describe_training(model: Any) -> str:
    """The line that says what a run trains."""
    weights = {name: (getattr(p, "ds_numel", p.numel()), p.requires_grad) for name, p in model.named_parameters()}
    trained, total = sum(size for size, on in weights.values() if on), sum(size for size, _ in weights.values())
    adapts = hasattr(model, "get_base_model")
    notes = [f"Training {trained:,} of {total:,} weights{' with LoRA' if adapts else ''}."]
    routed = [on for name, (_, on) in weights.items() if ".experts." in name]
    if adapts and routed:
        notes.append(
            "The experts are adapted." if any(routed) else "The experts are not adapted; see lora_target_parameters."
        )
    base = model.get_base_model() if adapts else model
    towers = [p.requires_grad for name in tower_modules(base) for p in base.get_submodule(name).parameters()]
    if towers and not any(towers):
        notes.append("The vision or audio tower is frozen.")
    return " ".join(notes)
