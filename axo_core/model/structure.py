"""What can be read off a model without running it."""

import inspect
from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# DDP, DeepSpeed and torch.compile, by class name so that none has to be imported.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
}


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside whatever distributes or compiles it. A PEFT model stays one."""
    while type(model).__name__ in _WRAPPERS:
        model = getattr(model, _WRAPPERS[type(model).__name__])
    return model


def base_model(model: nn.Module) -> PreTrainedModel:
    """The transformers model inside a PEFT one."""
    return cast(PreTrainedModel, getattr(model, "get_base_model", lambda: model)())


def model_name(model: nn.Module) -> str:
    return type(base_model(model)).__name__


def text_config(model: nn.Module) -> PreTrainedConfig:
    return cast(PreTrainedConfig, model.config).get_text_config()


def ancestors(model: nn.Module, name: str) -> list[nn.Module]:
    """The modules around the one with this dotted name, from `model` inwards."""
    path = name.split(".")
    return [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]


def around_head(model: nn.Module) -> list[nn.Module]:
    """The modules whose code runs after the output layer's, from the outermost inwards."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return ancestors(model, next((name for name, module in model.named_modules() if module is head), ""))


def class_path(module: nn.Module) -> str:
    """Names a class of an optional library without importing it."""
    return f"{type(module).__module__}.{type(module).__name__}"


def is_sharded(model: nn.Module) -> bool:
    """Whether running it takes all ranks, as under FSDP and ZeRO 3."""
    if any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules()):
        return True
    return any(hasattr(weight, "ds_id") for weight in model.parameters())


def is_causal(model: nn.Module) -> bool:
    """Whether a model predicts the next token from unshifted labels."""
    base = base_model(model)
    if getattr(getattr(base, "config", None), "is_encoder_decoder", False):
        return False
    known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    named = any(cls.__name__ in known or cls.__name__.endswith("ForCausalLM") for cls in type(base).__mro__)
    return named or getattr(base, "loss_type", None) in ("ForCausalLM", "ForConditionalGeneration")


def routes_across_tokens(model: nn.Module) -> bool:
    """Whether it is a Doge with experts, whose router in transformers deals each token the logits of other tokens.

    No probe finds this reliably: it changes only the choice of experts, as rounding does in any MoE.
    """
    config = getattr(base_model(model), "config", None)
    return getattr(config, "model_type", None) == "doge" and bool(getattr(config, "is_moe", False))


def device_of(model: nn.Module) -> torch.device:
    """Where the model takes its input. Offloaded weights rest on the CPU, so buffers have a say too."""
    devices = [x.device for x in (*model.parameters(), *model.buffers()) if not x.is_meta]
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def may_not_shift_labels(model: nn.Module) -> bool:
    """Whether one of transformers' models computes its loss by hand, and not with their shared function."""
    forward = inspect.unwrap(type(base_model(model)).forward)
    return forward.__module__.startswith("transformers") and "loss_function" not in forward.__code__.co_names


def auxiliary_loss(model: nn.Module, outputs: Mapping[str, object]) -> Tensor | None:
    """A MoE's load-balancing loss in `outputs`, with its coefficient, if the config asks for it."""
    loss = outputs.get("aux_loss")
    if not isinstance(loss, Tensor):
        return None
    owners, names = (model, text_config(model)), ("router_aux_loss_coef", "aux_loss_coef")
    coefficients = (getattr(owner, name) for owner in owners for name in names if hasattr(owner, name))
    return loss * float(next(coefficients, 0.0))


def balances_experts(model: nn.Module) -> bool:
    return bool(getattr(text_config(model), "output_router_logits", False))


def context_length(config: object) -> int | None:
    """The most tokens that a model is made for, with its RoPE scaling. None if it names no limit."""
    text = config.get_text_config() if isinstance(config, PreTrainedConfig) else None
    context = getattr(text, "max_position_embeddings", None)
    if not isinstance(context, int) or context < 1:
        return None
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") not in ("linear", "dynamic", "yarn"):
        return context
    unscaled = rope.get("original_max_position_embeddings") or context
    return max(context, int(unscaled * (rope.get("factor") or 1)))
