"""Which modules get LoRA by default, and what that means for a MoE's experts."""

import logging
import math
from copy import copy, deepcopy
from typing import TYPE_CHECKING

import torch
from torch import nn
from transformers import PreTrainedModel

from axo_core.loading.towers import tower_modules, tower_weights

if TYPE_CHECKING:
    from peft import LoraConfig

logger = logging.getLogger(__name__)


def unsuited_modules(model: PreTrainedModel) -> list[str]:
    """The linear layers that `all-linear` must leave out."""
    towers = tuple(f"{name}." for name in tower_modules(model))
    names = []
    for name, module in model.named_modules():
        in_tower = f"{name}.".startswith(towers)
        if isinstance(module, nn.Linear) and (in_tower or _is_special(module)):
            names.append(name)
        elif not in_tower and hasattr(module, "A_log") and hasattr(module, "D"):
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


def without_dropout_on_experts(config: "LoraConfig", model: PreTrainedModel, chosen: bool) -> None:
    """peft adapts fused experts by adding to their weights, where no input can be dropped."""
    from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers

    resolved = deepcopy(config)
    convert_peft_config_for_transformers(resolved, model, None)
    if not (resolved.target_parameters and config.lora_dropout):
        return
    if chosen:
        raise ValueError(
            f"lora_dropout is {config.lora_dropout}, but LoRA on fused experts cannot have dropout. Set it to 0, or "
            "name only attention projections in lora_target_modules."
        )
    logger.warning("lora_dropout is 0 and not %s, because LoRA on fused experts cannot have it.", config.lora_dropout)
    config.lora_dropout = 0.0


def describe_training(model: PreTrainedModel) -> str:
    """The line that says what a run trains."""
    weights = dict(model.named_parameters())
    sizes = {name: _size(weight) for name, weight in weights.items()}
    trained = sum(size for name, size in sizes.items() if weights[name].requires_grad)
    base = getattr(model, "get_base_model", lambda: model)()
    notes = [f"Training {trained:,} of {sum(sizes.values()):,} weights{'' if base is model else ' with LoRA'}."]
    experts = [weight.requires_grad for name, weight in weights.items() if ".experts." in name]
    if base is not model and experts:
        notes.append(
            "The experts are adapted." if any(experts) else "The experts are not adapted; see lora_target_parameters."
        )
    towers = [weight.requires_grad for weight in tower_weights(base)]
    if towers and not any(towers):
        notes.append("The vision or audio tower is frozen.")
    return " ".join(notes)


def _size(weight: nn.Parameter) -> int:
    """Its number of values, also where they are packed in 4 bits or sharded by ZeRO-3."""
    quantisation = getattr(weight, "quant_state", None)
    return getattr(weight, "ds_numel", weight.numel()) if quantisation is None else math.prod(quantisation.shape)
