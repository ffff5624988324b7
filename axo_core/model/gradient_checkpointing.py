"""Makes gradient checkpointing recompute a layer as it first ran, and lose no gradient."""

from collections.abc import Callable
from functools import partial
from typing import cast

from torch import nn
from transformers import PreTrainedModel

from axo_core.model.hooks import is_wrapped

Function = Callable[..., object]
# Where transformers, and torch's `checkpoint_wrapper`, keep the function that checkpoints a module.
_OF_TRANSFORMERS, _OF_TORCH = "_gradient_checkpointing_func", "checkpoint_fn"


def use_non_reentrant_checkpointing(model: nn.Module) -> None:
    """Reentrant gradient checkpointing runs a layer without a graph, so the other kind takes its place.

    Whatever leaves the layer beside its output would get no gradient: a router's logits for the load-balancing loss,
    or the keys and values that later layers share.
    """
    for attributes in map(vars, model.modules()):
        function = attributes.get(_OF_TRANSFORMERS)
        if isinstance(function, partial) and function.func is _checkpoint_bound:
            function = function.args[0]  # the next packed call wraps the new one
        if isinstance(function, partial) and function.keywords.get("use_reentrant", True):
            attributes[_OF_TRANSFORMERS] = partial(function, use_reentrant=False)


def release_embeddings(model: nn.Module) -> None:
    """transformers makes frozen embeddings' output ask for a gradient, which only reentrant checkpointing needs.

    The graph then holds that output on the device until the backward pass ends, whatever is offloaded. And a frozen
    tower, whose embeddings get the same hook, would keep its activations.
    """
    if getattr(model, "_require_grads_hooks", None):
        cast(PreTrainedModel, model).disable_input_require_grads()


def bind_checkpointed_functions(model: nn.Module, bind: Callable[[Function], Function]) -> None:
    """From now on, checkpoint `bind(function)` in place of each function. A module is wrapped only once."""
    for attributes in map(vars, model.modules()):
        for name in attributes.keys() & (_OF_TRANSFORMERS, _OF_TORCH):
            if not is_wrapped(attributes[name], _checkpoint_bound):
                settings = getattr(attributes[name], "keywords", {})  # such as `use_reentrant`, which others look up
                attributes[name] = partial(_checkpoint_bound, attributes[name], bind, **settings)


def _checkpoint_bound(
    checkpoint: Function, bind: Callable[[Function], Function], function: Function, /, *args: object, **kwargs: object
) -> object:
    return checkpoint(bind(function), *args, **kwargs)
