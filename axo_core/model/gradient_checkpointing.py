"""Gradient checkpointing that loses no gradient."""

from functools import partial

from torch import nn


def use_non_reentrant_checkpointing(model: nn.Module) -> None:
    """Reentrant gradient checkpointing runs a layer without a graph, so the other kind takes its place.

    Whatever leaves the layer beside its output would get no gradient: a router's logits for the load-balancing loss,
    or the keys and values that later layers share.
    """
    for module in model.modules():
        function = vars(module).get("_gradient_checkpointing_func")
        if isinstance(function, partial) and function.keywords.get("use_reentrant", True):
            vars(module)["_gradient_checkpointing_func"] = partial(function, use_reentrant=False)
