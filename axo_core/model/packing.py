"""Puts segment attention on a model, once the probe has shown that it isolates samples there."""

from typing import Any, TypeVar

from torch import nn

from axo_core.model.limits import check_architecture
from axo_core.model.probe import isolation_errors, untouched
from axo_core.model.registry import PackingError
from axo_core.model.step import base_model, watch_calls
from axo_core.model.switch import Switch

Model = TypeVar("Model", bound=nn.Module)


def enable_packing(model: Model) -> Model:
    """Let `model` take packed batches, and return it. Calls without segments behave as before.

    Raises:
        ValueError: the model would let packed samples affect each other. It is left as it was.
    """
    install_segment_attention(model, branches=False)
    return model


def install_segment_attention(model: nn.Module, branches: bool) -> None:
    """As `enable_packing`. With `branches`, tokens must also be free to sit apart from the rest of their sample."""
    switch: Any = next(
        (vars(module)["_axo_switch"] for module in model.modules() if "_axo_switch" in vars(module)), None
    )
    fresh = switch is None
    try:
        check_architecture(model)
        if fresh:
            switch = Switch(model)
        _probe(model, switch, branches)
    except BaseException as error:
        if fresh and switch is not None:
            switch.remove()
        if not isinstance(error, PackingError):
            raise
        raise PackingError(
            f"{model_name(model)} cannot take packed batches: {error}. Train it on padded batches: set "
            "sample_packing=False and sequence_parallel_degree=1 (train_sampling_strategy='group_by_length' saves "
            "most of the padding)."
        ) from error
    watch_calls(model)
    vars(switch.models[0])["_axo_switch"] = switch


def _probe(model: nn.Module, switch: Switch, branches: bool) -> None:
    switch.last_call = None
    with untouched(model):
        sample_error, branch_error = isolation_errors(model)
    call = switch.last_call
    if call is None or not call.layers:
        raise PackingError("it has no attention that goes through transformers' registry")
    if sample_error > 1:
        raise PackingError(
            "a packed sample's logits differ from its logits alone, so something other than "
            "attention, such as a convolution or a recurrent layer, carries information along the row"
        )
    if branches and branch_error > 1:
        raise PackingError("it takes a token's position from its place in the row, not from position_ids")
    if stray := [layer for layer in call.layers if not hasattr(layer, "config")]:
        raise PackingError(f"its {type(stray[0]).__name__} has no config that names its attention")
    switch.adopt(list(call.layers))


def model_name(model: Any) -> str:
    return type(base_model(model)).__name__
