"""A MoE's load-balancing loss."""

from functools import partial
from typing import Any

from torch import Tensor


def auxiliary_loss(model: Any, outputs: Any) -> Tensor | None:
    """The load-balancing loss with its coefficient, if the config asks for it."""
    loss = outputs.get("aux_loss")
    if not isinstance(loss, Tensor):
        return None
    names = ("router_aux_loss_coef", "aux_loss_coef")
    owners = (model, model.config.get_text_config())
    return loss * float(next((getattr(o, name) for o in owners for name in names if hasattr(o, name)), 0.0))


def keep_router_gradients(model: Any) -> None:
    """Reentrant gradient checkpointing runs a layer without a graph, so the other kind takes its place.

    Whatever leaves the layer beside its output would get no gradient: a router's logits for this loss, or the keys and
    values that later layers share.
    """
    for module in model.modules():
        function = vars(module).get("_gradient_checkpointing_func")
        if isinstance(function, partial) and function.keywords.get("use_reentrant", True):
            module._gradient_checkpointing_func = partial(function, use_reentrant=False)


def balances_experts(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))
