"""A MoE's load-balancing loss."""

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


def balances_experts(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(), "output_router_logits", False))
