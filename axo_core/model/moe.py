"""A MoE's load-balancing loss."""

from collections.abc import Mapping

from torch import Tensor, nn

from axo_core.model.structure import text_config


def auxiliary_loss(model: nn.Module, outputs: Mapping[str, object]) -> Tensor | None:
    """The load-balancing loss with its coefficient, if the config asks for it."""
    loss = outputs.get("aux_loss")
    if not isinstance(loss, Tensor):
        return None
    owners, names = (model, text_config(model)), ("router_aux_loss_coef", "aux_loss_coef")
    coefficients = (getattr(owner, name) for owner in owners for name in names if hasattr(owner, name))
    return loss * float(next(coefficients, 0.0))


def balances_experts(model: nn.Module) -> bool:
    return bool(getattr(text_config(model), "output_router_logits", False))
